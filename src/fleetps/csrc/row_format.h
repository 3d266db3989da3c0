// How a row of a sparse table is laid out in memory, on the CPU and the GPU alike.
#pragma once

#include <cstdint>

#include "floats.h"

namespace fleetps {

// A row is `width` values: its `dim` weights, and then its optimizer state. The state is always
// float32. Weights of 16 bits lie two to a word, and only the CPU has them.
struct RowFormat {
  int64_t dim, width;
  Dtype weights = Dtype::float32;

  static RowFormat without_state(int64_t dim, Dtype weights = Dtype::float32) {
    return {dim, dim, weights};
  }
  RowFormat with_state(int64_t floats) const { return {dim, dim + floats, weights}; }

  bool is_narrow() const { return weights != Dtype::float32; }

  // A word has four bytes.
  int64_t weight_words() const { return is_narrow() ? (dim + 1) / 2 : dim; }
  int64_t words() const { return weight_words() + width - dim; }
  int64_t bytes() const { return words() * sizeof(float); }

  // Where a column starts, in values. Column 0 is the weights, and the others are state.
  int64_t offset_of(int column) const { return column * dim; }

  // How many of `count` values from `offset` on the row has. The rest read as zeros.
  int64_t held(int64_t offset, int64_t count) const {
    const int64_t left = width > offset ? width - offset : 0;
    return left < count ? left : count;
  }
};

}  // namespace fleetps
