// One shard of a sparse table: every 64-bit id has a row of its own.
//
// One thread owns a table; there is no lock. Each call takes a batch of ids, and prefetches a few
// ids ahead, first in the index and then in the rows. After std::bad_alloc the table is valid, and
// a push has updated no row, though it may have created some with their initial values.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cpu/index.h"
#include "cpu/row_store.h"
#include "initializer.h"
#include "rules.h"

namespace fleetps {

class SparseTable {
 public:
  SparseTable(int64_t dim, Initializer initializer)
      : dim_(dim), initializer_(initializer), rows_(dim) {}

  int64_t dim() const { return dim_; }
  int64_t size() const { return rows_.size(); }
  int64_t end() const { return rows_.end(); }
  void reserve(int slots) { rows_.widen(1 + slots); }

  // Copies out one column: 0 is the weights, 1 and up the optimizer state. Creates no row.
  // An unknown id reads as it would start, or as zeros.
  void read(const uint64_t* ids, int64_t n, int column, bool unknown_as_zeros, float* out) const;

  // Sets one column, creating rows as needed.
  void write(const uint64_t* ids, int64_t n, int column, const float* values);

  // Advances the step and updates each row. Returns an id whose update overflowed, if one did.
  std::optional<uint64_t> push(const Settings& settings, const uint64_t* ids, int64_t n,
                               const float* gradients);

  // Returns how many of the ids had rows. Their memory is used again.
  int64_t erase(const uint64_t* ids, int64_t n);

  // The ids of the rows numbered [first, last). Growth renumbers no row, so a scan can pause.
  std::vector<uint64_t> scan(int64_t first, int64_t last) const;

  int64_t step = 0;

 private:
  std::vector<uint32_t> find_or_create(const uint64_t* ids, int64_t n);

  int64_t dim_;
  Initializer initializer_;
  Index index_;  // From id to row number plus one.
  RowStore rows_;
};

}  // namespace fleetps
