#include "disk/disk_index.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/dispatch.h"

namespace fleetps {
namespace {

static_assert(sizeof(DiskEntry) == 15);

constexpr uint32_t kMaxBucketEntries = 40;  // On average. Beyond that, the buckets are halved.
constexpr uint32_t kSortedPerRecent = 48, kMinRecent = 8;

}  // namespace

// Hashes are uniform, so an entry lies about as far into its bucket as its hash does.
inline uint32_t DiskIndex::Segment::guess(uint64_t rest) const {
  const uint32_t* bounds = starts() + bucket_of(rest);
  return bounds[0] + scale_to(rest << (64 - kRestBits + bucket_bits) >> 32, bounds[1] - bounds[0]);
}

inline void DiskIndex::Segment::prefetch(uint64_t rest) const {
  const uint32_t at = guess(rest);
  prefetch_line(sorted() + at - std::min(at, 4u));
  prefetch_line(sorted() + at);
  prefetch_line(sorted() + std::min(at + 4, sorted_count));
}

inline uint32_t DiskIndex::Segment::lower_bound(uint64_t rest) const {
  const uint32_t* bounds = starts() + bucket_of(rest);
  const uint64_t key = rest & kKeyMask;
  uint32_t at = guess(rest);
  while (at > bounds[0] && sorted()[at - 1].key >= key) --at;
  while (at < bounds[1] && sorted()[at].key < key) ++at;
  return at;
}

// The entry of that rest among the recent ones, or the empty place where it belongs.
inline DiskIndex::Recent* DiskIndex::Segment::probe(uint64_t rest) const {
  uint32_t at = home_of(rest);
  while (recent()[at].is_used && recent()[at].rest() != rest) {
    if (++at == recent_capacity) at = 0;
  }
  return recent() + at;
}

// It also finds an entry that has been erased.
inline DiskEntry* DiskIndex::Segment::find(uint64_t rest) const {
  if (recent_capacity == 0) return nullptr;
  const uint32_t at = lower_bound(rest);
  if (at < starts()[bucket_of(rest) + 1] && sorted()[at].key == (rest & kKeyMask)) {
    return sorted() + at;
  }
  Recent* found = probe(rest);
  return found->is_used ? &found->entry : nullptr;
}

void DiskIndex::Segment::drop_erased() {
  uint32_t kept = 0, at = 0;
  for (uint32_t bucket = 1; bucket <= 1u << bucket_bits; ++bucket) {
    for (; at < starts()[bucket]; ++at) {
      if (sorted()[at].slot != DiskEntry::kErased) sorted()[kept++] = sorted()[at];
    }
    starts()[bucket] = kept;
  }
  erased -= sorted_count - kept;
  sorted_count = kept;
}

void DiskIndex::Segment::split_buckets() {
  const uint32_t buckets = 1u << bucket_bits;
  Buffer finer((2 * buckets + 1) * sizeof(uint32_t));
  for (uint64_t half = 0; half < 2 * buckets; ++half) {
    finer.as<uint32_t>()[half] = lower_bound(half << (kRestBits - bucket_bits - 1));
  }
  finer.as<uint32_t>()[2 * buckets] = sorted_count;
  start_bytes = std::move(finer);
  ++bucket_bits;
}

// Moves the recent entries into the sorted ones, in place and from the back. The segments take
// different numbers of recent entries, so that they do not all merge at once.
void DiskIndex::Segment::merge(int segment) {
  if (recent_capacity == 0) {
    start_bytes = Buffer(((1 << bucket_bits) + 1) * sizeof(uint32_t));
    std::memset(start_bytes.data(), 0, start_bytes.size());
  }
  std::vector<Recent> added;
  added.reserve(recent_count);
  std::copy_if(recent(), recent() + recent_capacity, std::back_inserter(added), [](auto& each) {
    return each.is_used && each.entry.slot != DiskEntry::kErased;
  });
  for (size_t i = 1; i < added.size(); ++i) {  // They lie near their homes, so nearly in order.
    const Recent each = added[i];
    size_t at = i;
    for (; at > 0 && added[at - 1].rest() > each.rest(); --at) added[at] = added[at - 1];
    added[at] = each;
  }
  if (erased > recent_count - added.size()) drop_erased();
  const uint32_t total = sorted_count + added.size();
  while (total >> bucket_bits > kMaxBucketEntries) split_buckets();
  const int64_t share = int64_t{total} * (3 * Index::kSegments + 2 * segment) / 4 / Index::kSegments;
  const uint32_t capacity = kMinRecent + share / kSortedPerRecent / 4 * 4;
  Buffer emptied(capacity * sizeof(Recent));
  std::memset(emptied.data(), 0, emptied.size());
  std::vector<uint32_t> places(added.size()), gained(1u << bucket_bits);
  sorted_bytes.resize(total * sizeof(DiskEntry));

  for (size_t i = 0; i < added.size(); ++i) {
    if (i + kAhead < added.size()) prefetch(added[i + kAhead].rest());
    places[i] = lower_bound(added[i].rest());
  }
  for (uint32_t i = added.size(), end = sorted_count; i > 0; end = places[--i]) {
    const uint32_t at = places[i - 1];
    std::memmove(sorted() + at + i, sorted() + at, (end - at) * sizeof(DiskEntry));
    sorted()[at + i - 1] = added[i - 1].entry;
  }
  for (const Recent& each : added) ++gained[bucket_of(each.rest())];
  for (uint32_t bucket = 0, before = 0; bucket < gained.size(); ++bucket) {
    starts()[bucket + 1] += before += gained[bucket];
  }
  recent_bytes = std::move(emptied);
  sorted_count = total, recent_capacity = capacity, recent_count = erased = 0;
}

void DiskIndex::merge(int segment) {
  const int64_t before = segments_[segment].bytes();
  segments_[segment].merge(segment);
  bytes_ += segments_[segment].bytes() - before;
}

DiskEntry* DiskIndex::find(uint64_t id) const {
  const uint64_t hash = mix(id);
  DiskEntry* entry = segments_[hash >> kRestBits].find(hash & kRestMask);
  return entry && entry->slot != DiskEntry::kErased ? entry : nullptr;
}

// A lookup follows two pointers, so each id is prefetched twice.
void DiskIndex::find_each(const uint64_t* ids, int64_t n, DiskEntry** entries) const {
  if (size_ == 0) return void(std::fill_n(entries, n, nullptr));
  for (int64_t i = -2 * kAhead; i < n; ++i) {
    if (i + 2 * kAhead < n) {
      const uint64_t hash = mix(ids[i + 2 * kAhead]), rest = hash & kRestMask;
      if (const Segment& segment = segments_[hash >> kRestBits]; segment.recent_capacity) {
        prefetch_line(segment.starts() + segment.bucket_of(rest));
        prefetch_line(segment.recent() + segment.home_of(rest));
        prefetch_line(segment.recent() + segment.home_of(rest) + 3);
      }
    }
    if (0 <= i + kAhead && i + kAhead < n) {
      const uint64_t hash = mix(ids[i + kAhead]);
      if (const Segment& segment = segments_[hash >> kRestBits]; segment.sorted_count) {
        segment.prefetch(hash & kRestMask);
      }
    }
    if (i >= 0) entries[i] = find(ids[i]);
  }
}

void DiskIndex::prefetch_insert(uint64_t id) const {
  const Segment& segment = segments_[Index::segment_of(id)];
  if (segment.recent_capacity) prefetch_line(segment.recent() + segment.home_of(mix(id) & kRestMask));
}

DiskEntry& DiskIndex::insert(uint64_t id) {
  most_entries_ = std::max(most_entries_, size_ + 1);
  const uint64_t hash = mix(id), rest = hash & kRestMask;
  Segment& segment = segments_[hash >> kRestBits];
  if (DiskEntry* erased = segment.erased ? segment.find(rest) : nullptr) {
    --segment.erased, ++size_;
    return *erased;
  }
  if (segment.recent_count >= segment.recent_capacity / 4 * 3) merge(hash >> kRestBits);
  Recent& added = *segment.probe(rest);
  added.entry.key = rest & kKeyMask, added.top = rest >> kKeyBits, added.is_used = 1;
  ++segment.recent_count, ++size_;
  return added.entry;
}

void DiskIndex::erase(uint64_t id, DiskEntry& entry) {
  entry.slot = DiskEntry::kErased;
  ++segments_[Index::segment_of(id)].erased, --size_;
}

void DiskIndex::compact(int segment) {
  if (segments_[segment].erased > segments_[segment].sorted_count / 64) merge(segment);
}

}  // namespace fleetps
