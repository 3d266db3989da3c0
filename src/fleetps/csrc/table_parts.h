// Reads and updates the rows of several sparse tables, as one message brings them.
//
// Each table gives the same result on any number of threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <new>
#include <vector>

#include "sparse_table.h"
#include "threads.h"

namespace fleetps {

// One table's stretch of a message's ids, and of its floats.
template <class Table>
struct TablePart {
  Table* table;
  int64_t first_id, ids, first_float;

  int64_t floats() const { return ids * table->dim(); }
};

// No table may occur twice.
template <class Table>
using TableParts = std::vector<TablePart<Table>>;

template <class Table>
int64_t count_floats(const TableParts<Table>& parts) {
  return parts.empty() ? 0 : parts.back().first_float + parts.back().floats();
}

template <class Table>
void read_parts(const TableParts<Table>& parts, const uint64_t* ids, int column,
                bool unknown_as_zeros, float* out, const Threads& threads) {
  const int64_t floats = count_floats(parts);
  const int64_t share = floats / threads.count_for(floats) + 1;
  TableParts<Table> pieces;  // A read changes nothing, so threads may share a table.
  for (const TablePart<Table>& part : parts) {
    const int64_t dim = part.table->dim(), size = share / dim + 1;
    for (int64_t at = 0; at < part.ids; at += size) {
      pieces.push_back({part.table, part.first_id + at, std::min(size, part.ids - at),
                        part.first_float + at * dim});
    }
  }
  threads.run(pieces.size(), floats, [&](int64_t i) {
    const auto& [table, first_id, n, first_float] = pieces[i];
    table->read(ids + first_id, n, column, unknown_as_zeros, out + first_float);
  });
}

// Returns what became of each part, or nothing for one whose optimizer state did not fit.
template <class Table>
std::vector<std::optional<Pushed>> push_parts(const TableParts<Table>& parts,
                                              const Settings& settings, const uint64_t* ids,
                                              const float* gradients, const Threads& threads) {
  std::vector<std::optional<Pushed>> outcomes(parts.size());
  const auto push = [&](int64_t i, const Threads& within) {
    const auto& [table, first_id, n, first_float] = parts[i];
    try {
      outcomes[i] = table->push(settings, ids + first_id, n, gradients + first_float, within);
    } catch (const std::bad_alloc&) {
    }
  };
  const int64_t floats = count_floats(parts), count = threads.count_for(floats);
  // Near the limit of memory, the order of the tables decides whose ids are refused.
  int64_t growth = 0;
  bool is_even = count > 1;
  for (size_t i = 0; is_even && i < parts.size(); ++i) {
    const Table& table = *parts[i].table;
    growth += table.most_growth(settings, parts[i].ids);
    is_even = growth <= table.directory.room() && parts[i].floats() <= floats / 2;
  }
  if (is_even) {
    threads.run(parts.size(), floats, [&](int64_t i) { push(i, {}); });
  } else {
    for (size_t i = 0; i < parts.size(); ++i) push(i, threads);
  }
  return outcomes;
}

}  // namespace fleetps
