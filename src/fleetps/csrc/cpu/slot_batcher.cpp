#include "cpu/slot_batcher.h"

#include <numeric>
#include <utility>

#include "cpu/words.h"
#include "hash.h"

namespace fleetps {
namespace {

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
constexpr size_t kTileRows = 32;  // Few enough to stay in the cache while every slot visits them.

}  // namespace

SlotBatcher::SlotBatcher(SlotFormat format, const std::vector<SlotSpec>& slots, size_t batch_size,
                         size_t shuffle_buffer, uint64_t seed)
    : parser_(format, slots),
      batch_size_(batch_size),
      shuffle_buffer_(shuffle_buffer),
      random_state_(seed) {}

void SlotBatcher::start(uint64_t low, uint64_t high) {
  low_ = low;
  high_ = high;
  line_number_ = 0;
}

void SlotBatcher::load(std::string_view text) {
  text_.assign(text).append(1 + kTextPadding, '\n');
  unread_ = {text_.data(), text.size() + (!text.empty() && text.back() != '\n')};
  line_ = {};
}

void SlotBatcher::load_columns(size_t rows, const uint64_t* ids, const int64_t* counts,
                               const float* dense) {
  const size_t slots = parser_.sparse_slots();
  columns_.rows = rows;
  columns_.read = 0;
  columns_.counts.assign(counts, counts + slots * rows);
  columns_.cursors.clear();
  int64_t total = 0;
  for (size_t slot = 0; slot < slots; ++slot) {
    columns_.cursors.push_back(total);
    total = std::accumulate(counts + slot * rows, counts + (slot + 1) * rows, total);
  }
  columns_.ids.assign(ids, ids + total);
  columns_.dense.assign(dense, dense + rows * parser_.dense_values());
}

void SlotBatcher::read_row(Sample& sample) {
  const size_t row = columns_.read++, slots = parser_.sparse_slots();
  sample.bounds.resize(slots + 1);
  for (size_t slot = 0; slot < slots; ++slot) {
    sample.bounds[slot + 1] = sample.bounds[slot] + columns_.counts[slot * columns_.rows + row];
  }
  sample.resize_ids(sample.bounds[slots]);
  for (size_t slot = 0; slot < slots; ++slot) {
    for (uint32_t i = sample.bounds[slot]; i < sample.bounds[slot + 1]; ++i) {
      sample.ids[i] = columns_.ids[columns_.cursors[slot]++];
    }
  }
  const auto dense = columns_.dense.begin() + row * parser_.dense_values();
  sample.dense.assign(dense, dense + parser_.dense_values());
}

// The sample joins the batch, or takes the place of one that has waited in the shuffle buffer.
void SlotBatcher::admit(Sample& vacant) {
  if (waiting_.size() < shuffle_buffer_) {
    waiting_.push_back(std::exchange(vacant, {}));
  } else {
    if (shuffle_buffer_) std::swap(vacant, random_waiting());
    ++rows_;
  }
}

Sample& SlotBatcher::vacancy() {
  if (rows_ == batch_.size()) batch_.emplace_back();
  return batch_[rows_];
}

Sample& SlotBatcher::random_waiting() {
  return waiting_[scale_to(mix(random_state_ += kGoldenRatio), waiting_.size())];
}

bool SlotBatcher::fill() {
  while (rows_ < batch_size_) {
    if (columns_.read < columns_.rows) {
      read_row(vacancy());
      admit(vacancy());
      continue;
    }
    if (unread_.empty()) return false;
    line_ = unread_.substr(0, unread_.find('\n'));
    unread_.remove_prefix(line_.size() + 1);
    const uint64_t ticket = ++line_number_ * kGoldenRatio >> 32;
    // Whoever's line it is: the caller has cut it short, so the next would be miscounted.
    if (line_.size() > kMaxLineBytes) throw LineFault{"long"};
    if (ticket < low_ || ticket >= high_) continue;
    if (Sample& sample = vacancy(); parser_.parse(line_, sample)) admit(sample);
  }
  return true;
}

bool SlotBatcher::drain() {
  for (; rows_ < batch_size_ && !waiting_.empty(); ++rows_) {
    Sample& drawn = random_waiting();
    std::swap(vacancy(), drawn);
    if (&drawn != &waiting_.back()) drawn = std::move(waiting_.back());
    waiting_.pop_back();
  }
  return rows_ > 0;
}

size_t SlotBatcher::id_count() const {
  size_t count = 0;
  for (size_t row = 0; row < rows_; ++row) count += batch_[row].ids.size();
  return count;
}

void SlotBatcher::take(uint64_t* ids, int64_t* sizes, int64_t* offsets, float* dense) {
  const size_t rows = std::exchange(rows_, 0), slots = parser_.sparse_slots();
  const Sample* const samples = batch_.data();
  std::vector<int64_t> starts(slots);
  for (size_t row = 0; row < rows; ++row) {
    for (size_t slot = 0; slot < slots; ++slot) starts[slot] += samples[row].bounds[slot];
  }
  for (size_t slot = 0; slot < slots; ++slot) sizes[slot] = 0;
  for (size_t first = 0; first < rows; first += kTileRows) {
    const size_t last = std::min(first + kTileRows, rows);
    for (size_t slot = 0; slot < slots; ++slot) {
      uint64_t* const out = ids + starts[slot];
      int64_t size = sizes[slot];
      for (size_t row = first; row < last; ++row) {
        const Sample& sample = samples[row];
        offsets[slot * rows + row] = size;
        for (uint32_t i = sample.bounds[slot], end = sample.bounds[slot + 1]; i < end; ++i) {
          out[size++] = sample.ids[i];
        }
      }
      sizes[slot] = size;
    }
  }
  size_t place = 0;
  for (const uint32_t width : parser_.dense_widths()) {
    for (size_t row = 0; row < rows; ++row, dense += width) {
      std::memcpy(dense, samples[row].dense.data() + place, width * sizeof(float));
    }
    place += width;
  }
}

}  // namespace fleetps
