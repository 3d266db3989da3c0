// Chooses which of a table's rows leave RAM. It keeps a byte for each row number. Not thread-safe.
//
// A clock hand passes over the rows. One that was used since the last lap gets a credit of laps,
// which grows with its updates, and leaves when that has run out. A row that was fetched for a lookup
// is on probation until it is pushed or read again. Such rows leave first, so a pass over the whole
// table replaces only its own rows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <vector>

#include "cpu/directory.h"

namespace fleetps {

class CachePolicy {
 public:
  using Numbers = std::vector<uint32_t>;

  explicit CachePolicy(const Directory& directory) : directory_(directory) {}

  int64_t bytes() const { return states_.size() + probation_.size() * sizeof(uint32_t); }

  // Must be called once the directory's end has moved, before any member below.
  void resize() {
    const bool shrinks = static_cast<size_t>(directory_.end()) < states_.size();
    states_.resize(directory_.end());
    if (shrinks && states_.capacity() > 4 * states_.size()) states_.shrink_to_fit();
  }

  // After this, `resize` cannot throw up to that many numbers.
  void reserve(size_t numbers) {
    if (numbers > states_.capacity()) states_.reserve(numbers + numbers / 2);
  }

  // A row has an entry in the disk's index if it has ever been on disk, and is clean while the copy
  // there is still its value.
  bool has_entry(uint32_t number) const { return states_[number] & kHasEntry; }
  bool is_clean(uint32_t number) const { return states_[number] & kIsClean; }

  void note_read(uint32_t number) { states_[number] &= kHasEntry | kIsClean; }
  void note_changed(uint32_t number) { states_[number] &= kHasEntry; }
  void forget(uint32_t number) { states_[number] = 0; }

  void note_fetched(uint32_t number) { states_[number] = kHasEntry | kIsClean | kOnProbation; }
  void begin_probation(const Numbers& fetched) {
    probation_.insert(probation_.end(), fetched.begin(), fetched.end());
  }

  // Up to `most` rows that have not been used again while an eighth of the cache was fetched.
  Numbers take_unused(int64_t most, bool however_new) {
    Numbers unused;
    const size_t rows = directory_.size(), kept = however_new ? 0 : rows / 8;
    for (; probation_.size() > (most > 0 ? kept : rows); probation_.pop_front()) {
      const uint32_t number = probation_.front();
      if (number >= states_.size() || !(states_[number] & kOnProbation)) continue;
      states_[number] &= ~kOnProbation;
      if (most-- > 0) unused.push_back(number);
    }
    return unused;
  }

  // Moves the hand on by up to `steps`, which it counts down, until it has found `most` rows. If a
  // long stretch has none, it gives up that stretch's least updated row, so that no call takes long.
  Numbers sweep(int64_t& steps, size_t most, bool takes_only_clean) {
    Numbers victims;
    steps = std::min<int64_t>(steps, states_.size());
    for (int64_t passed = 0; steps > 0 && victims.size() < most; --steps, ++hand_) {
      if (hand_ >= states_.size()) hand_ = passed = 0;
      uint32_t victim = (takes_only_clean ? is_clean(hand_) : has_run_out(hand_)) ? hand_ : kNoRow;
      if (victim == kNoRow && (takes_only_clean || ++passed < kMaxPassed)) continue;
      if (victim == kNoRow) victim = least_updated(hand_ + 1 - kMaxPassed, hand_ + 1);
      passed = 0;
      if (victim == kNoRow) continue;
      victims.push_back(victim);
      const double updates = directory_.header(victim).updates;
      typical_ += (std::clamp(updates, 1., 4 * typical_) - typical_) / 1024;
    }
    return victims;
  }

 private:
  // A credit of 0 says that the row has been used since the hand last came by.
  static constexpr uint8_t kCredit = 0x1f, kOnProbation = 0x20, kHasEntry = 0x40, kIsClean = 0x80;
  static constexpr int64_t kMaxPassed = 128;

  // Ages the row by a lap.
  bool has_run_out(uint32_t number) {
    uint8_t& state = states_[number];
    if ((state & kCredit) > 1) return --state, false;
    const RowHeader& row = directory_.header(number);
    if (!row.live) return state = 0, false;
    if (state & kCredit) return true;
    state |= static_cast<int>(std::clamp(12 * (row.updates / typical_ - 1), 1., 31.));
    return false;
  }

  uint32_t least_updated(uint32_t first, uint32_t last) const {
    uint32_t least = kNoRow, updates = UINT32_MAX;
    for (uint32_t number = first; number < last; ++number) {
      const RowHeader& row = directory_.header(number);
      if (row.live && row.updates < updates) least = number, updates = row.updates;
    }
    return least;
  }

  const Directory& directory_;
  std::vector<uint8_t> states_;
  std::deque<uint32_t> probation_;  // The rows that were fetched last. Most have been used since.
  uint32_t hand_ = 0;
  double typical_ = 1;  // The updates of the rows that have left lately. Credits are relative to it.
};

}  // namespace fleetps
