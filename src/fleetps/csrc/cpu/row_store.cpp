#include "cpu/row_store.h"

#include <algorithm>
#include <cstring>

#include "cpu/dispatch.h"
#include "cpu/update.h"

namespace fleetps {
namespace {

constexpr int64_t kChunkWeights = 1 << 21;
constexpr int64_t kLineFloats = 16;
constexpr int64_t kPrefetchFloats = 256;  // Past this, the processor has seen the stream itself.

}  // namespace

RowStore::RowStore(RowFormat format, Initializer initializer)
    : format_(format), initializer_(initializer) {
  while ((format.dim << (chunk_bits_ + 1)) <= kChunkWeights) ++chunk_bits_;
}

// A table starts on small pages, so that hundreds of small tables stay small.
Pages RowStore::map(size_t chunk, RowFormat format) const {
  return Pages(format.bytes() << chunk_bits_, chunk == 0);
}

inline void RowStore::prefetch(const Numbers& numbers, size_t i, int64_t offset,
                               int64_t count) const {
  if (i + kAhead >= numbers.size() || numbers[i + kAhead] == kNoRow) return;
  const float* start = row(numbers[i + kAhead]) + offset;
  count = std::min(count, kPrefetchFloats);
  for (int64_t at = 0; at < count; at += kLineFloats) prefetch_line(start + at);
  if (format_.width % kLineFloats || count % kLineFloats) prefetch_line(start + count - 1);
}

int64_t RowStore::grow() {
  chunks_.push_back(map(chunks_.size(), format_));
  return chunks_.size() << chunk_bits_;
}

void RowStore::widen(RowFormat wider, int64_t rows) {
  std::vector<Pages> fresh;
  for (size_t c = 0; c < chunks_.size(); ++c) fresh.push_back(map(c, wider));
  for (size_t c = 0; c < chunks_.size(); ++c) {
    const int64_t last = std::min<int64_t>(rows, (c + 1) << chunk_bits_);
    for (int64_t number = c << chunk_bits_; number < last; ++number) {
      std::copy_n(row(number), format_.width, fresh[c].as<float>() + place(number) * wider.width);
    }
    chunks_[c] = fresh[c];
  }
  format_ = wider;
}

void RowStore::start(const Placed& placed, const uint64_t* ids) {
  for (const int64_t i : placed.created) {
    float* weights = row(placed.numbers[i]);
    std::fill_n(weights, format_.width, 0.0f);
    if (initializer_.scale != 0) initializer_.fill(ids[i], weights, format_.dim);
  }
}

void RowStore::read_weights(const Numbers& numbers, const uint64_t* ids, float* out) const {
  dispatch_dim(format_.dim, [=, &numbers](auto dim) {
    for (size_t i = 0; i < numbers.size(); ++i) {
      prefetch(numbers, i, 0, dim);
      if (numbers[i] != kNoRow) {
        std::memcpy(out + i * dim, row(numbers[i]), dim * sizeof(float));
      } else if (ids) {
        initializer_.fill(ids[i], out + i * dim, dim);
      } else {
        std::memset(out + i * dim, 0, dim * sizeof(float));
      }
    }
  });
}

void RowStore::read(const Numbers& numbers, int64_t offset, int64_t count, float* out) const {
  const int64_t held = format_.held(offset, count);
  for (size_t i = 0; i < numbers.size(); ++i, out += count) {
    const int64_t copied = numbers[i] == kNoRow ? 0 : held;
    if (copied > 0) {
      prefetch(numbers, i, offset, held);
      std::copy_n(row(numbers[i]) + offset, copied, out);
    }
    std::fill(out + copied, out + count, 0.0f);
  }
}

void RowStore::write(const Numbers& numbers, int64_t offset, int64_t count, const float* values) {
  for (size_t i = 0; i < numbers.size(); ++i, values += count) {
    prefetch(numbers, i, offset, count);
    if (numbers[i] != kNoRow) std::copy_n(values, count, row(numbers[i]) + offset);
  }
}

int64_t RowStore::update(const Settings& settings, int64_t step, const Numbers& numbers,
                         const uint8_t* is_first, const float* gradients) {
  return with_row_rule(settings, step, [&](auto rule) {
    return dispatch_dim(format_.dim, [=, &numbers](auto dim) {
      int64_t overflowed = -1;
      const int64_t floats = dim + state_floats(rule, dim);
      for (size_t i = 0; i < numbers.size(); ++i) {
        prefetch(numbers, i, 0, floats);
        if (numbers[i] == kNoRow) continue;
        if (update_row(rule, row(numbers[i]), gradients + i * dim, dim, is_first[i])) {
          overflowed = i;
        }
      }
      return overflowed;
    });
  });
}

}  // namespace fleetps
