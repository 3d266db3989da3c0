// One shard of a sparse table: every 64-bit id has a row of its own.
//
// `Rows` holds the floats, and has the members of `RowStore`. There is no lock: several threads may
// read a table, or else one may change it. Where memory runs out, or the budget, ids go without
// rows, and the call counts them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "cpu/directory.h"
#include "hash.h"
#include "initializer.h"
#include "row_format.h"
#include "rules.h"
#include "snapshot.h"
#include "threads.h"

namespace fleetps {

struct Pushed {
  std::optional<uint64_t> overflowed;  // An id whose update would not have been finite.
  int64_t refused;
};

struct ShardId {
  uint32_t number, total;
  bool has(uint64_t id) const { return shard_of(id, total) == number; }
};

// All that a table knows of one id, except the floats of its row.
struct Record {
  enum Kind : uint32_t { kAbsent, kWaiting, kRow, kRowWithState } kind;
  Usage usage;

  static Record of(const RowHeader& row) {
    return {row.has_state ? kRowWithState : kRow, {row.last_step, row.updates}};
  }
};

// Where a table's rows lie.
struct Tiers {
  int64_t ram_bytes, disk_bytes, disk_rows;  // A row that is in both counts as in RAM.
};

template <class Rows>
class SparseTable {
 public:
  template <class... More>
  SparseTable(RowFormat format, Initializer initializer, Admission admission,
              std::shared_ptr<Budget> budget, More... more)
      : directory(admission, initializer.seed, std::move(budget)),
        rows_(format, initializer, more...) {
    directory.charge_rows(format.bytes());
  }

  template <class... More>
  SparseTable(int64_t dim, Initializer initializer, Admission admission = {},
              std::shared_ptr<Budget> budget = std::make_shared<Budget>(), More... more)
      : SparseTable(RowFormat::without_state(dim), initializer, admission, budget, more...) {}

  const RowFormat& format() const { return rows_.format(); }
  int64_t dim() const { return format().dim; }
  int64_t width() const { return format().width; }
  Rows& rows() { return rows_; }
  const Rows& rows() const { return rows_; }

  // `Directory` has the contracts of these. A table with rows on disk has its own of each.
  int64_t size() const { return directory.size(); }
  int64_t end() const { return directory.end(); }
  int64_t bytes() const { return directory.bytes(); }
  void trim() { directory.trim(); }
  int64_t erase(const uint64_t* ids, int64_t n) { return directory.erase(ids, n); }
  int64_t shrink(int part, int64_t max_age, int64_t min_count) {
    return directory.shrink(part, max_age, min_count);
  }
  void set_step(int64_t step) { directory.step = step, directory.note_new_ages(); }
  Tiers tiers() const { return {bytes(), 0, 0}; }

  // The ids at those positions. With `steps`, only the ones that have changed in so many.
  std::vector<uint64_t> scan(int64_t first, int64_t last, std::optional<int64_t> steps) const {
    const auto numbers =
        steps ? directory.scan_recent(first, last, *steps) : directory.scan(first, last);
    std::vector<uint64_t> ids(numbers.size());
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = directory.header(numbers[i]).id;
    return ids;
  }

  // Makes room for that many floats of state in each row. Throws std::bad_alloc.
  void reserve(int64_t state_floats) {
    const RowFormat wider = format().with_state(state_floats);
    if (wider.width <= width()) return;
    directory.charge_rows(wider.bytes());
    try {
      rows_.widen(wider, directory.end());
    } catch (...) {
      directory.charge_rows(format().bytes());
      throw;
    }
  }

  // Copies out one column of `dim` floats: 0 is the weights, 1 and up the optimizer state. It
  // creates no row. An unknown id reads as it would start, or as zeros.
  void read(const uint64_t* ids, int64_t n, int column, bool unknown_as_zeros, float* out) const {
    const auto numbers = directory.find(ids, n);
    if (column > 0) return rows_.read(numbers, format().offset_of(column), dim(), out);
    const bool as_zeros = unknown_as_zeros || directory.admission().is_gated();
    rows_.read_weights(numbers, as_zeros ? nullptr : ids, out);
  }

  // Sets the first `count` floats of one column, creating rows. Returns how many it could not.
  int64_t write(const uint64_t* ids, int64_t n, int column, int64_t count, const float* values) {
    reserve(format().offset_of(column) + count - dim());
    const Placed placed = place(ids, n, false);
    rows_.start(placed, ids);
    rows_.write(placed.numbers, format().offset_of(column), count, values);
    for (int64_t i = 0; i < n; ++i) {
      if (placed.numbers[i] == kNoRow) continue;
      RowHeader& header = directory.header(placed.numbers[i]);
      // A row that is given optimizer state, other than zeros, is past its first update.
      if (column == 1) header.has_state = any_of(values + i * count, count);
      if (header.has_state && header.updates == 0) header.updates = 1;
    }
    directory.mark_written(placed.numbers);
    directory.trim();
    return placed.refused;
  }

  // Advances the step, and updates the row of each id that has one or is admitted.
  Pushed push(const Settings& settings, const uint64_t* ids, int64_t n, const float* gradients,
              const Threads& threads = {}) {
    reserve(state_floats(settings, dim()));
    ++directory.step;
    const Placed placed = place(ids, n, true);
    rows_.start(placed, ids);
    const std::vector<uint8_t> is_first = directory.touch(placed.numbers);
    const int64_t at = update(settings, placed.numbers, ids, is_first.data(), gradients, threads);
    directory.trim();
    return {at < 0 ? std::nullopt : std::optional(ids[at]), placed.refused};
  }

  // The most that a push of `n` ids can take from the budget.
  int64_t most_growth(const Settings& settings, int64_t n) const {
    const RowFormat wider = format().with_state(state_floats(settings, dim()));
    const int64_t bytes = std::max(wider.bytes(), format().bytes());
    const int64_t overhead = Directory::kRowOverheadBytes + Directory::kIndexBytes;
    return (bytes - format().bytes()) * directory.end() + (bytes + overhead) * n;
  }

  // Leaves the weights, and has the optimizer start over on every row.
  void reset_state() {
    if (snapshot_) snapshot_->failure = "its optimizer state was reset";
    const int64_t floats = width() - dim(), piece = std::max<int64_t>(1, (1 << 18) / width());
    const std::vector<float> zeros(piece * floats);
    for (int64_t first = 0; floats > 0 && first < directory.end(); first += piece) {
      rows_.write(directory.scan(first, first + piece), dim(), floats, zeros.data());
    }
    directory.restart();
  }

  // The first `count` floats of the rows of those numbers, and the rest that a checkpoint has.
  void dump(const std::vector<uint32_t>& numbers, int64_t count, RowsOut out) const {
    for (size_t i = 0; i < numbers.size(); ++i) {
      const RowHeader& header = directory.header(numbers[i]);
      out.ids[i] = header.id, out.usage[i] = {header.last_step, header.updates};
    }
    rows_.read(numbers, 0, count, out.values);
  }

  // Until `end_snapshot`, `take_rows` and the waiting list's `take_part` give the table as it is
  // now. It costs a bit for each row, and the copies. Only `reset_state` spoils it.
  void begin_snapshot() {
    end_snapshot();
    snapshot_ = std::make_unique<Snapshot>(width(), directory.step, directory.end());
    directory.lists_released = true;
    directory.waiting().begin_snapshot();
  }

  void end_snapshot() {
    snapshot_.reset();
    directory.lists_released = false, directory.released = std::vector<uint32_t>();
    directory.waiting().end_snapshot();
  }

  Snapshot* snapshot() const { return snapshot_.get(); }

  // The memory of its copies of rows, with those that `keep_released` has yet to make.
  int64_t snapshot_bytes() const {
    return snapshot_ ? snapshot_->bytes_with(directory.released.size()) : 0;
  }

  // Hands out up to `most` rows of the snapshot that have not been handed out, and returns how
  // many. That is under `most` only at the end.
  int64_t take_rows(int64_t most, RowsOut out) {
    keep_released();
    Snapshot& snapshot = *snapshot_;
    if (snapshot.failure) throw std::runtime_error(snapshot.failure);
    const int64_t kept = snapshot.take_kept(most, out);
    const int64_t last = std::min<int64_t>(snapshot.is_taken.size(), directory.end());
    std::vector<uint32_t> numbers;
    for (; kept + std::ptrdiff_t(numbers.size()) < most && snapshot.next < last; ++snapshot.next) {
      if (snapshot.claim(snapshot.next) && directory.header(snapshot.next).live) {
        numbers.push_back(snapshot.next);
      }
    }
    dump(numbers, snapshot.width, out.from(kept, snapshot.width));
    return kept + numbers.size();
  }

  // Copies the freed rows that a snapshot still wants. Call it before their memory is used again.
  void keep_released() {
    if (snapshot_) keep(std::exchange(directory.released, {}));
  }

  // Finds or makes the rows of ids that are about to change.
  Placed place(const uint64_t* ids, int64_t n, bool is_push) {
    keep_released();
    Placed placed = directory.place(ids, n, is_push, [this] { return rows_.grow(); });
    if (snapshot_) {
      for (const int64_t i : placed.created) snapshot_->claim(placed.numbers[i]);
      keep(placed.numbers);
    }
    return placed;
  }

  // Takes in those dumped rows, of `count` floats, that belong to `shard`. Set the step first,
  // and trim after the last. Returns how many found no room.
  int64_t load(const uint64_t* ids, int64_t n, const Usage* usage, int64_t count,
               const float* values, ShardId shard) {
    reserve(count - dim());
    std::vector<uint64_t> mine;
    std::copy_if(ids, ids + n, std::back_inserter(mine), [&](auto id) { return shard.has(id); });
    const Placed placed = place(mine.data(), mine.size(), false);
    if (count < width()) rows_.start(placed, mine.data());
    std::vector<uint32_t> numbers(n, kNoRow);
    for (int64_t i = 0, next = 0; i < n; ++i) {
      if (!shard.has(ids[i]) || (numbers[i] = placed.numbers[next++]) == kNoRow) continue;
      RowHeader& header = directory.header(numbers[i]);
      header.last_step = usage[i].last_step;
      header.updates = std::min(usage[i].count, RowHeader::kMaxUpdates);
      // A row that is as old as the table's steps has had no update since `reset_state`.
      const uint32_t age = static_cast<uint32_t>(directory.step) - usage[i].last_step;
      header.has_state = usage[i].count > 0 && count > dim() &&
                         (age < directory.step || any_of(values + i * count + dim(), count - dim()));
    }
    rows_.write(numbers, 0, count, values);
    directory.trim_loaded();
    return placed.refused;
  }

  // Has those dumped ids that belong to `shard` wait again. Returns how many found no room.
  int64_t load_waiting(const uint64_t* ids, int64_t n, const Usage* usage, ShardId shard) {
    for (int64_t i = 0; i < n; ++i) {
      if (shard.has(ids[i]) && !directory.resume_waiting(ids[i], usage[i])) return n - i;
    }
    return 0;
  }

  // Gives each id's record, and `width()` floats for each that has a row. Returns how many have.
  int64_t read_records(const uint64_t* ids, int64_t n, Record* records, float* values) const {
    const std::vector<uint32_t> found = directory.find(ids, n);
    std::vector<uint32_t> numbers;
    for (int64_t i = 0; i < n; ++i) {
      if (found[i] == kNoRow) {
        const Usage usage = directory.waiting().find(ids[i], directory.step);
        records[i] = usage.count ? Record{Record::kWaiting, usage} : Record{Record::kAbsent, {}};
        continue;
      }
      records[i] = Record::of(directory.header(found[i]));
      numbers.push_back(found[i]);
    }
    rows_.read(numbers, 0, width(), values);
    return numbers.size();
  }

  // Makes the ids exactly what they were in the table that gave the records, and evicts nothing.
  // `values` has `width()` floats for each record of a row. Returns how many found no room.
  int64_t write_records(const uint64_t* ids, int64_t n, const Record* records,
                        const float* values) {
    std::vector<uint64_t> with_rows, others;
    for (int64_t i = 0; i < n; ++i) {
      (records[i].kind >= Record::kRow ? with_rows : others).push_back(ids[i]);
    }
    directory.erase(others.data(), others.size());
    Placed placed = place(with_rows.data(), with_rows.size(), false);
    for (int64_t i = 0, next = 0; i < n; ++i) {
      const auto& [kind, usage] = records[i];
      if (kind == Record::kWaiting) placed.refused += !directory.resume_waiting(ids[i], usage);
      if (kind < Record::kRow || placed.numbers[next++] == kNoRow) continue;
      RowHeader& header = directory.header(placed.numbers[next - 1]);
      header.last_step = usage.last_step;
      header.updates = std::min(usage.count, RowHeader::kMaxUpdates);
      header.has_state = kind == Record::kRowWithState;
    }
    rows_.write(placed.numbers, 0, width(), values);
    directory.note_new_ages();
    return placed.refused;
  }

  Directory directory;

 private:
  static bool any_of(const float* values, int64_t n) {
    return std::any_of(values, values + n, [](float value) { return value != 0; });
  }

  // Each thread takes some of the row numbers, so a row that occurs twice still has one owner.
  int64_t update(const Settings& settings, const std::vector<uint32_t>& numbers,
                 const uint64_t* ids, const uint8_t* is_first, const float* gradients,
                 const Threads& threads) {
    const int64_t step = directory.step;
    const int64_t floats = numbers.size() * dim(), count = threads.count_for(floats);
    if (count == 1) return rows_.update(settings, step, numbers, ids, is_first, gradients);
    std::vector<int64_t> overflowed(count);
    threads.run(count, floats, [&](int64_t thread) {
      std::vector<uint32_t> own(numbers);
      for (uint32_t& number : own) {
        if (static_cast<int64_t>(shard_of(number / 16, count)) != thread) number = kNoRow;
      }
      overflowed[thread] = rows_.update(settings, step, own, ids, is_first, gradients);
    });
    return *std::max_element(overflowed.begin(), overflowed.end());
  }

  // If memory runs out, the save fails and training goes on.
  void keep(const std::vector<uint32_t>& numbers) {
    try {
      std::vector<uint32_t> wanted;
      for (const uint32_t number : numbers) {
        if (snapshot_->claim(number)) wanted.push_back(number);
      }
      if (!wanted.empty()) dump(wanted, snapshot_->width, snapshot_->keep(wanted.size()));
    } catch (const std::bad_alloc&) {
      snapshot_->failure = "there was no memory for the rows that changed meanwhile";
    }
  }

  Rows rows_;
  std::unique_ptr<Snapshot> snapshot_;
};

}  // namespace fleetps
