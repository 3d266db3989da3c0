// Chooses which of a table's rows leave RAM. It keeps a byte for each row number. Not thread-safe.
//
// A clock hand passes over the rows. One that was used since the last lap gets a credit of laps in
// proportion to its updates, and leaves when that has run out. A row that was fetched for a lookup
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

  // Moves the hand on by up to `steps`, which it counts down, until it has found `most` rows.
  Numbers sweep(int64_t& steps, size_t most, bool takes_only_clean) {
    Numbers victims;
    steps = std::min<int64_t>(steps, states_.size());
    for (; steps > 0 && victims.size() < most; --steps, ++hand_) {
      if (hand_ >= states_.size()) hand_ = 0;
      uint8_t& state = states_[hand_];
      if (takes_only_clean) {
        if (state & kIsClean) victims.push_back(hand_);
      } else if ((state & kCredit) > 1) {
        --state;
      } else if (const RowHeader& row = directory_.header(hand_); !row.live) {
        state = 0;
      } else if ((state & kCredit) == 0) {
        state |= static_cast<int>(std::clamp(kLapsAnUpdate * row.updates / typical_, 1., 31.));
      } else {
        victims.push_back(hand_);
        typical_ += (std::clamp<double>(row.updates, 1, 4 * typical_) - typical_) / 1024;
      }
    }
    return victims;
  }

 private:
  // A credit of 0 says that the row has been used since the hand last came by.
  static constexpr uint8_t kCredit = 0x1f, kOnProbation = 0x20, kHasEntry = 0x40, kIsClean = 0x80;
  static constexpr double kLapsAnUpdate = 2;

  const Directory& directory_;
  std::vector<uint8_t> states_;
  std::deque<uint32_t> probation_;  // The rows that were fetched last. Most have been used since.
  uint32_t hand_ = 0;
  double typical_ = 1;  // The updates of the rows that have left lately. Credits are relative to it.
};

}  // namespace fleetps
