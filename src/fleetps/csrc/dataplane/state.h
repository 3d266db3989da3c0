// What a shard lends to the data plane. `fleetps.server.data_plane` fills it in and takes it back.
#pragma once

#include <cstdint>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "cpu/row_store.h"
#include "dataplane/bypass.h"
#include "disk/tiered_table.h"
#include "sparse_table.h"

namespace fleetps {

struct Exchange;

// `fleetps.storage.dense.DenseTable` describes these. Its arrays are changed in place.
struct LentDense {
  float* columns;
  int64_t size;
  const int64_t* bounds;
  int64_t* steps;
  std::string moved;
  int64_t columns_in_use;

  // How many of this shard's weights the flagged parameters have.
  int64_t count_flagged(std::string_view flags) const {
    int64_t weights = 0;
    for (size_t p = 0; p < flags.size(); ++p) weights += flags[p] ? bounds[p + 1] - bounds[p] : 0;
    return weights;
  }
};

// One of the two is set, and the same one for all of a server's tables.
struct LentSparse {
  SparseTable<RowStore>* in_ram;
  TieredTable* tiered;
  uint64_t seen_in = 0;  // The number of the last part of a message that named it.
};

// An optimizer in async mode. See `fleetps.server.consistency.Async`.
struct LentPolicy {
  double global_step;
  int64_t floor;
  std::map<int64_t, double> expected_staleness;  // By worker.
};

// The weights of a parameter or a row overflowed, or some ids found no room.
struct Problem {
  std::string key;
  std::optional<uint64_t> overflowed;  // A parameter's position, or a row's id.
  int64_t refused;                     // It is -1 if the whole update found no room.
};

// What a step's reply says besides its pull. It is kept until the worker has the reply.
struct AppliedStep {
  int64_t seq, updates;
  std::string optimizer;
  double global_step, staleness;
  bool is_rounded;
  std::vector<Problem> problems;
  std::exception_ptr error;
};

// The fields of one running worker's `Session` and `Member` that steps and lookups change.
struct LentSession {
  std::string incarnation, peer;
  int64_t received, acked, written, last_change;
  std::optional<double> requested_at;
  std::optional<int64_t> clock;
  double staleness = 0;
  std::string stats, skipped;  // Each is in msgpack, or is empty until a step brings it.
  std::optional<std::string> position;
  bool is_unreachable = false;  // Whether the last reply could not be sent.
  std::deque<AppliedStep> unacknowledged;
  std::deque<std::shared_ptr<Exchange>> queue;
};

struct LentShard {
  ReadBypass* bypass;
  int64_t updates, edits, loads;  // With `loaded`, these are its `Counts`.
  std::string loaded;
  std::map<std::string, LentDense, std::less<>> dense;
  std::deque<std::string> sparse_keys;  // `sparse` has views of these.
  std::unordered_map<std::string_view, LentSparse> sparse;
  std::map<std::string, LentPolicy, std::less<>> policies;
  std::unordered_map<int64_t, LentSession> sessions;  // By worker.
  uint64_t parts_read = 0;
};

}  // namespace fleetps
