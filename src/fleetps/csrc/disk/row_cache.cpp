#include "disk/row_cache.h"

#include <algorithm>

#include "cpu/narrow_rows.h"

namespace fleetps {
namespace {

constexpr int64_t kGroup = 64;  // Rows that are prefetched together, and then evicted.
constexpr int64_t kPrefetchBytes = 512;

}  // namespace

RowCache::RowCache(RowFormat format, Initializer initializer, Admission admission,
                   std::shared_ptr<Budget> budget, SpillFile& file, int64_t min_block_bytes)
    : ram(format, initializer, admission, std::move(budget)), log(file, min_block_bytes, format),
      policy(ram.directory) {}

RowCache::Misses RowCache::find_misses(const uint64_t* ids, const Numbers& numbers) const {
  Misses misses;
  for (size_t i = 0; i < numbers.size() && index.size() > 0; ++i) {
    if (numbers[i] == kNoRow) misses.positions.push_back(i), misses.ids.push_back(ids[i]);
  }
  std::vector<DiskEntry*> entries(misses.ids.size());
  index.find_each(misses.ids.data(), entries.size(), entries.data());
  for (size_t i = 0; i < entries.size(); ++i) {
    if (!entries[i]) continue;
    const size_t at = misses.slots.size();
    misses.positions[at] = misses.positions[i], misses.ids[at] = misses.ids[i];
    misses.slots.push_back(uint32_t{entries[i]->slot});
  }
  misses.positions.resize(misses.slots.size()), misses.ids.resize(misses.slots.size());
  return misses;
}

void RowCache::request(Misses& misses, BatchReader::Batch& batch) const {
  for (const uint32_t slot : misses.slots) misses.requests.push_back(log.request(slot, batch));
}

void RowCache::install(const Misses& misses, const BatchReader::Batch& batch) {
  std::vector<uint64_t> ids;
  std::vector<const RowLog::Request*> requests;
  for (size_t i = 0; i < misses.ids.size(); ++i) {
    if (!log.is_current(misses.requests[i])) continue;
    ids.push_back(misses.ids[i]), requests.push_back(&misses.requests[i]);
  }
  Numbers fetched;
  fetched.reserve(ids.size());
  policy.reserve(ram.end() + ids.size());
  Directory& directory = ram.directory;
  const size_t refused = directory.journal.refused.size();
  directory.allowance = kUnbounded;
  const Placed placed = ram.place(ids.data(), ids.size(), false);
  directory.journal.refused.resize(refused);
  policy.resize();
  for (const int64_t i : placed.created) fetched.push_back(placed.numbers[i]);
  for (size_t k = 0; k < fetched.size(); ++k) {
    if (k + kAhead < fetched.size()) prefetch_row(fetched[k + kAhead]);
    const int64_t i = placed.created[k];
    directory.header(fetched[k]) =
        guarded([&] { return log.decode(*requests[i], batch, ids[i], ram.rows().row(fetched[k])); });
    policy.note_fetched(fetched[k]);
    ++rows_with_entries_, ++clean_rows_;
  }
  policy.begin_probation(fetched);
  if (placed.refused) throw std::bad_alloc();
}

void RowCache::prefetch_row(uint32_t number) const {
  const char* row = reinterpret_cast<const char*>(ram.rows().row(number));
  const int64_t bytes = std::min(ram.format().bytes(), kPrefetchBytes);
  for (int64_t at = 0; at < bytes; at += 64) prefetch_line(row + at);
}

void RowCache::note_changed(const Numbers& numbers, bool detaches) {
  policy.resize();
  Numbers affected;
  std::vector<uint64_t> ids;
  for (const uint32_t number : numbers) {
    if (number == kNoRow) continue;
    if (detaches ? policy.has_entry(number) : policy.is_clean(number)) {
      affected.push_back(number);
    } else {
      policy.note_changed(number);
    }
  }
  for (const uint32_t number : affected) ids.push_back(ram.directory.header(number).id);
  std::vector<DiskEntry*> entries(ids.size());
  index.find_each(ids.data(), ids.size(), entries.data());
  for (size_t i = 0; i < affected.size(); ++i) {
    DiskEntry& entry = *entries[i];
    if (entry.has_copy()) log.kill(entry.slot), entry.slot = DiskEntry::kChanged, --clean_rows_;
    policy.note_changed(affected[i]);
    if (!detaches || entry.slot == DiskEntry::kErased) continue;
    index.erase(ids[i], entry), --rows_with_entries_;
    policy.forget(affected[i]);
  }
}

void RowCache::release(uint32_t number) {
  ram.directory.release(number);
  rows_with_entries_ -= policy.has_entry(number), clean_rows_ -= policy.is_clean(number);
  policy.forget(number);
}

void RowCache::remove(uint64_t id, DiskEntry& entry, uint32_t number) {
  if (number != kNoRow) release(number);
  if (entry.has_copy()) log.kill(entry.slot);
  index.erase(id, entry);
}

void RowCache::spill(uint32_t number, DiskEntry* entry) {
  if (log.is_stuck()) return;
  const RowHeader& header = ram.directory.header(number);
  ram.directory.reserve_release();
  const uint32_t slot = log.append(header, ram.rows().row(number));
  try {
    if (!entry) entry = &index.insert(header.id);
  } catch (const std::bad_alloc&) {
    log.kill(slot);
    throw;
  }
  entry->slot = slot, entry->last_step = header.last_step;
  entry->updates = std::min<uint32_t>(header.updates, DiskEntry::kMaxUpdates);
  release(number);
}

// An insertion may move the index's entries, so the rows that have entries go first.
void RowCache::evict_group(const uint32_t* numbers, int64_t n) {
  uint64_t ids[kGroup] = {};
  uint32_t changed[kGroup], fresh[kGroup];
  DiskEntry* entries[kGroup];
  int64_t changed_count = 0, fresh_count = 0;
  for (int64_t i = 0; i < n; ++i) {
    const uint64_t id = ram.directory.header(numbers[i]).id;
    ram.directory.prefetch(id);
    if (policy.is_clean(numbers[i])) continue;
    prefetch_row(numbers[i]);
    if (policy.has_entry(numbers[i])) {
      ids[changed_count] = id, changed[changed_count++] = numbers[i];
    } else {
      index.prefetch_insert(id), fresh[fresh_count++] = numbers[i];
    }
  }
  index.find_each(ids, changed_count, entries);
  for (int64_t i = 0; i < n; ++i) {
    if (policy.is_clean(numbers[i])) release(numbers[i]);
  }
  for (int64_t i = 0; i < changed_count; ++i) spill(changed[i], entries[i]);
  for (int64_t i = 0; i < fresh_count; ++i) spill(fresh[i], nullptr);
}

int64_t RowCache::evict(const Numbers& numbers) {
  const int64_t rows = ram.size(), entries = index.size(), n = numbers.size();
  if (n > 0 && !has_spilled()) ram.directory.trims = false, ram.directory.note_new_ages();
  for (int64_t at = 0; at < n; at += kGroup) evict_group(&numbers[at], std::min(kGroup, n - at));
  return (rows - ram.size()) * row_bytes() - (index.size() - entries) * DiskIndex::kEntryBytes;
}

bool RowCache::truncate(int64_t count) {
  const int64_t before = ram.end();
  evict(ram.directory.scan(before - count, before));
  int64_t end = before;
  while (end > before - count && !ram.directory.header(end - 1).live) --end;
  if (end == before) return false;
  ram.keep_released();
  ram.rows().release(end, before);
  ram.directory.truncate(end);
  policy.resize();
  return true;
}

bool RowCache::collect(bool must) {
  if (failure_) return false;
  RowLog::Moved moved;
  const RowLog::Visit keep_row = [this](auto& header, const float* row) { keep(header, row); };
  bool has_collected;
  try {
    has_collected = guarded([&] { return log.collect(must, keep_row, moved); });
  } catch (const DiskError&) {
    return false;
  }
  DiskEntry* entries[4 * kGroup];
  for (size_t at = 0; at < moved.ids.size(); at += 4 * kGroup) {
    const int64_t n = std::min<size_t>(4 * kGroup, moved.ids.size() - at);
    index.find_each(&moved.ids[at], n, entries);
    for (int64_t i = 0; i < n; ++i) entries[i]->slot = moved.slots[at + i];
  }
  return has_collected;
}

void RowCache::keep(const RowHeader& header, const float* row) {
  Snapshot& snapshot = *ram.snapshot();
  const RowsOut out = snapshot.keep(1);
  *out.ids = header.id, *out.usage = {header.last_step, header.updates};
  unpack_row(ram.format(), row, 0, snapshot.width, out.values);
}

void RowCache::begin_snapshot() {
  ram.begin_snapshot();
  log.begin_snapshot();
  if (clean_rows_ > 0) policy.resize();
  for (int64_t number = 0, left = clean_rows_; left > 0; ++number) {
    if (policy.is_clean(number)) ram.snapshot()->claim(number), --left;
  }
}

int64_t RowCache::take_rows(int64_t most, RowsOut out) {
  const RowLog::Visit keep_row = [this](auto& header, const float* row) { keep(header, row); };
  int64_t n = ram.take_rows(most, out);
  while (n < most && guarded([&] { return log.take_wanted(keep_row); })) {
    n += ram.snapshot()->take_kept(most - n, out.from(n, ram.snapshot()->width));
  }
  return n;
}

}  // namespace fleetps
