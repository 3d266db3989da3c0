// A `Step` or a `Lookup` in its `Envelope`. `fleetps.protocol.messages` describes their fields.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "dataplane/frames.h"
#include "dataplane/state.h"
#include "table_parts.h"

namespace fleetps {

// Rows of several tables.
struct RowParts {
  std::vector<std::string_view> keys;
  TableParts<SparseTable<RowStore>> in_ram;
  TableParts<TieredTable> tiered;
  int64_t id_count = 0, floats = 0;
  const uint64_t* ids = nullptr;

  template <class Visit>
  auto visit(Visit visit) const {
    return tiered.empty() ? visit(in_ram) : visit(tiered);
  }
};

struct RowPull : RowParts {
  bool unknown_as_zeros;
  int column;
};

struct RowPush : RowParts {
  Settings settings;
  const float* values;
};

struct DensePull {
  std::string_view key;
  LentDense* table;
};

struct DenseGradients : DensePull {
  Settings settings;
  std::string_view flags;
  const float* values;
};

// It is read and checked whole, so that running it can fail only for a lack of memory or disk.
struct Exchange {
  // Throws Declined, and has then changed nothing.
  Exchange(const Message& sent, const Blocks& blocks, int64_t epoch,
           std::map<int64_t, LentShard>& shards);
  Exchange(const Exchange&) = delete;

  bool is_step() const { return policy; }
  bool has_push() const { return !dense_pushes.empty() || !row_pushes.empty(); }
  ReadBypass::Request for_bypass() const { return {lookups, may_bypass, optimizer}; }

  const Message message;
  MessageReader reader;
  LentShard* shard;
  LentSession* session;
  int64_t worker, shard_number, seq, previous, acked;
  bool is_rounded;
  std::string_view skipped;

  std::vector<DensePull> dense_pulls;
  std::vector<RowPull> row_pulls;
  bool may_bypass = false;

  std::vector<DenseGradients> dense_pushes;
  std::vector<RowPush> row_pushes;
  std::string_view optimizer, stats;
  LentPolicy* policy = nullptr;
  double weight, seen;
  int64_t clock, lookups = 0;
  bool looks_ahead;
  std::optional<std::string_view> position;

 private:
  void read_pull();
  void read_push();
  void read_stamp();
  void read_stats();
  void read_skipped();
  Settings read_settings();
  DensePull read_dense_key();
  void read_tables(RowParts& parts);
  void read_ids(RowParts& parts);
  const float* read_gradients(int64_t count);
};

}  // namespace fleetps
