// How a row of a sparse table is laid out in memory, on the CPU and the GPU alike.
#pragma once

#include <cstdint>

namespace fleetps {

// A row is `width` floats: its `dim` weights, and then its optimizer state.
struct RowFormat {
  int64_t dim, width;

  static RowFormat without_state(int64_t dim) { return {dim, dim}; }
  RowFormat with_state(int64_t floats) const { return {dim, dim + floats}; }

  int64_t bytes() const { return width * sizeof(float); }

  // Where a column starts, in floats. Column 0 is the weights, and the others are state.
  int64_t offset_of(int column) const { return column * dim; }

  // How many of `count` floats from `offset` on the row has. The rest read as zeros.
  int64_t held(int64_t offset, int64_t count) const {
    const int64_t left = width > offset ? width - offset : 0;
    return left < count ? left : count;
  }
};

}  // namespace fleetps
