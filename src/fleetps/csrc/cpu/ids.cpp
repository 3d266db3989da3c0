#include "cpu/ids.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "hash.h"

namespace fleetps {
namespace {

int64_t home(BatchIndex index, uint64_t id) { return scale_to(mix(id) >> 32, index.capacity); }
int64_t next(BatchIndex index, int64_t at) { return at + 1 == index.capacity ? 0 : at + 1; }

int64_t deduplicate(const uint64_t* ids, int64_t n, BatchIndex index, int32_t* positions) {
  std::fill_n(index.slots, index.capacity, 0);
  int32_t distinct = 0;
  for (int64_t i = 0; i < n; ++i) {
    // New or seen is a coin toss, so it must not be a branch. The id is appended on trial, and an
    // empty slot points at that copy; only a collision then takes the loop round.
    const uint64_t id = index.ids[distinct] = ids[i];
    for (int64_t at = home(index, id);; at = next(index, at)) {
      const int32_t empty = index.slots[at] == 0;
      const int32_t position = index.slots[at] - 1 + (-empty & (distinct + 1));
      if (index.ids[position] != id) continue;
      index.slots[at] = position + 1;
      positions[i] = position;
      distinct += empty;
      break;
    }
  }
  return distinct;
}

// A stable counting sort of the distinct ids by shard.
void route(BatchIndex index, int64_t distinct, int64_t shards, int32_t* positions, int64_t n,
           int64_t* counts) {
  const std::vector<uint64_t> ids(index.ids, index.ids + distinct);
  std::fill_n(counts, shards, 0);
  for (const uint64_t id : ids) ++counts[shard_of(id, shards)];
  std::vector<int64_t> cursors(shards);
  std::exclusive_scan(counts, counts + shards, cursors.begin(), int64_t{0});
  std::vector<int32_t> moved(distinct + 1);  // From old slot value to new; 0 stays 0.
  for (int64_t i = 0; i < distinct; ++i) {
    const int64_t position = cursors[shard_of(ids[i], shards)]++;
    index.ids[position] = ids[i];
    moved[i + 1] = position + 1;
  }
  for (int64_t i = 0; i < n; ++i) positions[i] = moved[positions[i] + 1] - 1;
  for (int64_t at = 0; at < index.capacity; ++at) index.slots[at] = moved[index.slots[at]];
}

}  // namespace

int64_t unique(const uint64_t* ids, int64_t n, int64_t shards, BatchIndex index,
               int32_t* positions, int64_t* counts) {
  const int64_t distinct = counts[0] = deduplicate(ids, n, index, positions);
  if (shards > 1) route(index, distinct, shards, positions, n, counts);
  return distinct;
}

void locate(BatchIndex index, int64_t distinct, const uint64_t* ids, int64_t n,
            int32_t* positions) {
  for (int64_t i = 0; i < n; ++i) {
    positions[i] = -1;
    int64_t at = home(index, ids[i]);
    // The bounds keep this finite and in range even on an index that `unique` did not make.
    for (int64_t left = index.capacity; left > 0; --left, at = next(index, at)) {
      const int64_t position = int64_t{index.slots[at]} - 1;
      if (position < 0 || position >= distinct) break;
      if (index.ids[position] == ids[i]) {
        positions[i] = position;
        break;
      }
    }
  }
}

void hash_rows(const uint8_t* rows, int64_t n, int64_t row_bytes, uint64_t* hashes) {
  for (int64_t i = 0; i < n; ++i, rows += row_bytes) {
    uint64_t hash = 0, word;
    int64_t at = 0;
    // The words are mixed apart, so that the processor works on several at once.
    for (; at + 8 <= row_bytes; at += 8) {
      std::memcpy(&word, rows + at, 8);
      hash += mix(word + (at + 1) * 0x9e3779b97f4a7c15ULL);
    }
    for (word = 0; at < row_bytes; ++at) word = word << 8 | rows[at];
    hashes[i] = hash + mix(word);
  }
}

}  // namespace fleetps
