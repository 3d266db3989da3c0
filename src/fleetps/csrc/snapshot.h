// The rows that a table had at one moment, while it goes on changing. A save streams them out.
//
// A row that is about to change before the save has taken it is first copied aside. The save takes
// those copies first, so they stay few as long as it keeps up.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cpu/waiting_list.h"

namespace fleetps {

// Where whole rows go, in the form that a checkpoint has.
struct RowsOut {
  uint64_t* ids;
  Usage* usage;
  float* values;

  RowsOut from(int64_t row, int64_t width) const {
    return {ids + row, usage + row, values + row * width};
  }
};

class Snapshot {
 public:
  Snapshot(int64_t rows_width, int64_t table_step, int64_t numbers)
      : width(rows_width), step(table_step), is_taken(numbers) {}

  // What the copies would take with so many more.
  int64_t bytes_with(int64_t more) const { return (ids_.size() + more) * (16 + width * 4); }

  // Makes room for `n` copies, which the caller fills in. Throws std::bad_alloc.
  RowsOut keep(int64_t n) {
    const int64_t before = ids_.size();
    resize(before + n);
    return kept().from(before, width);
  }

  // Moves up to `most` copies out, and returns how many.
  int64_t take_kept(int64_t most, RowsOut out) {
    const int64_t n = std::min<int64_t>(most, ids_.size()), left = ids_.size() - n;
    const RowsOut last = kept().from(left, width);
    std::copy_n(last.ids, n, out.ids);
    std::copy_n(last.usage, n, out.usage);
    std::copy_n(last.values, n * width, out.values);
    resize(left);
    if (values_.capacity() > 2 * values_.size() + kSpareFloats) {
      ids_.shrink_to_fit(), usage_.shrink_to_fit(), values_.shrink_to_fit();
    }
    return n;
  }

  // Whether the row of that number is still wanted. From now on it is not.
  bool claim(uint32_t number) {
    if (number >= is_taken.size() || is_taken[number]) return false;
    return is_taken[number] = true;
  }

  const int64_t width, step;
  std::vector<bool> is_taken;     // By row number.
  int64_t next = 0;               // Every number below this one is taken.
  const char* failure = nullptr;  // Why it has lost a row, if it has.

 private:
  static constexpr size_t kSpareFloats = 1 << 17;

  RowsOut kept() { return {ids_.data(), usage_.data(), values_.data()}; }
  void resize(int64_t n) { values_.resize(n * width), usage_.resize(n), ids_.resize(n); }

  std::vector<uint64_t> ids_;
  std::vector<Usage> usage_;
  std::vector<float> values_;
};

}  // namespace fleetps
