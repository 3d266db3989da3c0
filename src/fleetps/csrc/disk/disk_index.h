// An exact map from the id of a row on disk to its place and its age, in under 16 bytes an id.
//
// It has the 256 segments of `Index`. A segment is an array without gaps, sorted by the ids' hashes,
// and a small hash table of the ids that have come since the two were last merged. The hash is a
// bijection, and an entry's place implies its top 12 bits, so the entry stores only the other 52.
// Not thread-safe.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/index.h"
#include "disk/buffer.h"
#include "hash.h"

namespace fleetps {

struct __attribute__((packed)) DiskEntry {
  static constexpr uint32_t kErased = UINT32_MAX;
  static constexpr uint32_t kChanged = UINT32_MAX - 1;  // The row is in RAM, and has no copy.
  static constexpr uint32_t kMaxUpdates = 15;

  uint32_t slot;       // In the table's `RowLog`, or one of the two above.
  uint32_t last_step;  // This and `updates` are as of the row's last move to disk.
  uint64_t key : 52;
  uint64_t updates : 4;  // It saturates.

  bool has_copy() const { return slot < kChanged; }
};

class DiskIndex {
 public:
  static constexpr int64_t kEntryBytes = 16;  // At most, in a large index.

  int64_t size() const { return size_; }
  int64_t most_entries() const { return most_entries_; }  // That it has ever had.
  int64_t bytes() const { return bytes_; }

  // An entry stays where it is until the next `insert` or `compact`. An unknown id gives null.
  DiskEntry* find(uint64_t id) const;
  void find_each(const uint64_t* ids, int64_t n, DiskEntry** entries) const;

  // The id must be unknown, and the caller must set the entry's slot. After std::bad_alloc nothing
  // has changed.
  DiskEntry& insert(uint64_t id);
  void prefetch_insert(uint64_t id) const;

  void erase(uint64_t id, DiskEntry& entry);

  // Gives back the memory of a segment's erased entries.
  void compact(int segment);

  // Calls `visit(hash, entry)` for each id whose `mix` is from `first` to `last`, both included.
  // It may erase.
  template <class Visit>
  void for_each(uint64_t first, uint64_t last, Visit visit) const {
    for (uint64_t i = first >> kRestBits; i <= last >> kRestBits; ++i) {
      const uint64_t base = i << kRestBits;
      const uint64_t low = std::max(first, base) - base;
      const uint64_t high = std::min(last, base + kRestMask) - base;
      segments_[i].for_each(low, high, [&](uint64_t rest, DiskEntry& entry) {
        if (entry.slot != DiskEntry::kErased && low <= rest && rest <= high) {
          visit(base + rest, entry);
        }
      });
    }
  }

  // The same for the ids of one segment.
  template <class Visit>
  void for_each(int segment, Visit visit) const {
    const uint64_t base = static_cast<uint64_t>(segment) << kRestBits;
    for_each(base, base + kRestMask, visit);
  }

 private:
  // The "rest" of a hash is what is left once its segment is known.
  static constexpr int kRestBits = 64 - Index::kSegmentBits, kKeyBits = 52;
  static constexpr int kMinBucketBits = kRestBits - kKeyBits;
  static constexpr uint64_t kRestMask = (uint64_t{1} << kRestBits) - 1;
  static constexpr uint64_t kKeyMask = (uint64_t{1} << kKeyBits) - 1;

  struct __attribute__((packed)) Recent {
    DiskEntry entry;
    uint8_t top : 7;  // The bits of the rest above the key.
    uint8_t is_used : 1;

    uint64_t rest() const { return uint64_t{top} << kKeyBits | entry.key; }
  };

  struct Segment {
    Buffer sorted_bytes, start_bytes, recent_bytes;
    uint32_t sorted_count = 0, recent_count = 0, recent_capacity = 0, erased = 0;
    int bucket_bits = kMinBucketBits;

    DiskEntry* sorted() const { return sorted_bytes.as<DiskEntry>(); }
    Recent* recent() const { return recent_bytes.as<Recent>(); }

    // Where each bucket begins in `sorted`, and then where the last ends. A bucket has the entries
    // whose rests share their top `bucket_bits`.
    uint32_t* starts() const { return start_bytes.as<uint32_t>(); }

    int64_t bytes() const { return sorted_bytes.size() + start_bytes.size() + recent_bytes.size(); }
    uint64_t bucket_of(uint64_t rest) const { return rest >> (kRestBits - bucket_bits); }
    uint32_t home_of(uint64_t rest) const {
      return scale_to(rest >> (kRestBits - 32), recent_capacity);
    }

    uint32_t guess(uint64_t rest) const;
    void prefetch(uint64_t rest) const;
    uint32_t lower_bound(uint64_t rest) const;
    Recent* probe(uint64_t rest) const;
    DiskEntry* find(uint64_t rest) const;
    void drop_erased();
    void split_buckets();
    void merge(int segment);

    // It may visit a few entries outside the range too, and erased ones.
    template <class Visit>
    void for_each(uint64_t low, uint64_t high, Visit visit) const {
      if (recent_capacity == 0) return;
      for (uint64_t bucket = bucket_of(low); bucket <= bucket_of(high); ++bucket) {
        const uint64_t top = bucket >> (bucket_bits - kMinBucketBits) << kKeyBits;
        for (uint32_t at = starts()[bucket], end = starts()[bucket + 1]; at < end; ++at) {
          visit(top | sorted()[at].key, sorted()[at]);
        }
      }
      // An entry lies at its home, or in the unbroken run of entries that follows it.
      const uint32_t first = home_of(low), homes = home_of(high) - first + 1;
      for (uint32_t i = 0, at = first; i < recent_capacity; ++i) {
        if (recent()[at].is_used) {
          visit(recent()[at].rest(), recent()[at].entry);
        } else if (i >= homes) {
          break;
        }
        if (++at == recent_capacity) at = 0;
      }
    }
  };

  void merge(int segment);

  std::array<Segment, Index::kSegments> segments_;
  int64_t size_ = 0, most_entries_ = 0, bytes_ = 0;
};

}  // namespace fleetps
