// An exact map from any 64-bit id to a nonzero 32-bit value: open addressing, linear probing.
//
// It is 64 segments that double one at a time, so one insert moves at most 1/64 of the entries.
// They start at different sizes, so they fill at different times and an entry costs a steady
// 23 bytes. Not thread-safe. After std::bad_alloc it is unchanged.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "cpu/pages.h"
#include "hash.h"

namespace fleetps {

class Index {
 public:
  Index() {
    for (size_t i = 0; i < segments_.size(); ++i) {
      segments_[i] = Segment(16 * std::exp2(static_cast<double>(i) / segments_.size()));
    }
  }

  void prefetch(uint64_t id) const {
    const Segment& segment = segments_[segment_of(id)];
    const char* home = reinterpret_cast<const char*>(segment.slots() + segment.home(id));
    __builtin_prefetch(home);
    __builtin_prefetch(home + 3 * sizeof(Slot));  // A probe often crosses into the next line.
  }

  // Returns 0 for an unknown id.
  uint32_t find(uint64_t id) const { return segments_[segment_of(id)].probe(id)->value; }

  // Returns the id's value, storing `make()` first if the id is unknown.
  template <class Make>
  uint32_t find_or_insert(uint64_t id, Make make) {
    Segment& segment = segments_[segment_of(id)];
    Slot* slot = segment.probe(id);
    if (slot->value == 0) {
      if (segment.size >= segment.capacity / 4 * 3) {
        segment = segment.doubled();
        slot = segment.probe(id);
      }
      *slot = {id, make()};
      ++segment.size;
    }
    return slot->value;
  }

  // Returns the value that the id had, or 0. Later entries move back, so no tombstone is left.
  uint32_t erase(uint64_t id) {
    Segment& segment = segments_[segment_of(id)];
    Slot* slots = segment.slots();
    uint32_t hole = segment.probe(id) - slots;
    const uint32_t value = slots[hole].value;
    if (value == 0) return 0;
    for (uint32_t at = segment.next(hole); slots[at].value; at = segment.next(at)) {
      if (segment.distance(segment.home(slots[at].id), at) >= segment.distance(hole, at)) {
        slots[hole] = slots[at];
        hole = at;
      }
    }
    slots[hole].value = 0;
    --segment.size;
    return value;
  }

 private:
  struct __attribute__((packed)) Slot {
    uint64_t id;
    uint32_t value;
  };

  struct Segment {
    Pages pages;
    uint32_t capacity = 0, size = 0;

    Segment() = default;
    explicit Segment(uint32_t n)
        : pages(n * sizeof(Slot), n * sizeof(Slot) >= Pages::kHugeBytes), capacity(n) {}

    Slot* slots() const { return pages.as<Slot>(); }
    uint32_t home(uint64_t id) const { return scale_to(mix(id) >> (32 - kSegmentBits), capacity); }
    uint32_t next(uint32_t at) const { return at + 1 == capacity ? 0 : at + 1; }
    uint32_t distance(uint32_t from, uint32_t to) const {
      return to >= from ? to - from : to + capacity - from;
    }

    // The id's slot, or the empty one where it belongs.
    Slot* probe(uint64_t id) const {
      uint32_t at = home(id);
      while (slots()[at].value && slots()[at].id != id) at = next(at);
      return slots() + at;
    }

    // Homes keep their order at any capacity, so this reads and writes nearly in sequence.
    __attribute__((noinline)) Segment doubled() const {
      Segment wider(2 * capacity);
      for (const Slot* slot = slots(); slot != slots() + capacity; ++slot) {
        if (slot->value) *wider.probe(slot->id) = *slot;
      }
      wider.size = size;
      return wider;
    }
  };

  static constexpr int kSegmentBits = 6;
  static size_t segment_of(uint64_t id) { return mix(id) >> (64 - kSegmentBits); }

  std::array<Segment, 1 << kSegmentBits> segments_;
};

}  // namespace fleetps
