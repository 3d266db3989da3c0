// Moves one table's rows between RAM and disk, and knows where each is. No move changes a value.
//
// RAM is an ordinary `SparseTable`. A row that has once been on disk keeps its entry in the disk's
// index while it is in RAM. Not thread-safe.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <vector>

#include "cpu/row_store.h"
#include "disk/cache_policy.h"
#include "disk/disk_index.h"
#include "disk/row_log.h"
#include "sparse_table.h"

namespace fleetps {

class RowCache {
 public:
  using Numbers = std::vector<uint32_t>;

  // Those ids of a batch whose rows are on disk alone.
  struct Misses {
    std::vector<int64_t> positions;
    std::vector<uint64_t> ids;
    std::vector<uint32_t> slots;
    std::vector<RowLog::Request> requests;  // `request` fills them in.
  };

  RowCache(RowFormat format, Initializer initializer, Admission admission,
           std::shared_ptr<Budget> budget, SpillFile& file, int64_t min_block_bytes);

  int64_t disk_rows() const { return index.size() - rows_with_entries_; }
  int64_t dirty_rows() const { return ram.size() - clean_rows_; }
  int64_t free_numbers() const { return ram.end() - ram.size(); }
  int64_t row_bytes() const { return ram.directory.row_bytes(); }

  // The RAM that it takes beside `ram`.
  int64_t overhead_bytes() const {
    return index.bytes() + log.ram_bytes() + policy.bytes() + other_bytes;
  }

  // Until then it is `ram` and no more, and its members below need not be called.
  bool has_spilled() const { return !ram.directory.trims; }

  // Throws the DiskError that it once met, if it has.
  void require_sound() const {
    if (failure_) std::rethrow_exception(failure_);
  }
  bool is_sound() const { return !failure_; }
  void fail(const DiskError& error) {
    if (failure_) return;
    failure_ = std::make_exception_ptr(
        DiskError(name + " has lost rows, and cannot be used any more: " + error.what() +
                  ". Check that disk, and then load a checkpoint."));
  }

  // Calls `f`, and remembers a DiskError that it throws.
  template <class F>
  auto guarded(F f) {
    try {
      return f();
    } catch (const DiskError& error) {
      fail(error);
      std::rethrow_exception(failure_);
    }
  }

  // `numbers` are what the directory has for the ids.
  Misses find_misses(const uint64_t* ids, const Numbers& numbers) const;
  void request(Misses& misses, BatchReader::Batch& batch) const;

  // Gives RAM the rows that have not changed since they were asked for. It goes past the limit of
  // memory if need be. Throws DiskError or std::bad_alloc.
  void install(const Misses& misses, const BatchReader::Batch& batch);

  // Call this before the rows of those numbers change. If it `detaches` them, they lose their
  // entries too, so their steps may go back.
  void note_changed(const Numbers& numbers, bool detaches);

  // Forgets the row that has this entry. `number` is its number in RAM, or kNoRow.
  void remove(uint64_t id, DiskEntry& entry, uint32_t number);

  // Takes the rows out of RAM, except dirty ones while the log is stuck. Returns the bytes gained.
  int64_t evict(const Numbers& numbers);

  // Gives back the memory of up to `count` row numbers from the end. Returns whether it could.
  bool truncate(int64_t count);

  // See `RowLog::collect`. A DiskError is only remembered, since the caller may use another table.
  bool collect(bool must);

  // Rows that are clean are left to the log's part of the snapshot.
  void begin_snapshot();
  int64_t take_rows(int64_t most, RowsOut out);

  SparseTable<RowStore> ram;
  DiskIndex index;
  RowLog log;
  CachePolicy policy;
  std::string name = "a table";  // As errors give it.
  int64_t other_bytes = 0;  // What its owner keeps for it.
  double sweep_due = 0;     // How far its clock hand is behind those of the other tables.

 private:
  void prefetch_row(uint32_t number) const;
  void evict_group(const uint32_t* numbers, int64_t n);
  void spill(uint32_t number, DiskEntry* entry);
  void release(uint32_t number);
  void keep(const RowHeader& header, const float* row);

  int64_t rows_with_entries_ = 0, clean_rows_ = 0;
  std::exception_ptr failure_;
};

}  // namespace fleetps
