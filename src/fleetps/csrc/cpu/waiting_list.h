// An exact count of the pushes of each id that has no row yet, in 32 bits beside the id.
//
// The count takes the bits that the threshold needs, and the step of the last push takes the rest:
// 16 at the least. An age beyond those bits wraps around, so such an id is only dropped later.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <random>
#include <unordered_map>
#include <vector>

#include "cpu/index.h"

namespace fleetps {

// What a checkpoint keeps of each id: its `last_step`, and its `updates` or pushes so far.
struct Usage {
  uint32_t last_step, count;
};

class WaitingList {
 public:
  using Entries = std::vector<std::pair<uint64_t, Usage>>;

  static constexpr uint32_t kMaxThreshold = 1 << 16;

  explicit WaitingList(uint32_t threshold) : threshold_(threshold) {
    while ((1u << count_bits_) < threshold) ++count_bits_;
  }

  int64_t size() const { return size_; }
  void prefetch(uint64_t id) const { index_.prefetch(id); }
  uint32_t count(uint64_t id) const { return count_in(index_.find(id)); }

  // `count` is at least 1.
  void set(uint64_t id, uint32_t count, uint32_t step) {
    const uint32_t value = step << count_bits_ | std::min(count, threshold_ - 1);
    if (earlier_) remember(id);
    index_.assign(id, [&](uint32_t old) { return size_ += old == 0, value; });
  }

  void erase(uint64_t id) {
    if (earlier_) remember(id);
    size_ -= size_ > 0 && index_.erase(id) != 0;
  }

  // Calls `visit(id, count, age)` for each id in one of Index::kSegments parts.
  template <class Visit>
  void for_each(int part, uint32_t step, Visit visit) const {
    index_.for_each(part, [&](uint64_t id, uint32_t value) {
      visit(id, count_in(value), age_in(value, step));
    });
  }

  Entries entries(int part, uint32_t step) const {
    Entries found;
    for_each(part, step, [&](uint64_t id, uint32_t count, uint32_t age) {
      found.push_back({id, {step - age, count}});
    });
    return shuffled(std::move(found));
  }

  // From now on it remembers what each id was before its first change, until `take_part` has been
  // called for the id's part. Take the parts in order.
  void begin_snapshot() {
    if (size_ > 0) earlier_.emplace();
  }
  void end_snapshot() { earlier_.reset(); }
  bool has_snapshot() const { return earlier_.has_value(); }
  int64_t snapshot_bytes() const { return earlier_ ? earlier_->count * kEarlierBytes : 0; }

  // The part's entries as of `begin_snapshot`, which was at that step. Throws std::bad_alloc, also
  // if a change could not be remembered.
  Entries take_part(int part, uint32_t step) {
    if (!earlier_) return {};
    if (earlier_->has_lost_some) throw std::bad_alloc();
    const auto changed = std::move(earlier_->parts[part]);
    earlier_->next_part = part + 1, earlier_->count -= changed.size();
    Entries found;
    const auto add = [&](uint64_t id, uint32_t value) {
      if (value) found.push_back({id, {step - age_in(value, step), count_in(value)}});
    };
    index_.for_each(part, [&](uint64_t id, uint32_t value) {
      if (!changed.count(id)) add(id, value);
    });
    for (const auto& [id, value] : changed) add(id, value);
    return shuffled(std::move(found));
  }

  // The id's entry, whose count is 0 if it has none.
  Usage find(uint64_t id, uint32_t step) const {
    const uint32_t value = index_.find(id);
    return {step - age_in(value, step), count_in(value)};
  }

  // This and `evict` return the ids that they drop.
  template <class Drops>
  std::vector<uint64_t> erase_if(int part, uint32_t step, Drops drops) {
    std::vector<uint64_t> ids;
    for_each(part, step, [&](uint64_t id, uint32_t count, uint32_t age) {
      if (drops(count, age)) ids.push_back(id);
    });
    for (const uint64_t id : ids) erase(id);
    return ids;
  }

  // Drops the older half of the fullest part. The hash makes that a fair sample of the whole.
  std::vector<uint64_t> evict(uint32_t step) {
    std::vector<std::pair<uint32_t, uint64_t>> aged;
    for_each(index_.fullest(), step, [&](uint64_t id, uint32_t, uint32_t age) {
      aged.push_back({age, id});
    });
    const auto middle = aged.begin() + aged.size() / 2;
    std::nth_element(aged.begin(), middle, aged.end());
    std::vector<uint64_t> ids;
    for (auto entry = middle; entry != aged.end(); ++entry) ids.push_back(entry->second);
    for (const uint64_t id : ids) erase(id);
    return ids;
  }

 private:
  struct Earlier {
    std::vector<std::unordered_map<uint64_t, uint32_t>> parts;  // A value of 0 was no entry.
    size_t next_part;
    int64_t count;
    bool has_lost_some;

    Earlier() : parts(Index::kSegments), next_part(0), count(0), has_lost_some(false) {}
  };

  static constexpr int64_t kEarlierBytes = 48;

  // In the order of their hashes they would all collide in an index that is still small.
  static Entries shuffled(Entries entries) {
    std::shuffle(entries.begin(), entries.end(), std::minstd_rand());
    return entries;
  }

  __attribute__((noinline)) void remember(uint64_t id) {
    const size_t part = Index::segment_of(id);
    if (part < earlier_->next_part) return;
    try {
      earlier_->count += earlier_->parts[part].try_emplace(id, index_.find(id)).second;
    } catch (const std::bad_alloc&) {
      earlier_->has_lost_some = true;
    }
  }

  uint32_t count_in(uint32_t value) const { return value & ((1u << count_bits_) - 1); }
  uint32_t age_in(uint32_t value, uint32_t step) const {
    return ((step - (value >> count_bits_)) << count_bits_) >> count_bits_;
  }

  uint32_t threshold_;
  int count_bits_ = 1;
  int64_t size_ = 0;
  Index index_;
  std::optional<Earlier> earlier_;
};

}  // namespace fleetps
