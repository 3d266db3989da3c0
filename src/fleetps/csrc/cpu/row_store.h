// The rows of a sparse table, by number, in chunks: growth adds a chunk and copies no row.
//
// A row is `columns` runs of `dim` floats, side by side: its weights, then each slot of optimizer
// state. Headers lie apart, so that rows of 16 floats stay on cache lines. Not thread-safe.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "cpu/pages.h"

namespace fleetps {

struct RowHeader {
  uint64_t id;
  uint32_t last_step;  // The table's step, modulo 2^32, at the row's last update.
  uint32_t live : 1;
  uint32_t updates : 31;  // Saturates.
  static constexpr uint32_t kMaxUpdates = 0x7fffffff;
};

class RowStore {
 public:
  explicit RowStore(int64_t dim) : dim_(dim) {
    while ((dim << (chunk_bits_ + 1)) <= kChunkWeights) ++chunk_bits_;
  }

  int64_t size() const { return end_ - static_cast<int64_t>(free_.size()); }
  int64_t end() const { return end_; }  // Row numbers lie below this; some may be free.
  int columns() const { return columns_; }

  float* row(uint32_t number) const {
    return chunks_[number >> chunk_bits_].rows.as<float>() + place(number) * columns_ * dim_;
  }

  RowHeader& header(uint32_t number) const {
    return chunks_[number >> chunk_bits_].headers.as<RowHeader>()[place(number)];
  }

  // Returns the number of a row of zeros.
  uint32_t allocate(uint64_t id) {
    uint32_t number;
    if (!free_.empty()) {
      number = free_.back();
      free_.pop_back();
      std::fill_n(row(number), columns_ * dim_, 0.0f);
    } else {
      if (end_ == UINT32_MAX) {
        throw std::length_error("one server holds at most 2^32 - 1 rows of a table");
      }
      if (place(end_) == 0) add_chunk();
      number = end_++;
    }
    header(number) = {id, 0, 1, 0};
    return number;
  }

  void release(uint32_t number) {
    free_.push_back(number);
    header(number).live = 0;
  }

  // Makes room for more state in every row. It copies only rows that are older than their rule:
  // pretrained ones, or ones whose SGD gains momentum. After std::bad_alloc nothing has changed.
  void widen(int columns) {
    if (columns <= columns_) return;
    std::vector<Pages> wider;
    for (size_t c = 0; c < chunks_.size(); ++c) wider.push_back(map(c, row_bytes(columns)));
    for (size_t c = 0; c < chunks_.size(); ++c) {
      const int64_t first = c << chunk_bits_, last = std::min(end(), first + chunk_rows());
      for (int64_t number = first; number < last; ++number) {
        float* target = wider[c].as<float>() + place(number) * columns * dim_;
        std::copy_n(row(number), columns_ * dim_, target);
      }
      chunks_[c].rows = wider[c];
    }
    columns_ = columns;
  }

 private:
  struct Chunk {
    Pages rows, headers;
  };

  int64_t chunk_rows() const { return int64_t{1} << chunk_bits_; }
  int64_t place(uint32_t number) const { return number & (chunk_rows() - 1); }
  size_t row_bytes(int columns) const { return columns * dim_ * sizeof(float); }

  // A table starts on small pages, so that hundreds of small tables stay small.
  Pages map(size_t chunk, size_t bytes_a_row) const {
    return Pages(bytes_a_row << chunk_bits_, chunk == 0);
  }

  __attribute__((noinline)) void add_chunk() {
    const size_t c = chunks_.size();
    chunks_.push_back({map(c, row_bytes(columns_)), map(c, sizeof(RowHeader))});
  }

  static constexpr int64_t kChunkWeights = 1 << 21;
  int64_t dim_;
  int columns_ = 1, chunk_bits_ = 0;
  uint32_t end_ = 0;
  std::vector<Chunk> chunks_;
  std::vector<uint32_t> free_;
};

}  // namespace fleetps
