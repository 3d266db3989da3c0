// An exact map from any 64-bit id to a nonzero 32-bit value: open addressing, linear probing.
//
// It is 256 segments that double one at a time, so one insert moves at most 1/256 of the entries.
// They start at different sizes, so they fill at different times and an entry costs a steady
// 23 bytes. Segments that have doubled equally often share a block, so that they get huge pages
// long before each could fill one. Not thread-safe. After std::bad_alloc it is unchanged.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/pages.h"
#include "hash.h"

namespace fleetps {

class Index {
 public:
  static constexpr int kSegmentBits = 8;
  static constexpr size_t kSegments = 1 << kSegmentBits;

  Index() {
    for (size_t i = 0; i < kSegments; ++i) segments_[i] = make_segment(i, 0);
  }

  static size_t segment_of(uint64_t id) { return mix(id) >> (64 - kSegmentBits); }

  void prefetch(uint64_t id) const {
    const Segment& segment = segments_[segment_of(id)];
    const char* home = reinterpret_cast<const char*>(segment.slots + segment.home(id));
    prefetch_line(home);
    prefetch_line(home + 3 * sizeof(Slot));  // A probe often crosses into the next line.
  }

  // Returns 0 for an unknown id.
  uint32_t find(uint64_t id) const { return segments_[segment_of(id)].probe(id)->value; }

  // Stores `make(old)`, which is not 0, and returns it. `old` is 0 for an unknown id.
  template <class Make>
  uint32_t assign(uint64_t id, Make make) {
    Segment& segment = segments_[segment_of(id)];
    Slot* slot = segment.probe(id);
    const uint32_t old = slot->value;
    if (old == 0 && segment.size >= segment.capacity / 4 * 3) {
      resize(segment_of(id), segment.doublings + 1);
      slot = segment.probe(id);
    }
    *slot = {id, make(old)};
    segment.size += old == 0;
    return slot->value;
  }

  // Calls `visit(id, value)` for each entry of one segment. An id never changes its segment.
  template <class Visit>
  void for_each(int segment, Visit visit) const {
    const Slot* slots = segments_[segment].slots;
    for (const Slot* slot = slots; slot != slots + segments_[segment].capacity; ++slot) {
      if (slot->value) visit(uint64_t{slot->id}, uint32_t{slot->value});
    }
  }

  int fullest() const {
    const auto is_emptier = [](const Segment& a, const Segment& b) { return a.size < b.size; };
    return std::max_element(segments_.begin(), segments_.end(), is_emptier) - segments_.begin();
  }

  // Returns the value that the id had, or 0. Later entries move back, so no tombstone is left.
  uint32_t erase(uint64_t id) {
    Segment& segment = segments_[segment_of(id)];
    Slot* slots = segment.slots;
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

  // Halves the segments that would still have room then.
  void shrink() {
    for (size_t i = 0; i < kSegments; ++i) {
      uint32_t doublings = segments_[i].doublings;
      while (doublings > 0 && segments_[i].size < 0.7 * capacity_of(i, doublings - 1) - 3) {
        --doublings;
      }
      if (doublings < segments_[i].doublings) resize(i, doublings);
    }
  }

 private:
  struct __attribute__((packed)) Slot {
    uint64_t id;
    uint32_t value;
  };

  struct Segment {
    Slot* slots;
    uint32_t capacity, size, doublings;

    uint32_t home(uint64_t id) const { return scale_to(mix(id) >> (32 - kSegmentBits), capacity); }
    uint32_t next(uint32_t at) const { return at + 1 == capacity ? 0 : at + 1; }
    uint32_t distance(uint32_t from, uint32_t to) const {
      return to >= from ? to - from : to + capacity - from;
    }

    // The id's slot, or the empty one where it belongs.
    Slot* probe(uint64_t id) const {
      uint32_t at = home(id);
      while (slots[at].value && slots[at].id != id) at = next(at);
      return slots + at;
    }
  };

  struct Block {
    Pages pages;
    size_t segments = 0;  // It has no pages while it has none.
  };

  // Where a segment begins in its block. Before any doubling they have from 4 to 8 slots.
  static size_t start_of(size_t i, uint32_t doublings) {
    const auto grown = [](double segments) { return std::exp2(segments / kSegments) - 1; };
    return std::ldexp(4 * grown(i) / grown(1), doublings);
  }

  static uint32_t capacity_of(size_t i, uint32_t doublings) {
    return start_of(i + 1, doublings) - start_of(i, doublings);
  }

  Segment make_segment(size_t i, uint32_t doublings) {
    if (doublings == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[doublings];
    if (block.segments == 0) block.pages = Pages(start_of(kSegments, doublings) * sizeof(Slot), false);
    ++block.segments;
    Slot* slots = block.pages.as<Slot>() + start_of(i, doublings);
    return {slots, capacity_of(i, doublings), 0, doublings};
  }

  // Homes keep their order at any capacity, so this reads and writes nearly in sequence.
  __attribute__((noinline)) void resize(size_t i, uint32_t doublings) {
    const Segment old = segments_[i];
    Segment& fresh = segments_[i] = make_segment(i, doublings);
    fresh.size = old.size;
    if (doublings < old.doublings) {
      has_shrunk_ = true;
      Pages::allow_huge_pages(old.slots, old.capacity * sizeof(Slot), false);
    } else if (has_shrunk_) {
      Pages::allow_huge_pages(fresh.slots, fresh.capacity * sizeof(Slot), true);
    }
    for (const Slot* slot = old.slots; slot != old.slots + old.capacity; ++slot) {
      if (slot->value) *fresh.probe(slot->id) = *slot;
    }
    Pages::clear(old.slots, old.capacity * sizeof(Slot));
    Block& block = blocks_[old.doublings];
    if (--block.segments == 0) block.pages = Pages();
  }

  std::array<Segment, kSegments> segments_;
  std::vector<Block> blocks_;  // By number of doublings.
  bool has_shrunk_ = false;
};

}  // namespace fleetps
