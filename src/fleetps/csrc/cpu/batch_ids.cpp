#include "cpu/batch_ids.h"

#include <algorithm>

namespace fleetps {
namespace {

// Calls `f(i, id)` for each id in turn.
template <class F>
void for_each_id(IdMatrix ids, F f) {
  for (int64_t row = 0, i = 0; row < ids.rows; ++row) {
    const uint64_t* start = ids.data + row * ids.row_stride;
    for (int64_t column = 0; column < ids.columns; ++column) {
      f(i++, start[column * ids.column_stride]);
    }
  }
}

// Returns the ids of those lookups end to end, which it copies into `room` unless they lie so.
const uint64_t* contiguous(const IdMatrix* first, const IdMatrix* last,
                           std::vector<uint64_t>& room) {
  if (last - first == 1 && first->rows == 1 && first->column_stride == 1) return first->data;
  room.clear();
  for (; first != last; ++first) {
    room.resize(room.size() + first->size());
    uint64_t* out = room.data() + room.size() - first->size();
    for_each_id(*first, [=](int64_t i, uint64_t id) { out[i] = id; });
  }
  return room.data();
}

}  // namespace

bool are_below(IdMatrix ids, uint64_t size) {
  bool all = true;
  for_each_id(ids, [&](int64_t, uint64_t id) { all &= id < size; });
  return all;
}

BatchIds::BatchIds(const std::vector<IdMatrix>& lookups, const std::vector<int64_t>& each,
                   const std::vector<Span>& spans, int64_t shards) {
  for (const IdMatrix& lookup : lookups) starts_.push_back(size() + lookup.size());
  arrays->ids.reset(new uint64_t[size()]);
  arrays->positions.reset(new int32_t[size()]);
  arrays->counts.resize(each.size() * shards);
  slots_.reset(new int32_t[3 * size() + each.size()]);
  std::vector<uint64_t> room;
  int32_t* slots = slots_.get();
  for (int64_t table = 0, first = 0; table < static_cast<int64_t>(each.size()); ++table) {
    const int64_t last = first + each[table], n = starts_[last] - starts_[first];
    const BatchIndex index{slots, 3 * n + 1, arrays->ids.get() + distinct_};
    const uint64_t* ids = contiguous(lookups.data() + first, lookups.data() + last, room);
    int32_t* positions = arrays->positions.get() + starts_[first];
    int64_t* counts = &arrays->counts[table * shards + spans[table].first];
    const int64_t distinct = unique(ids, n, spans[table].count, index, positions, counts);
    if (const int32_t offset = distinct_) {
      for (int64_t i = 0; i < n; ++i) positions[i] += offset;
    }
    tables_.push_back({index, distinct, first, last});
    slots += index.capacity, distinct_ += distinct, first = last;
  }
}

int64_t BatchIds::match(int64_t table, IdMatrix ids) const {
  const uint64_t* distinct = arrays->ids.get();
  for (int64_t n = tables_.at(table).first_lookup; n < tables_[table].last_lookup; ++n) {
    const int32_t* positions = arrays->positions.get() + starts_[n];
    if (starts_[n + 1] - starts_[n] != ids.size()) continue;
    if (ids.size() > 0 && ids.data[0] != distinct[positions[0]]) continue;
    uint64_t differences = 0;
    for_each_id(ids, [&](int64_t i, uint64_t id) { differences |= id ^ distinct[positions[i]]; });
    if (differences == 0) return n;
  }
  return -1;
}

bool BatchIds::locate(int64_t table, IdMatrix ids, int32_t* positions) const {
  std::vector<uint64_t> room;
  const Table& known = tables_.at(table);
  fleetps::locate(known.index, known.distinct, contiguous(&ids, &ids + 1, room), ids.size(),
                  positions);
  return std::find(positions, positions + ids.size(), -1) == positions + ids.size();
}

}  // namespace fleetps
