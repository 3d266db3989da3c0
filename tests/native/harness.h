// What the native tests share.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "sampling.h"

#define CHECK(condition) \
  ((condition)           \
       ? void()          \
       : (std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), std::exit(1)))

// Each returns how many cases it ran.
int cuda_sampler();
int cuda_worker();
int cuda_tables();
int disk();
int stress();

// Random rows, a third of whose entries have no mass, in memory that ends with the last one.
class Rows {
 public:
  Rows(fleetps::Dtype dtype, bool logits, int64_t rows, int64_t columns, int64_t samples)
      : draws{nullptr, dtype, logits, rows, columns, columns + 3, samples},
        width_(dtype == fleetps::Dtype::float64 ? 8 : dtype == fleetps::Dtype::float32 ? 4 : 2),
        bytes_(rows ? ((rows - 1) * draws.row_stride + columns) * width_ : 0, 0xff) {
    draws.data = bytes_.data();
    std::mt19937 random(rows + columns);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        const bool has_mass = column == row % columns || random() % 3;
        set(row, column, has_mass ? 1 + random() % 64 / 16.f : logits ? -INFINITY : 0);
      }
    }
  }

  // `value` must be one that every type holds exactly.
  void set(int64_t row, int64_t column, float value) {
    const uint32_t bits = fleetps::bit_cast<uint32_t>(value), size = bits << 1 >> 14;
    const uint16_t brain = bits >> 16;
    const uint16_t half = (brain & 0x8000) | (!std::isfinite(value) ? size & 0x7fff
                                              : size                ? size - (112 << 10)
                                                                    : 0);
    const double wide = value;
    const void* sources[] = {&half, &brain, &value, &wide};
    memcpy(&bytes_[(row * draws.row_stride + column) * width_], sources[int(draws.dtype)], width_);
  }

  fleetps::Draws draws;

 private:
  int width_;
  std::vector<unsigned char> bytes_;
};
