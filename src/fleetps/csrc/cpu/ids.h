// Deduplicating and routing a batch of ids. These functions keep no state: any thread may call.
#pragma once

#include <cstdint>

namespace fleetps {

// A hash table over a batch's distinct ids, in memory that the caller owns.
// A slot holds a position in `ids` plus one, or 0 if it is empty.
struct BatchIndex {
  int32_t* slots;
  int64_t capacity;
  uint64_t* ids;
};

// Writes the distinct ids to `index.ids`, shard by shard, each shard's in order of appearance;
// each input's place among them to `positions`; and each shard's number of them to `counts`.
// `index` needs more than `n` slots and room for `n` ids. Returns the number of distinct ids.
int64_t unique(const uint64_t* ids, int64_t n, int64_t shards, BatchIndex index,
               int32_t* positions, int64_t* counts);

// Writes each id's position among the `distinct` ids of `index`, or -1.
void locate(BatchIndex index, int64_t distinct, const uint64_t* ids, int64_t n, int32_t* positions);

// Writes a hash of each of `n` rows, by which a worker finds the rows that a script has edited.
void hash_rows(const uint8_t* rows, int64_t n, int64_t row_bytes, uint64_t* hashes);

}  // namespace fleetps
