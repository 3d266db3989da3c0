#include "disk/disk_tier.h"

#include <algorithm>
#include <chrono>

namespace fleetps {
namespace {

constexpr int64_t kMaxBlockBytes = 1 << 20;
constexpr int64_t kReadDeadlineS = 60;
constexpr int64_t kReadsASecond = 100;  // A batch gets more time, as if the disk were this slow.
constexpr size_t kMaxBatchesAhead = 64;
constexpr int64_t kReadAtOnceBytes = 8 << 20;
constexpr double kSteadyHeadroomBytes = 32 << 20;
constexpr int64_t kTruncatedAtOnceBytes = 1 << 20;
// Pushes wait for the save before there are so many copies, so training does not read rows twice.
constexpr int64_t kMinCopiesBytes = 4 << 20, kMaxCopiesBytes = 64 << 20;
constexpr double kSweptShare = 1. / 1024;  // Of a table's rows, each time that its turn comes.
constexpr int kMaxCollectedWhenStuck = 256, kMaxRounds = 4;

// It need only tell apart the few pulls that are under way. A wrong match costs time, and no more.
uint64_t key_of(const std::vector<Wanted>& wanted) {
  uint64_t key = 0;
  for (const auto& [cache, ids, n] : wanted) {
    key = mix(key + reinterpret_cast<uintptr_t>(cache)) + n;
    for (int64_t i = 0; i < n; i += n / 8 + 1) key = mix(key) + ids[i];
  }
  return key;
}

}  // namespace

DiskTier::DiskTier(std::shared_ptr<Budget> budget, int descriptor, std::string name,
                   int64_t max_bytes, bool tries_direct, bool tries_aio)
    : limit_(std::move(budget)), file_(descriptor, std::move(name), max_bytes, tries_direct),
      reader_(file_, tries_aio) {}

// Each table has up to three blocks in RAM, so a small server has small blocks.
std::unique_ptr<RowCache> DiskTier::make_cache(RowFormat format, Initializer initializer,
                                               Admission admission) {
  const std::lock_guard lock(mutex_);
  if (block_bytes_ == 0) {
    const int64_t most = std::min({limit_->limit / 2048, file_.max_bytes() / 512, kMaxBlockBytes});
    for (block_bytes_ = Buffer::kPageBytes; 2 * block_bytes_ <= most;) block_bytes_ *= 2;
  }
  auto cache =
      std::make_unique<RowCache>(format, initializer, admission, in_ram_, file_, block_bytes_);
  caches_.push_back(cache.get());
  return cache;
}

void DiskTier::destroy_cache(std::unique_ptr<RowCache> cache) {
  if (getpid() != owner_) return;  // A forked child shares the file, which its parent still uses.
  const std::lock_guard lock(mutex_);
  caches_.erase(std::find(caches_.begin(), caches_.end(), cache.get()));
  for (Fetch& fetch : ahead_) {
    const auto is_its = [&](const auto& part) { return part.first == cache.get(); };
    fetch.parts.erase(std::remove_if(fetch.parts.begin(), fetch.parts.end(), is_its),
                      fetch.parts.end());
  }
  try {
    cache->log.free_all();
  } catch (const std::bad_alloc&) {  // Some of the file then stays unused.
  }
  file_.punch_holes();
}

DiskTier::Usage DiskTier::usage() const {
  Usage usage;
  usage.ram = usage.rows = usage.dirty_rows = in_ram_->used;
  if (!is_spilling_) return usage;
  usage.rows = usage.dirty_rows = 0;
  for (const RowCache* cache : caches_) {
    usage.ram += cache->overhead_bytes();
    usage.free_numbers += cache->free_numbers() * cache->row_bytes();
    usage.rows += cache->ram.size() * cache->row_bytes();
    usage.dirty_rows += cache->dirty_rows() * cache->row_bytes();
    usage.disk += cache->log.live_bytes();
    usage.copies += cache->ram.snapshot_bytes();
    usage.is_stuck |= cache->log.is_stuck();
  }
  return usage;
}

// So much of the limit is kept as free row numbers, for the rows that the next calls bring in.
int64_t DiskTier::headroom() const {
  const double limit = limit_->limit;
  return std::min(limit / 4, std::max(std::min(limit / 64, kSteadyHeadroomBytes), 3 * burst_bytes_));
}

int64_t DiskTier::ram_bytes() {
  const std::lock_guard lock(mutex_);
  return usage().ram;
}

DiskTier::FreeBytes DiskTier::room() {
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < caches_.size() && file_.write_error(); ++i) caches_[i]->log.flush();
  const Usage used = usage();
  if (used.is_stuck) return {0, 0, 0};
  if (is_lenient) return {kUnbounded / 4, kUnbounded / 4, kUnbounded / 4};
  if (is_spilling_) file_.measure_disk();
  const int64_t limit = limit_->limit, fixed = used.ram - used.rows - used.free_numbers;
  return {limit - limit / 16 - fixed - used.dirty_rows, file_.capacity() - used.disk,
          limit - limit / 16 - fixed};
}

bool DiskTier::is_save_behind() {
  const std::lock_guard lock(mutex_);
  return usage().copies > std::clamp(limit_->limit / 32, kMinCopiesBytes, kMaxCopiesBytes);
}

int64_t DiskTier::FreeBytes::rows_for(const RowCache& cache) const {
  const int64_t by_index = std::max<int64_t>(index_bytes, 0) / DiskIndex::kEntryBytes;
  const int64_t on_disk =
      std::min({disk_bytes / cache.log.copy_bytes(), by_index, cache.log.rows_left()});
  return std::max<int64_t>(ram_bytes / cache.row_bytes() + on_disk, 0);
}

void DiskTier::start(Fetch& fetch) {
  for (auto& [cache, misses] : fetch.parts) cache->request(misses, *fetch.batch);
  if (!fetch.batch->reads.empty()) fetch.done = reader_.start(fetch.batch);
}

void DiskTier::wait(Fetch& fetch) {
  if (!fetch.done.valid()) return;
  // It counts seconds one by one, so that a process that was suspended does not blame its disk.
  const int64_t allowed_s = kReadDeadlineS + fetch.batch->reads.size() / kReadsASecond;
  for (int64_t waited_s = 0; waited_s < allowed_s; ++waited_s) {
    if (fetch.done.wait_for(std::chrono::seconds(1)) == std::future_status::ready) {
      return fetch.done.get();
    }
  }
  const DiskError error(file_.name(), "gave no rows for " + std::to_string(allowed_s) + " s");
  for (const auto& part : fetch.parts) part.first->fail(error);
  for (const auto& part : fetch.parts) part.first->require_sound();
  throw error;
}

// A damaged row fails its own table, which need not be the one that the caller wants.
void DiskTier::install(Fetch& fetch) {
  wait(fetch);
  for (const auto& [cache, misses] : fetch.parts) {
    try {
      if (cache->is_sound()) cache->install(misses, *fetch.batch);
    } catch (const DiskError&) {
    }
  }
}

std::deque<DiskTier::Fetch>::iterator DiskTier::find_ahead(uint64_t key) {
  return std::find_if(ahead_.begin(), ahead_.end(), [=](auto& each) { return each.key == key; });
}

void DiskTier::read_ahead(const std::vector<Wanted>& wanted) {
  const std::lock_guard lock(mutex_);
  Fetch fetch;
  if (!is_spilling_ || find_ahead(fetch.key = key_of(wanted)) != ahead_.end()) return;
  int64_t bytes = 0;
  for (const Fetch& each : ahead_) bytes += each.batch->data.size();
  if (ahead_.size() >= kMaxBatchesAhead || bytes > headroom()) {
    // The oldest may be that of a request which was refused, and would then stay for ever.
    if (++refused_ahead_ > kMaxBatchesAhead) ahead_.pop_front(), refused_ahead_ = 0;
    return;
  }
  for (const auto& [cache, ids, n] : wanted) {
    if (cache->disk_rows() == 0 || !cache->is_sound()) continue;
    RowCache::Misses misses = cache->find_misses(ids, cache->ram.directory.find(ids, n));
    if (!misses.ids.empty()) fetch.parts.emplace_back(cache, std::move(misses));
  }
  if (fetch.parts.empty()) return;
  start(fetch);
  ahead_.push_back(std::move(fetch));
}

void DiskTier::fetch(const std::vector<Wanted>& wanted, Purpose purpose) {
  const std::lock_guard lock(mutex_);
  for (const Wanted& each : wanted) each.cache->require_sound();
  if (!is_spilling_) return;
  std::vector<RowCache::Numbers> found;
  Fetch fetch;
  for (const auto& [cache, ids, n] : wanted) {
    const RowCache::Numbers& numbers = found.emplace_back(cache->ram.directory.find(ids, n));
    RowCache::Misses missed = cache->find_misses(ids, numbers);
    if (purpose == Purpose::kLookup) {
      cache->policy.resize();
      for (const uint32_t number : numbers) {
        if (number != kNoRow) cache->policy.note_read(number), ++hits;
      }
      misses += missed.ids.size();
    }
    if (!missed.ids.empty()) fetch.parts.emplace_back(cache, std::move(missed));
  }
  if (!fetch.parts.empty()) {
    // Changed rows cannot go back to a disk that takes no more, so RAM would grow without end.
    if (const Usage used = purpose == Purpose::kLookup ? Usage() : usage(); used.is_stuck) {
      if (used.ram - used.free_numbers - limit_->limit > limit_->limit / 8) throw std::bad_alloc();
    }
    // Later batches are left to their own pulls, so that the disk goes on while this one is answered.
    const auto own = ahead_.empty() ? ahead_.end() : find_ahead(key_of(wanted));
    const bool has_read_ahead = own != ahead_.end();
    for (int64_t left = has_read_ahead ? own - ahead_.begin() + 1 : 0; left > 0; --left) {
      Fetch earlier = std::move(ahead_.front());
      ahead_.pop_front(), refused_ahead_ = 0;
      install(earlier);
    }
    for (auto& [cache, missed] : fetch.parts) {
      cache->require_sound();
      if (!has_read_ahead) continue;
      const std::vector<uint64_t> ids = std::move(missed.ids);
      missed = cache->find_misses(ids.data(), cache->ram.directory.find(ids.data(), ids.size()));
    }
    start(fetch);
    install(fetch);
    for (const Wanted& each : wanted) each.cache->require_sound();
  }
  for (size_t i = 0; i < wanted.size() && purpose != Purpose::kLookup; ++i) {
    const auto& [cache, ids, n] = wanted[i];
    if (!fetch.parts.empty()) found[i] = cache->ram.directory.find(ids, n);
    cache->note_changed(found[i], purpose == Purpose::kReplace);
  }
}

void DiskTier::read(RowCache& cache, const RowCache::Misses& all, const Visit& visit) {
  const std::lock_guard lock(mutex_);
  const size_t step = kReadAtOnceBytes / cache.log.copy_bytes() + 1;
  std::vector<float> row(cache.ram.format().words());
  for (size_t first = 0; first < all.ids.size(); first += step) {
    const size_t n = std::min(step, all.ids.size() - first);
    Fetch fetch;
    RowCache::Misses& some = fetch.parts.emplace_back(&cache, RowCache::Misses()).second;
    some.slots.assign(&all.slots[first], &all.slots[first] + n);
    start(fetch);
    wait(fetch);
    for (size_t i = 0; i < n; ++i) {
      const RowHeader header = cache.guarded([&] {
        return cache.log.decode(some.requests[i], *fetch.batch, all.ids[first + i], row.data());
      });
      visit(all.positions[first + i], header, row.data());
    }
  }
}

void DiskTier::settle(bool is_after_lookup) {
  const std::lock_guard lock(mutex_);
  Usage used = usage();
  burst_bytes_ = std::max<double>(0.99 * burst_bytes_, used.rows - settled_bytes_);
  settled_bytes_ = used.rows;
  const int64_t target = limit_->limit - headroom();
  // Spilling begins early enough to leave room for the policies' byte a row.
  if (!is_spilling_ && used.ram + used.ram / Directory::kRowOverheadBytes <= target) return;
  is_spilling_ = true;
  try {
    for (RowCache* cache : caches_) {
      cache->policy.resize();
      if (!is_after_lookup) unstick(*cache);
    }
    used = usage();
    int64_t excess = used.ram - used.free_numbers - target;
    if (is_after_lookup && excess < headroom() / 2) excess = 0;
    evict(excess);
    if (!is_after_lookup) collect(std::max<int64_t>(excess, 0));
    // Evicting itself takes memory, for the index and for blocks, so one round may not be enough.
    for (int round = 0; round < kMaxRounds && !truncate(); ++round) {
      used = usage();
      evict(used.ram - used.free_numbers - target);
    }
  } catch (const std::bad_alloc&) {  // Nothing is lost, and the next call tries again.
  }
  settled_bytes_ = usage().rows;
}

// The tables' clock hands go round at one pace, so that all rows compete on equal terms.
void DiskTier::evict(int64_t bytes) {
  const auto rows_for = [&](RowCache* cache) { return bytes > 0 ? bytes / cache->row_bytes() + 1 : 0; };
  bool is_stuck = usage().is_stuck;
  for (RowCache* cache : caches_) {
    bytes -= cache->evict(cache->policy.take_unused(rows_for(cache), is_stuck));
  }
  // On a full disk only clean rows can go, and there may be none, so the search for them is short.
  int64_t steps_if_stuck = 64 * (bytes / Directory::kRowOverheadBytes + 1);
  for (size_t idle = 0; bytes > 0 && idle < caches_.size() && steps_if_stuck > 0;) {
    RowCache* cache = caches_[next_swept_ %= caches_.size()];
    if (cache->sweep_due < 1) cache->sweep_due += std::max(cache->ram.end() * kSweptShare, 0.25);
    const bool has_some = cache->ram.size() > (is_stuck ? cache->dirty_rows() : 0);
    idle = has_some && cache->is_sound() ? 0 : idle + 1;
    const int64_t due = cache->sweep_due;
    int64_t left = idle ? 0 : due;
    if (left > 0) bytes -= cache->evict(cache->policy.sweep(left, rows_for(cache), is_stuck));
    cache->sweep_due -= due - left;
    next_swept_ += left == 0;
    is_stuck = is_stuck || !unstick(*cache);
    steps_if_stuck -= is_stuck ? due - left : 0;
  }
}

// Gives back free row numbers, until RAM is within the limit. Returns whether it is.
bool DiskTier::truncate() {
  const auto free_bytes = [](const RowCache* cache) {
    return cache->is_sound() ? cache->free_numbers() * cache->row_bytes() : 0;
  };
  for (int64_t over; !caches_.empty() && (over = usage().ram - limit_->limit) > 0;) {
    RowCache* loosest = *std::max_element(caches_.begin(), caches_.end(), [&](auto a, auto b) {
      return free_bytes(a) < free_bytes(b);
    });
    const int64_t more = std::min(headroom() / 4, kTruncatedAtOnceBytes) + loosest->row_bytes();
    const int64_t bytes = std::min(over + more, free_bytes(loosest));
    if (bytes == 0 || !loosest->truncate(bytes / loosest->row_bytes())) return false;
  }
  return true;
}

// The work keeps in step with what is being written, so that no call takes long.
void DiskTier::collect(int64_t evicted_bytes) {
  int64_t allowed = 6 * evicted_bytes + 2 * block_bytes_;
  for (size_t idle = 0; allowed > 0 && idle < caches_.size();) {
    RowCache* cache = caches_[++next_collected_ % caches_.size()];
    const bool has_collected =
        cache->log.is_wasteful() && !file_.write_error() && cache->collect(false);
    idle = has_collected ? 0 : idle + 1;
    allowed -= has_collected ? cache->log.block_bytes() : 0;
  }
  file_.punch_holes();
}

// Makes room in a full file for the blocks that a table could not write. Returns whether it could.
bool DiskTier::unstick(RowCache& stuck) {
  if (stuck.log.flush()) return true;
  for (const bool must : {false, true}) {
    for (size_t idle = 0, tries = 0; idle < caches_.size() && tries < kMaxCollectedWhenStuck;) {
      if (file_.refuses_overwrites()) return false;
      RowCache* cache = caches_[++next_collected_ % caches_.size()];
      const bool may_collect = cache == &stuck || !cache->log.is_stuck();
      may_collect && cache->collect(must) ? (idle = 0, ++tries) : ++idle;
      if (idle == 0 && stuck.log.flush()) return true;
    }
  }
  return false;
}

}  // namespace fleetps
