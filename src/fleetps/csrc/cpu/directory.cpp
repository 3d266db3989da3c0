#include "cpu/directory.h"

#include <algorithm>
#include <new>

#include "cpu/dispatch.h"

namespace fleetps {

Directory::Directory(Admission admission, uint64_t seed, std::shared_ptr<Budget> budget)
    : admission_(admission), seed_(seed), budget_(std::move(budget)), waiting_(admission.pushes) {}

void Directory::charge(int64_t bytes) {
  if (bytes > 0 && bytes > room()) throw std::bad_alloc();
  budget_->used += bytes;
  bytes_ += bytes;
}

void Directory::charge_rows(int64_t bytes_a_row) {
  bytes_a_row += kRowOverheadBytes;
  charge((bytes_a_row - bytes_a_row_) * end_);
  bytes_a_row_ = bytes_a_row;
}

double Directory::bytes_for(double rows, double waiting) const {
  const double max_rows = admission_.max_rows;
  const double max_waiting = std::max<double>(kMinWaiting, kWaitingPerRow * max_rows);
  return std::min(rows, max_rows * 16 / 15) * bytes_a_row_ +
         (admission_.pushes > 1 ? std::min(waiting, max_waiting) * kIndexBytes : 0);
}

std::vector<uint32_t> Directory::find(const uint64_t* ids, int64_t n) const {
  std::vector<uint32_t> numbers(n);
  for (int64_t i = 0; i < n; ++i) {
    prefetch_ahead(i, n, [&](int64_t due) { index_.prefetch(ids[due]); });
    numbers[i] = index_.find(ids[i]) - 1;
  }
  return numbers;
}

Placed Directory::place(const uint64_t* ids, int64_t n, bool is_push, const Grow& grow) {
  Placed placed{std::vector<uint32_t>(n), {}};
  placed.created.reserve(n);
  const bool is_gated = is_push && admission_.is_gated(), counts = admission_.pushes > 1;
  bool is_full = false;  // Then only free numbers are tried: an exception for each id is slow.
  for (int64_t i = 0; i < n; ++i) {
    prefetch_ahead(i, n, [&](int64_t due) {
      index_.prefetch(ids[due]);
      if (counts) waiting_.prefetch(ids[due]);
    });
    if ((placed.numbers[i] = index_.find(ids[i]) - 1) != kNoRow) continue;
    if (is_full && (free_.empty() || allowance <= 0)) {
      refuse(ids[i], placed);
      continue;
    }
    try {
      if (is_gated && !admits(ids[i])) continue;
      const auto make = [&](uint32_t) { return allocate(ids[i], grow) + 1; };
      placed.numbers[i] = index_.assign(ids[i], make) - 1;
      placed.created.push_back(i);
      if (!counts) continue;
      header(placed.numbers[i]).updates = waiting_.count(ids[i]);
      waiting_.erase(ids[i]);
    } catch (const std::bad_alloc&) {
      is_full = true;
      refuse(ids[i], placed);
    }
  }
  return placed;
}

void Directory::refuse(uint64_t id, Placed& placed) {
  ++placed.refused;
  if (journal.is_on) journal.refused.push_back(id);
}

bool Directory::admits(uint64_t id) {
  if (admission_.probability < 1) {
    return (mix(mix(id ^ seed_) + step) >> 11) * 0x1p-53 < admission_.probability;
  }
  const uint32_t count = waiting_.count(id) + 1;
  if (count >= admission_.pushes) return true;
  if (count == 1) make_waiting_room();
  waiting_.set(id, count, step);
  return false;
}

void Directory::make_waiting_room() {
  const int64_t size = waiting_.size();
  if (size >= kMinWaiting && size / kWaitingPerRow >= admission_.max_rows) {
    for (const uint64_t id : waiting_.evict(step)) note_removed(id);
  }
  if (waiting_.size() == most_waiting_) {
    if (allowance <= 0) throw std::bad_alloc();
    charge(kIndexBytes);
    ++most_waiting_;
  }
}

// The memory of dropped ids comes back with a new list.
void Directory::compact_waiting() {
  if (waiting_.size() >= most_waiting_ / 4 * 3 || waiting_.has_snapshot()) return;
  WaitingList smaller(admission_.pushes);
  for (int part = 0; part < kParts; ++part) {
    for (const auto& [id, usage] : waiting_.entries(part, step)) {
      smaller.set(id, usage.count, usage.last_step);
    }
  }
  waiting_ = std::move(smaller);
  charge((waiting_.size() - most_waiting_) * kIndexBytes);
  most_waiting_ = waiting_.size();
}

bool Directory::resume_waiting(uint64_t id, Usage usage) {
  if (admission_.pushes < 2 || usage.count == 0 || index_.find(id)) return true;
  try {
    make_waiting_room();
    waiting_.set(id, usage.count, usage.last_step);
  } catch (const std::bad_alloc&) {
    return false;
  }
  return true;
}

uint32_t Directory::allocate(uint64_t id, const Grow& grow) {
  if (allowance <= 0) throw std::bad_alloc();
  uint32_t number;
  if (free_.empty()) {
    if (end_ == kNoRow || bytes_a_row_ > room()) throw std::bad_alloc();
    if (end_ == capacity_) capacity_ = grow();
    if (static_cast<size_t>(end_ >> kChunkBits) == headers_.size()) {
      headers_.emplace_back(sizeof(RowHeader) << kChunkBits, headers_.empty());
    }
    charge(bytes_a_row_);
    number = end_++;
  } else {
    number = free_.back();
    free_.pop_back();
  }
  --allowance;
  header(number) = {id, static_cast<uint32_t>(step), 1, 0, 0};
  return number;
}

std::vector<uint8_t> Directory::touch(const std::vector<uint32_t>& numbers) {
  const int64_t n = numbers.size();
  std::vector<uint8_t> is_first(n);
  for (int64_t i = 0; i < n; ++i) {
    prefetch_ahead(i, n, [&](int64_t due) {
      if (numbers[due] != kNoRow) prefetch_line(&header(numbers[due]));
    });
    if (numbers[i] == kNoRow) continue;
    RowHeader& row = header(numbers[i]);
    is_first[i] = !row.has_state;
    row.has_state = 1;
    row.last_step = static_cast<uint32_t>(step);
    if (row.updates < RowHeader::kMaxUpdates) ++row.updates;
  }
  return is_first;
}

// Rows of this very step may be among the candidates. The written ones then join them, in order.
void Directory::mark_written(const std::vector<uint32_t>& numbers) {
  const auto order = [this](const Candidate& a, const Candidate& b) { return outlasts(a, b); };
  const int64_t before = candidates_.size();
  for (const uint32_t number : numbers) {
    if (number == kNoRow) continue;
    header(number).last_step = static_cast<uint32_t>(step);
    if (before && outlasts(candidates_[0], candidate(number))) {
      candidates_.push_back(candidate(number));
    }
  }
  std::sort(candidates_.begin() + before, candidates_.end(), order);
  std::inplace_merge(candidates_.begin(), candidates_.begin() + before, candidates_.end(), order);
}

void Directory::reserve_release() {
  for (std::vector<uint32_t>* list : {&free_, &released}) {
    if (list->size() == list->capacity()) list->reserve(2 * list->size() + 1);
  }
}

void Directory::release(uint32_t number) {
  if (lists_released) released.push_back(number);
  free_.push_back(number);
  index_.erase(header(number).id);
  header(number).live = 0;
}

void Directory::truncate(int64_t end) {
  free_.erase(std::remove_if(free_.begin(), free_.end(), [=](int64_t n) { return n >= end; }),
              free_.end());
  if (free_.capacity() > 4 * free_.size()) free_.shrink_to_fit();
  headers_.resize((end + (1 << kChunkBits) - 1) >> kChunkBits);
  if (const int64_t used = end & ((1 << kChunkBits) - 1)) {
    Pages::release(&header(end), ((1 << kChunkBits) - used) * sizeof(RowHeader));
  }
  charge((end - end_) * bytes_a_row_);
  end_ = end;
  candidates_.clear();
  index_.shrink();
}

// A row that was updated after it became a candidate is newer than all the others, so skipping it
// keeps the order exact, and pushes keep no list.
void Directory::trim() {
  while (trims && size() > admission_.max_rows) {
    if (candidates_.empty()) find_candidates();
    const int64_t left = candidates_.size();
    if (left > 2 * kAhead) prefetch_line(&header(candidates_[left - 1 - 2 * kAhead].number));
    if (left > kAhead) index_.prefetch(candidates_[left - 1 - kAhead].id);
    const Candidate oldest = candidates_.back();
    candidates_.pop_back();
    const RowHeader& row = header(oldest.number);
    if (row.live && row.id == oldest.id && row.last_step == oldest.last_step) {
      note_removed(oldest.id);
      release(oldest.number);
      ++evicted;
    }
  }
}

void Directory::trim_loaded() {
  candidates_.clear();
  if (size() - size() / 16 > admission_.max_rows) trim();
  candidates_.clear();
}

// The oldest sixteenth or so, by a sample, in one pass over the headers.
void Directory::find_candidates() {
  const auto order = [this](const Candidate& a, const Candidate& b) { return outlasts(a, b); };
  std::vector<Candidate> sample;
  for (uint32_t i = 0; i < 1024; ++i) {
    const uint32_t number = scale_to(mix(i + step), end_);
    if (header(number).live) sample.push_back(candidate(number));
  }
  std::sort(sample.rbegin(), sample.rend(), order);
  for (uint32_t number = 0; number < end_; ++number) {
    if (!header(number).live) continue;
    if (sample.empty() || !outlasts(candidate(number), sample[sample.size() / 16])) {
      candidates_.push_back(candidate(number));
    }
  }
  std::sort(candidates_.begin(), candidates_.end(), order);
}

int64_t Directory::erase(const uint64_t* ids, int64_t n) {
  const int64_t before = size();
  for (int64_t i = 0; i < n; ++i) {
    if (const uint32_t value = index_.find(ids[i])) release(value - 1);
    waiting_.erase(ids[i]);
  }
  return before - size();
}

int64_t Directory::shrink(int part, int64_t max_age, int64_t min_count) {
  const auto drops = [=](uint32_t count, uint32_t age) {
    return age > max_age || count < min_count;
  };
  for (const uint64_t id : waiting_.erase_if(part, step, drops)) note_removed(id);
  if (part == kParts - 1) compact_waiting();
  // By the index, not by number: the parts must not move while the table grows between two calls.
  std::vector<uint32_t> numbers;
  index_.for_each(part, [&](uint64_t, uint32_t value) { numbers.push_back(value - 1); });
  const int64_t before = size(), n = numbers.size();
  for (int64_t i = 0; i < n; ++i) {
    if (i + kAhead < n) prefetch_line(&header(numbers[i + kAhead]));
    const RowHeader& row = header(numbers[i]);
    if (!drops(row.updates, age(row.last_step))) continue;
    note_removed(row.id);
    release(numbers[i]);
  }
  return before - size();
}

std::vector<uint32_t> Directory::scan(int64_t first, int64_t last) const {
  std::vector<uint32_t> numbers;
  for (int64_t number = std::max<int64_t>(first, 0); number < std::min(last, end_); ++number) {
    if (header(number).live) numbers.push_back(number);
  }
  return numbers;
}

std::vector<uint32_t> Directory::scan_recent(int64_t first, int64_t last, int64_t steps) const {
  std::vector<uint32_t> numbers;
  for (int64_t number = std::max<int64_t>(first, 0); number < std::min(last, end_); ++number) {
    const RowHeader& row = header(number);
    if (age(row.last_step) < steps && row.live) numbers.push_back(number);
  }
  return numbers;
}

void Directory::restart() {
  const uint32_t taken = static_cast<uint32_t>(step);
  for (int part = 0; part < kParts; ++part) {
    for (const auto& [id, usage] : waiting_.entries(part, taken)) {
      waiting_.set(id, usage.count, usage.last_step - taken);
    }
  }
  for (int64_t number = 0; number < end_; ++number) {
    header(number).last_step -= taken, header(number).has_state = 0;
  }
  candidates_.clear();
  step = 0;
}

}  // namespace fleetps
