// The rows of a sparse table, by number, in chunks of host memory: growth copies no row.
//
// A number may be kNoRow, which is skipped. Each call prefetches a few rows ahead. Threads may
// read at once, or update different rows.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/directory.h"
#include "cpu/pages.h"
#include "initializer.h"
#include "row_format.h"
#include "rules.h"

namespace fleetps {

class RowStore {
 public:
  using Numbers = std::vector<uint32_t>;

  RowStore(RowFormat format, Initializer initializer);

  const RowFormat& format() const { return format_; }

  // Adds a chunk, and returns how many rows there is room for. Throws std::bad_alloc.
  int64_t grow();

  // Gives the first `rows` rows more state, as zeros. That copies only rows that are older than
  // their rule: pretrained ones, or ones whose SGD gains momentum. After std::bad_alloc nothing
  // has changed.
  void widen(RowFormat wider, int64_t rows);

  // Gives the memory of the rows from `first` up to `last` back to the system.
  void release(int64_t first, int64_t last);

  // Gives the created rows their initial weights, and zeros for state.
  void start(const Placed& placed, const uint64_t* ids);

  // Copies out `dim` weights for each number. With `ids`, a missing row reads as it would start;
  // without, as zeros.
  void read_weights(const Numbers& numbers, const uint64_t* ids, float* out) const;

  // Copy `count` floats of each row, from `offset` on. What a row lacks reads as zeros.
  void read(const Numbers& numbers, int64_t offset, int64_t count, float* out) const;
  void write(const Numbers& numbers, int64_t offset, int64_t count, const float* values);

  // Returns the position of a row whose update overflowed, or -1. The ids key the rounding.
  int64_t update(const Settings& settings, int64_t step, const Numbers& numbers,
                 const uint64_t* ids, const uint8_t* is_first, const float* gradients);

  // The row as it lies in memory: `format().words()` words.
  float* row(uint32_t number) const {
    return chunks_[number >> chunk_bits_].as<float>() + place(number) * words_;
  }

 private:
  int64_t place(uint32_t number) const { return number & ((int64_t{1} << chunk_bits_) - 1); }

  void read_narrow_weights(const Numbers& numbers, const uint64_t* ids, float* out) const;
  int64_t update_narrow(const Settings& settings, int64_t step, const Numbers& numbers,
                        const uint64_t* ids, const uint8_t* is_first, const float* gradients);
  Pages map(size_t chunk, RowFormat format) const;
  void prefetch(const Numbers& numbers, size_t i, int64_t first_word, int64_t words) const;
  void prefetch_values(const Numbers& numbers, size_t i, int64_t offset, int64_t count) const;

  RowFormat format_;
  int64_t words_;
  Initializer initializer_;
  int chunk_bits_ = 0;
  std::vector<Pages> chunks_;
};

}  // namespace fleetps
