// A sparse table whose colder rows lie on disk. It gives what a `SparseTable` gives, to the bit.
//
// `SparseTable` has the members' contracts. Any of them may throw DiskError, and once one has, all
// that touch rows do. Not thread-safe, not even for reads.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "disk/disk_tier.h"
#include "disk/oldest_rows.h"
#include "table_parts.h"

namespace fleetps {

class TieredTable {
  std::shared_ptr<DiskTier> tier_;
  std::unique_ptr<RowCache> cache_;
  SparseTable<RowStore>& ram_;

 public:
  // The tier has the budget, so the one that a table is given goes unused.
  TieredTable(RowFormat format, Initializer initializer, Admission admission,
              const std::shared_ptr<Budget>&, std::shared_ptr<DiskTier> tier);
  ~TieredTable() { tier_->destroy_cache(std::move(cache_)); }

  const RowFormat& format() const { return ram_.format(); }
  int64_t dim() const { return ram_.dim(); }
  int64_t width() const { return ram_.width(); }
  int64_t size() const { return ram_.size() + cache_->disk_rows(); }
  int64_t bytes() const;
  Tiers tiers() const;

  std::string& name() { return cache_->name; }

  // A scan's positions are the row numbers, for rows that have never been on disk, and after them
  // the others in the order of their hashes. A row can move only to a later position, unless it is
  // replaced, so a paused scan misses none. It may meet one twice.
  int64_t end() const { return numbers_ + hash_positions(); }
  std::vector<uint64_t> scan(int64_t first, int64_t last, std::optional<int64_t> steps);

  // These two leave rows where they are.
  void read(const uint64_t* ids, int64_t n, int column, bool unknown_as_zeros, float* out);
  int64_t read_records(const uint64_t* ids, int64_t n, Record* records, float* values);

  void reserve(int64_t state_floats);
  int64_t write(const uint64_t* ids, int64_t n, int column, int64_t count, const float* values);
  Pushed push(const Settings& settings, const uint64_t* ids, int64_t n, const float* gradients);
  int64_t load(const uint64_t* ids, int64_t n, const Usage* usage, int64_t count,
               const float* values, ShardId shard);
  int64_t load_waiting(const uint64_t* ids, int64_t n, const Usage* usage, ShardId shard);
  int64_t write_records(const uint64_t* ids, int64_t n, const Record* records, const float* values);
  int64_t erase(const uint64_t* ids, int64_t n);
  int64_t shrink(int part, int64_t max_age, int64_t min_count);
  void trim();
  void reset_state();
  void set_step(int64_t step) { ram_.set_step(step), oldest_.clear(); }

  void begin_snapshot() { cache_->require_sound(), cache_->begin_snapshot(); }
  void end_snapshot() { cache_->log.end_snapshot(), ram_.end_snapshot(); }
  Snapshot* snapshot() const { return ram_.snapshot(); }
  int64_t snapshot_bytes() const { return ram_.snapshot_bytes(); }
  int64_t take_rows(int64_t most, RowsOut out) {
    return cache_->require_sound(), cache_->take_rows(most, out);
  }

  // The tables must share one tier. It reads the misses of all in one batch.
  using Parts = TableParts<TieredTable>;
  friend void read_ahead(const Parts& parts, const uint64_t* ids);
  friend void read_parts(const Parts& parts, const uint64_t* ids, int column,
                         bool unknown_as_zeros, float* out, const Threads& threads);
  friend std::vector<std::optional<Pushed>> push_parts(const Parts& parts, const Settings& settings,
                                                       const uint64_t* ids, const float* gradients,
                                                       const Threads& threads);

  Directory& directory;

 private:
  static std::vector<Wanted> wanted_by(const Parts& parts, const uint64_t* ids);
  static TableParts<SparseTable<RowStore>> in_ram(const Parts& parts);

  int64_t hash_positions() const { return 2 * cache_->index.most_entries(); }

  // Runs `change` on the rows in RAM, once all of the ids' rows are there.
  template <class Change>
  int64_t change(const uint64_t* ids, int64_t n, DiskTier::Purpose purpose, Change change);

  void note_numbers() { numbers_ = std::max(numbers_, ram_.end()); }
  void drop_oldest();
  void find_oldest();

  OldestRows oldest_;
  int64_t numbers_ = 0;  // No row that has changed in RAM has ever had a number as high.
};

}  // namespace fleetps
