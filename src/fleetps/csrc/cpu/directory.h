// Which ids of a sparse table have rows, under which numbers, and when each was last updated.
//
// It decides who gets a row and who loses one, and holds no row itself, so it serves rows in any
// memory. Each call takes a batch of ids, and prefetches a few ids ahead. Not thread-safe.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "cpu/index.h"
#include "cpu/pages.h"
#include "cpu/waiting_list.h"

namespace fleetps {

constexpr uint32_t kNoRow = UINT32_MAX;
constexpr int64_t kUnbounded = INT64_MAX;

// The bytes that a server's tables may take together. Several tables may grow at once only while
// there is room for all of that.
struct Budget {
  int64_t limit = kUnbounded;
  std::atomic<int64_t> used = 0;
};

struct RowHeader {
  uint64_t id;
  uint32_t last_step;  // The table's step, modulo 2^32, at the row's last update.
  uint32_t live : 1;
  uint32_t has_state : 1;  // Whether it is past its first update under this rule.
  uint32_t updates : 30;   // With the pushes that it waited through. Saturates.
  static constexpr uint32_t kMaxUpdates = 0x3fffffff;
};

struct Admission {
  uint32_t pushes = 0;     // An id gets its row at this push of it.
  double probability = 1;  // Or at each push, with this probability.
  int64_t max_rows = kUnbounded;

  bool is_gated() const { return pushes > 0 || probability < 1; }
};

// Where a batch of ids went.
struct Placed {
  std::vector<uint32_t> numbers;  // kNoRow for an id that has no row.
  std::vector<int64_t> created;   // The positions whose rows are new, and hold junk.
  int64_t refused = 0;            // Ids left without a row for lack of memory.
};

// What a table has decided by itself. Copies of the table and deltas of it must be told.
struct Journal {
  bool is_on = false;
  std::vector<uint64_t> removed;  // Rows and waiting ids that a bound or `shrink` has dropped.
  std::vector<uint64_t> refused;  // Ids that were left out for lack of memory.
};

class Directory {
 public:
  // Makes room for more rows, or throws std::bad_alloc. Returns how many there is room for in all.
  using Grow = std::function<int64_t()>;

  static constexpr int64_t kIndexBytes = 24;  // An entry's share of an Index.
  static constexpr int64_t kRowOverheadBytes = sizeof(RowHeader) + kIndexBytes;

  // `max_rows` bounds the waiting list too: to so many for each row, or else this least.
  static constexpr int64_t kWaitingPerRow = 4, kMinWaiting = 1 << 16;

  Directory(Admission admission, uint64_t seed, std::shared_ptr<Budget> budget);
  Directory(const Directory&) = delete;
  ~Directory() { budget_->used -= bytes_; }

  int64_t size() const { return end_ - static_cast<int64_t>(free_.size()); }
  int64_t end() const { return end_; }  // Row numbers lie below this; some may be free.
  int64_t bytes() const { return bytes_; }
  int64_t room() const { return budget_->limit - budget_->used; }
  const Admission& admission() const { return admission_; }
  const WaitingList& waiting() const { return waiting_; }
  WaitingList& waiting() { return waiting_; }
  int64_t row_bytes() const { return bytes_a_row_; }  // With its header and its share of the index.
  void prefetch(uint64_t id) const { index_.prefetch(id); }

  RowHeader& header(uint32_t number) const {
    return headers_[number >> kChunkBits].as<RowHeader>()[number & ((1 << kChunkBits) - 1)];
  }

  // Says what a row takes from now on. Throws std::bad_alloc if the budget has no room for that.
  void charge_rows(int64_t bytes_a_row);

  // What it would take after a load of so many rows and waiting ids, within its bounds.
  double bytes_for(double rows, double waiting) const;

  std::vector<uint32_t> find(const uint64_t* ids, int64_t n) const;

  // Finds or makes each id's row. Only a push is held to the admission rule.
  Placed place(const uint64_t* ids, int64_t n, bool is_push, const Grow& grow);

  // Records an update of each row, and returns whether it is the row's first.
  std::vector<uint8_t> touch(const std::vector<uint32_t>& numbers);

  // Records that the rows were written, which takes no step.
  void mark_written(const std::vector<uint32_t>& numbers);

  // Puts an id from a checkpoint back on the waiting list. False if there is no room.
  bool resume_waiting(uint64_t id, Usage usage);

  // Drops the least recently updated rows, down to `max_rows`. Among rows of one age the smallest
  // id goes first, so that copies of a table agree however their rows are numbered.
  void trim();

  // The same between the pieces of a load, whose rows are of any age. It leaves some slack.
  void trim_loaded();

  // Forgets the ids, whether they have rows or wait. Returns how many had rows.
  int64_t erase(const uint64_t* ids, int64_t n);

  // Frees a row's number, and tells no journal. It cannot throw right after `reserve_release`.
  void reserve_release();
  void release(uint32_t number);

  // Gives back the memory of the numbers from `end` on, which must all be free.
  void truncate(int64_t end);

  // In one of kParts parts, drops the rows and waiting ids that were last pushed over `max_age`
  // steps ago, or fewer than `min_count` times. Returns how many rows.
  int64_t shrink(int part, int64_t max_age, int64_t min_count);
  static constexpr int kParts = Index::kSegments;

  // The live rows among [first, last). Growth renumbers no row, so a scan can pause.
  std::vector<uint32_t> scan(int64_t first, int64_t last) const;

  // The same, but only those that were updated or written less than `steps` steps ago.
  std::vector<uint32_t> scan_recent(int64_t first, int64_t last, int64_t steps) const;

  // Sets the step to 0, and makes each row's next update its first. Every id keeps its age.
  void restart();

  // Call this after setting the step or a row's `last_step` from outside.
  void note_new_ages() { candidates_.clear(); }

  uint32_t age(uint32_t last_step) const { return static_cast<uint32_t>(step) - last_step; }

  void note_removed(uint64_t id) {
    if (journal.is_on) journal.removed.push_back(id);
  }

  Journal journal;
  int64_t step = 0;
  int64_t evicted = 0;  // By `trim`, ever.

  // A snapshot asks for the numbers that are freed, since their rows last until the next `place`.
  bool lists_released = false;
  std::vector<uint32_t> released;

  // These two serve a table that has further rows on disk, and so enforces its own bounds.
  bool trims = true;
  int64_t allowance = kUnbounded;  // How many more rows `place` may make. At 0, no id may wait.

 private:
  struct Candidate {
    uint64_t id;
    uint32_t number, last_step;
  };

  static constexpr int kChunkBits = 17;

  bool outlasts(const Candidate& a, const Candidate& b) const {
    return std::pair(age(a.last_step), b.id) < std::pair(age(b.last_step), a.id);
  }
  Candidate candidate(uint32_t number) const {
    return {header(number).id, number, header(number).last_step};
  }
  void refuse(uint64_t id, Placed& placed);
  void charge(int64_t bytes);
  bool admits(uint64_t id);
  void make_waiting_room();
  void compact_waiting();
  uint32_t allocate(uint64_t id, const Grow& grow);
  void find_candidates();

  Admission admission_;
  uint64_t seed_;
  std::shared_ptr<Budget> budget_;
  Index index_;  // From id to row number plus one.
  WaitingList waiting_;
  std::vector<Pages> headers_;
  std::vector<uint32_t> free_;
  std::vector<Candidate> candidates_;  // The oldest rows as of some step, the very oldest last.
  int64_t end_ = 0, capacity_ = 0, bytes_a_row_ = 0, bytes_ = 0, most_waiting_ = 0;
};

}  // namespace fleetps
