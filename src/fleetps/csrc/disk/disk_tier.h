// What the tables of a server with a spill file share: the file, its reader, and one limit of RAM.
//
// A call first brings the rows that it needs into RAM, then runs as on any table, and then has the
// tier `settle`. So RAM passes the limit only by the rows of one call, and only while that lasts.
// One thread uses the tables. A lock lets another thread destroy one of them meanwhile.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "disk/batch_reader.h"
#include "disk/row_cache.h"
#include "disk/spill_file.h"

namespace fleetps {

// One table's ids, among those of a message.
struct Wanted {
  RowCache* cache;
  const uint64_t* ids;
  int64_t n;
};

class DiskTier {
 public:
  // The limit of `budget` is the RAM that the tables may take. It may change, before a `settle`.
  DiskTier(std::shared_ptr<Budget> budget, int descriptor, std::string name, int64_t max_bytes,
           bool tries_direct = true, bool tries_aio = true);

  // How much more the tables can take. Each part may be negative.
  struct FreeBytes {
    int64_t ram_bytes, disk_bytes;
    int64_t index_bytes;  // Rows on disk and waiting ids may take so much more of RAM.

    int64_t rows_for(const RowCache& cache) const;
  };

  std::unique_ptr<RowCache> make_cache(RowFormat, Initializer, Admission);
  void destroy_cache(std::unique_ptr<RowCache> cache);

  const SpillFile& file() const { return file_; }
  bool uses_aio() const { return reader_.uses_aio(); }
  int64_t ram_bytes();
  FreeBytes room();

  // Whether snapshots hold so many copies that a lookup must evict nothing, which would add more.
  bool is_save_behind();

  // Starts reading the rows that a later `fetch` will want, unless it has started that already.
  void read_ahead(const std::vector<Wanted>& wanted);

  // Brings the rows into RAM, in one batch. Throws DiskError, or std::bad_alloc.
  enum class Purpose { kLookup, kChange, kReplace };
  void fetch(const std::vector<Wanted>& wanted, Purpose purpose);

  // Reads the misses and leaves them on disk. Calls `visit(position, header, row)` for each.
  using Visit = std::function<void(int64_t, const RowHeader&, const float*)>;
  void read(RowCache& cache, const RowCache::Misses& misses, const Visit& visit);

  // Brings RAM within the limit, and collects dead copies. It throws nothing. After a lookup it
  // does only what cannot wait for the next push, during which the disk reads ahead.
  void settle(bool is_after_lookup = false);

  int64_t hits = 0, misses = 0;  // Of the rows that lookups have wanted since the first spill.
  bool is_lenient = false;       // Only a failed write makes the tables refuse rows.

 private:
  struct Fetch {
    std::vector<std::pair<RowCache*, RowCache::Misses>> parts;
    std::shared_ptr<BatchReader::Batch> batch = std::make_shared<BatchReader::Batch>();
    std::future<void> done;
    uint64_t key = 0;  // It names the pull that was read ahead.
  };

  struct Usage {
    int64_t ram = 0, free_numbers = 0, rows = 0, dirty_rows = 0, disk = 0, copies = 0;  // Bytes.
    bool is_stuck = false;
  };

  Usage usage() const;
  int64_t headroom() const;
  std::deque<Fetch>::iterator find_ahead(uint64_t key);
  void start(Fetch& fetch);
  void wait(Fetch& fetch);
  void install(Fetch& fetch);
  void evict(int64_t bytes);
  bool truncate();
  void collect(int64_t evicted_bytes);
  bool unstick(RowCache& cache);

  const pid_t owner_ = getpid();
  std::recursive_mutex mutex_;
  std::shared_ptr<Budget> limit_, in_ram_ = std::make_shared<Budget>();
  SpillFile file_;
  BatchReader reader_;
  std::vector<RowCache*> caches_;
  std::deque<Fetch> ahead_;
  int64_t block_bytes_ = 0;  // Tables of very wide rows have larger blocks.
  bool is_spilling_ = false;
  size_t refused_ahead_ = 0, next_swept_ = 0, next_collected_ = 0;
  int64_t settled_bytes_ = 0;  // What the rows in RAM took after the last `settle`.
  double burst_bytes_ = 0;     // The most that a recent call has added to that.
};

}  // namespace fleetps
