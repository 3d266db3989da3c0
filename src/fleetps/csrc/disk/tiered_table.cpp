#include "disk/tiered_table.h"

#include <algorithm>
#include <stdexcept>

#include "cpu/narrow_rows.h"

namespace fleetps {
namespace {

using Purpose = DiskTier::Purpose;

constexpr int64_t kRowsAnOldest = 64;  // One pass over the index finds this share of the rows.
constexpr size_t kDroppedAtOnce = 4096;

std::vector<DiskEntry*> entries_of(const RowCache& cache, const std::vector<uint64_t>& ids) {
  std::vector<DiskEntry*> entries(ids.size());
  cache.index.find_each(ids.data(), ids.size(), entries.data());
  return entries;
}

}  // namespace

TieredTable::TieredTable(RowFormat format, Initializer initializer, Admission admission,
                         const std::shared_ptr<Budget>&, std::shared_ptr<DiskTier> tier)
    : tier_(tier ? std::move(tier) : throw std::invalid_argument("there is no tier")),
      cache_(tier_->make_cache(format, initializer, admission)), ram_(cache_->ram),
      directory(ram_.directory) {}

int64_t TieredTable::bytes() const {
  if (!cache_->has_spilled()) return ram_.bytes();
  return size() * cache_->row_bytes() + directory.waiting().size() * Directory::kIndexBytes;
}

Tiers TieredTable::tiers() const {
  return {ram_.bytes() + cache_->overhead_bytes(), cache_->log.disk_bytes(), cache_->disk_rows()};
}

// An entry has the step of the row's last move to disk. A row whose entry is too old to be listed,
// but which has changed in RAM since, is listed at its number.
std::vector<uint64_t> TieredTable::scan(int64_t first, int64_t last, std::optional<int64_t> steps) {
  cache_->require_sound();
  if (!cache_->has_spilled()) return ram_.scan(first, last, steps);
  const int64_t within = steps.value_or(INT64_MAX), stop = std::min(last, numbers_);
  std::vector<uint64_t> ids, changed;
  cache_->policy.resize();
  for (const uint32_t number : directory.scan_recent(first, stop, within)) {
    if (!cache_->policy.has_entry(number)) {
      ids.push_back(directory.header(number).id);
    } else if (steps && !cache_->policy.is_clean(number)) {
      changed.push_back(directory.header(number).id);
    }
  }
  const std::vector<DiskEntry*> entries = entries_of(*cache_, changed);
  for (size_t i = 0; i < changed.size(); ++i) {
    if (directory.age(entries[i]->last_step) >= within) ids.push_back(changed[i]);
  }
  first = std::max(first, numbers_) - numbers_, last = std::clamp(last, numbers_, end()) - numbers_;
  if (first >= last) return ids;
  const auto hash_at = [span = hash_positions()](unsigned __int128 position) {
    return ((position << 64) + span - 1) / span;
  };
  cache_->index.for_each(hash_at(first), hash_at(last) - 1, [&](uint64_t hash, DiskEntry& entry) {
    if (directory.age(entry.last_step) < within) ids.push_back(unmix(hash));
  });
  return ids;
}

void TieredTable::read(const uint64_t* ids, int64_t n, int column, bool unknown_as_zeros,
                       float* out) {
  cache_->require_sound();
  ram_.read(ids, n, column, unknown_as_zeros, out);
  if (cache_->disk_rows() == 0) return;
  const RowCache::Misses misses = cache_->find_misses(ids, directory.find(ids, n));
  tier_->read(*cache_, misses, [&](int64_t i, const RowHeader&, const float* row) {
    unpack_row(format(), row, format().offset_of(column), dim(), out + i * dim());
  });
}

int64_t TieredTable::read_records(const uint64_t* ids, int64_t n, Record* records, float* values) {
  cache_->require_sound();
  const int64_t in_ram = ram_.read_records(ids, n, records, values);
  if (cache_->disk_rows() == 0) return in_ram;
  const RowCache::Misses misses = cache_->find_misses(ids, directory.find(ids, n));
  // The rows from RAM move apart, from the back, to leave room for those from disk.
  std::vector<int64_t> places(n);
  int64_t missed = misses.ids.size();
  for (int64_t i = n - 1, place = in_ram + missed - 1; missed > 0; --i) {
    if (misses.positions[missed - 1] == i) {
      places[i] = place--, --missed;
    } else if (records[i].kind >= Record::kRow) {
      std::copy_n(values + (place - missed) * width(), width(), values + place * width());
      --place;
    }
  }
  tier_->read(*cache_, misses, [&](int64_t i, const RowHeader& header, const float* row) {
    records[i] = Record::of(header);
    unpack_row(format(), row, 0, width(), values + places[i] * width());
  });
  return in_ram + misses.ids.size();
}

// The rows count as wide before they are, so that enough of them go to disk first.
void TieredTable::reserve(int64_t state_floats) {
  const RowFormat wider = format().with_state(state_floats);
  if (wider.width <= width()) return;
  const DiskTier::FreeBytes room = tier_->room();
  const int64_t growth = (wider.bytes() - format().bytes()) * size();
  if (growth > std::max<int64_t>(room.ram_bytes + room.disk_bytes, 0)) throw std::bad_alloc();
  directory.charge_rows(wider.bytes());
  tier_->settle();
  ram_.reserve(state_floats);
  cache_->log.widen(wider);
}

template <class Change>
int64_t TieredTable::change(const uint64_t* ids, int64_t n, Purpose purpose, Change change) {
  tier_->fetch({{cache_.get(), ids, n}}, purpose);
  directory.allowance = tier_->room().rows_for(*cache_);
  const int64_t refused = change();
  note_numbers();
  tier_->settle();
  return refused;
}

int64_t TieredTable::write(const uint64_t* ids, int64_t n, int column, int64_t count,
                           const float* values) {
  reserve(format().offset_of(column) + count - dim());
  return change(ids, n, Purpose::kChange, [&] {
    const int64_t refused = ram_.write(ids, n, column, count, values);
    drop_oldest();
    return refused;
  });
}

Pushed TieredTable::push(const Settings& settings, const uint64_t* ids, int64_t n,
                         const float* gradients) {
  const auto pushed = push_parts(Parts{{this, 0, n, 0}}, settings, ids, gradients, {})[0];
  return pushed ? *pushed : throw std::bad_alloc();
}

int64_t TieredTable::load(const uint64_t* ids, int64_t n, const Usage* usage, int64_t count,
                          const float* values, ShardId shard) {
  reserve(count - dim());
  return change(ids, n, Purpose::kReplace, [&] {
    const int64_t refused = ram_.load(ids, n, usage, count, values, shard);
    oldest_.clear();
    if (size() - size() / 16 > directory.admission().max_rows) drop_oldest();
    oldest_.clear();
    return refused;
  });
}

// An id that has a row must not wait, and RAM can tell that only of rows that it holds.
int64_t TieredTable::load_waiting(const uint64_t* ids, int64_t n, const Usage* usage,
                                  ShardId shard) {
  return change(ids, n, Purpose::kChange, [&] { return ram_.load_waiting(ids, n, usage, shard); });
}

int64_t TieredTable::write_records(const uint64_t* ids, int64_t n, const Record* records,
                                   const float* values) {
  oldest_.clear();
  return change(ids, n, Purpose::kReplace, [&] {
    return ram_.write_records(ids, n, records, values);
  });
}

int64_t TieredTable::erase(const uint64_t* ids, int64_t n) {
  cache_->require_sound();
  const int64_t before = size();
  const std::vector<uint32_t> numbers = directory.find(ids, n);
  const std::vector<DiskEntry*> entries = entries_of(*cache_, {ids, ids + n});
  for (int64_t i = 0; i < n; ++i) {
    if (entries[i] && entries[i]->slot != DiskEntry::kErased) {
      cache_->remove(ids[i], *entries[i], numbers[i]);
    }
  }
  ram_.erase(ids, n);
  tier_->settle();
  return before - size();
}

// The index decides for nearly all rows on disk. Only a count that it cannot hold needs a read.
int64_t TieredTable::shrink(int part, int64_t max_age, int64_t min_count) {
  cache_->require_sound();
  const auto drops = [&](uint32_t updates, uint32_t last_step) {
    return directory.age(last_step) > max_age || updates < min_count;
  };
  std::vector<uint64_t> ids;
  std::vector<DiskEntry*> entries;
  cache_->index.for_each(part, [&](uint64_t hash, DiskEntry& entry) {
    if (entry.has_copy() && !drops(entry.updates, entry.last_step)) return;
    ids.push_back(unmix(hash)), entries.push_back(&entry);
  });
  const std::vector<uint32_t> numbers = directory.find(ids.data(), ids.size());
  std::vector<uint8_t> is_dropped(ids.size(), true);
  RowCache::Misses unsure;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (numbers[i] != kNoRow) {
      const RowHeader& header = directory.header(numbers[i]);
      is_dropped[i] = drops(header.updates, header.last_step);
    } else if (entries[i]->updates == DiskEntry::kMaxUpdates &&
               directory.age(entries[i]->last_step) <= max_age) {
      unsure.positions.push_back(i), unsure.ids.push_back(ids[i]);
      unsure.slots.push_back(uint32_t{entries[i]->slot});
    }
  }
  tier_->read(*cache_, unsure, [&](int64_t i, const RowHeader& header, const float*) {
    is_dropped[i] = drops(header.updates, header.last_step);
  });
  const int64_t before = size();
  for (size_t i = 0; i < ids.size(); ++i) {
    if (!is_dropped[i]) continue;
    directory.note_removed(ids[i]);
    cache_->remove(ids[i], *entries[i], numbers[i]);
  }
  ram_.shrink(part, max_age, min_count);
  cache_->index.compact(part);
  tier_->settle();
  return before - size();
}

void TieredTable::trim() {
  cache_->require_sound();
  ram_.trim();
  drop_oldest();
}

void TieredTable::find_oldest() {
  const int64_t excess = size() - directory.admission().max_rows;
  cache_->policy.resize();
  oldest_.find(directory.step, std::max(excess, size() / kRowsAnOldest), [&](auto offer) {
    for (int64_t number = 0; number < directory.end(); ++number) {
      const RowHeader& row = directory.header(number);
      if (row.live && !cache_->policy.is_clean(number)) offer(row.last_step, [&] { return row.id; });
    }
    cache_->index.for_each(0, UINT64_MAX, [&](uint64_t hash, const DiskEntry& entry) {
      if (entry.has_copy()) offer(entry.last_step, [=] { return unmix(hash); });
    });
  });
}

// A row that has changed since it was found is newer than all the others, so it is skipped.
void TieredTable::drop_oldest() {
  const int64_t max_rows = directory.admission().max_rows;
  if (!cache_->has_spilled() || max_rows == kUnbounded) return;
  while (size() > max_rows) {
    if (oldest_.is_empty()) find_oldest();
    const auto rows = oldest_.take(std::min<size_t>(size() - max_rows, kDroppedAtOnce));
    std::vector<uint64_t> ids;
    for (const OldestRows::Row& row : rows) ids.push_back(row.id);
    const std::vector<uint32_t> numbers = directory.find(ids.data(), ids.size());
    const std::vector<DiskEntry*> entries = entries_of(*cache_, ids);
    for (size_t i = 0; i < rows.size(); ++i) {
      const bool is_in_ram = numbers[i] != kNoRow;
      if (!is_in_ram && !entries[i]) continue;
      const uint32_t step = is_in_ram ? directory.header(numbers[i]).last_step : entries[i]->last_step;
      if (step != rows[i].last_step) continue;
      directory.note_removed(ids[i]), ++directory.evicted;
      entries[i] ? cache_->remove(ids[i], *entries[i], numbers[i]) : directory.release(numbers[i]);
    }
  }
  oldest_.drop_rows_of(directory.step);
  cache_->other_bytes = oldest_.bytes();
}

void TieredTable::reset_state() {
  cache_->require_sound();
  const uint32_t taken = directory.step;
  ram_.reset_state();
  cache_->log.reset_state(taken);
  cache_->index.for_each(0, UINT64_MAX, [=](uint64_t, DiskEntry& entry) { entry.last_step -= taken; });
  oldest_.clear();
}

std::vector<Wanted> TieredTable::wanted_by(const Parts& parts, const uint64_t* ids) {
  std::vector<Wanted> wanted;
  for (const auto& part : parts) {
    if (part.table->tier_ != parts[0].table->tier_) throw std::invalid_argument("two tiers");
    wanted.push_back({part.table->cache_.get(), ids + part.first_id, part.ids});
  }
  return wanted;
}

TableParts<SparseTable<RowStore>> TieredTable::in_ram(const Parts& parts) {
  TableParts<SparseTable<RowStore>> result;
  for (const auto& [table, first_id, ids, first_float] : parts) {
    result.push_back({&table->ram_, first_id, ids, first_float});
  }
  return result;
}

void read_ahead(const TieredTable::Parts& parts, const uint64_t* ids) {
  if (!parts.empty()) parts[0].table->tier_->read_ahead(TieredTable::wanted_by(parts, ids));
}

void read_parts(const TieredTable::Parts& parts, const uint64_t* ids, int column,
                bool unknown_as_zeros, float* out, const Threads& threads) {
  if (parts.empty()) return;
  DiskTier& tier = *parts[0].table->tier_;
  if (tier.is_save_behind()) {
    for (const auto& [table, first_id, n, first_float] : parts) {
      table->read(ids + first_id, n, column, unknown_as_zeros, out + first_float);
    }
    return;
  }
  tier.fetch(TieredTable::wanted_by(parts, ids), Purpose::kLookup);
  read_parts(TieredTable::in_ram(parts), ids, column, unknown_as_zeros, out, threads);
  tier.settle(true);
}

std::vector<std::optional<Pushed>> push_parts(const TieredTable::Parts& parts,
                                              const Settings& settings, const uint64_t* ids,
                                              const float* gradients, const Threads& threads) {
  std::vector<std::optional<Pushed>> outcomes(parts.size());
  TieredTable::Parts fitting;
  std::vector<size_t> positions;
  for (size_t i = 0; i < parts.size(); ++i) {
    try {
      parts[i].table->reserve(state_floats(settings, parts[i].table->dim()));
    } catch (const std::bad_alloc&) {
      continue;
    }
    fitting.push_back(parts[i]), positions.push_back(i);
  }
  if (fitting.empty()) return outcomes;
  DiskTier& tier = *parts[0].table->tier_;
  try {
    tier.fetch(TieredTable::wanted_by(fitting, ids), Purpose::kChange);
  } catch (const std::bad_alloc&) {
    tier.settle();
    return outcomes;
  }
  const DiskTier::FreeBytes room = tier.room();
  for (const auto& part : fitting) {
    part.table->directory.allowance = room.rows_for(*part.table->cache_);
  }
  const auto pushed = push_parts(TieredTable::in_ram(fitting), settings, ids, gradients, threads);
  for (size_t i = 0; i < fitting.size(); ++i) {
    outcomes[positions[i]] = pushed[i];
    fitting[i].table->note_numbers();
    fitting[i].table->drop_oldest();
  }
  tier.settle();
  return outcomes;
}

}  // namespace fleetps
