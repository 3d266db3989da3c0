// The ids of a batch's lookups in several tables, deduplicated and routed table by table.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/ids.h"

namespace fleetps {

// One lookup's ids, row by row. They may lie apart, as a column of a wider matrix does.
struct IdMatrix {
  const uint64_t* data;
  int64_t rows, columns, row_stride, column_stride;

  int64_t size() const { return rows * columns; }
};

// Whether every id is a row number of a table of that size.
bool are_below(IdMatrix ids, uint64_t size);

// It keeps no part of the lookups. Once it is made, any thread may call.
class BatchIds {
 public:
  // These outlive the object for as long as a gradient needs them.
  struct Arrays {
    std::unique_ptr<uint64_t[]> ids;  // Each table's distinct ids in turn, in the shards' order.
    std::unique_ptr<int32_t[]> positions;  // Of each id of each lookup, among all of `ids`.
    std::vector<int64_t> counts;           // Of distinct ids, for each table and each shard.
  };
  using Shared = std::shared_ptr<Arrays>;

  // A table's rows lie on `count` of the shards, from number `first` on.
  struct Span {
    int64_t first, count;
  };

  // The first `each[0]` lookups are those of table 0, and so on.
  BatchIds(const std::vector<IdMatrix>& lookups, const std::vector<int64_t>& each,
           const std::vector<Span>& spans, int64_t shards);

  int64_t size() const { return starts_.back(); }
  int64_t distinct() const { return distinct_; }

  // The number of a lookup of that table which has just these ids, in this order, or -1.
  int64_t match(int64_t table, IdMatrix ids) const;

  // Writes each id's position among the table's own distinct ids, or -1. True if all have one.
  bool locate(int64_t table, IdMatrix ids, int32_t* positions) const;

  const Shared arrays = std::make_shared<Arrays>();

 private:
  struct Table {
    BatchIndex index;
    int64_t distinct, first_lookup, last_lookup;
  };

  std::vector<Table> tables_;
  std::vector<int64_t> starts_{0};  // Of each lookup in `positions`, and their end.
  std::unique_ptr<int32_t[]> slots_;
  int64_t distinct_ = 0;
};

}  // namespace fleetps
