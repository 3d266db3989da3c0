#include "cpu/row_store.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "cpu/dispatch.h"
#include "cpu/narrow_rows.h"
#include "cpu/update.h"

namespace fleetps {
namespace {

constexpr int64_t kChunkWeights = 1 << 21;
constexpr int64_t kLineFloats = 16;
constexpr int64_t kPrefetchFloats = 256;  // Past this, the processor has seen the stream itself.

}  // namespace

RowStore::RowStore(RowFormat format, Initializer initializer)
    : format_(format), words_(format.words()), initializer_(initializer) {
  while ((format.dim << (chunk_bits_ + 1)) <= kChunkWeights) ++chunk_bits_;
}

// A table starts on small pages, so that hundreds of small tables stay small.
Pages RowStore::map(size_t chunk, RowFormat format) const {
  return Pages(format.bytes() << chunk_bits_, chunk == 0);
}

inline void RowStore::prefetch(const Numbers& numbers, size_t i, int64_t first_word,
                               int64_t words) const {
  words = std::min(words, kPrefetchFloats);
  prefetch_ahead(i, numbers.size(), [&](int64_t due) {
    if (numbers[due] == kNoRow) return;
    const float* start = row(numbers[due]) + first_word;
    for (int64_t at = 0; at < words; at += kLineFloats) prefetch_line(start + at);
    if (words_ % kLineFloats || words % kLineFloats) prefetch_line(start + words - 1);
  });
}

inline void RowStore::prefetch_values(const Numbers& numbers, size_t i, int64_t offset,
                                      int64_t count) const {
  const int64_t saved = format_.dim - format_.weight_words();
  if (count == 0) return;
  offset > 0 ? prefetch(numbers, i, offset - saved, count) : prefetch(numbers, i, 0, count - saved);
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
      std::copy_n(row(number), words_, fresh[c].as<float>() + place(number) * wider.words());
    }
    chunks_[c] = fresh[c];
  }
  format_ = wider, words_ = wider.words();
}

void RowStore::release(int64_t first, int64_t last) {
  while (first < last) {
    const int64_t stop = ((first >> chunk_bits_) + 1) << chunk_bits_;
    Pages::release(row(first), (stop - first) * format_.bytes());
    first = stop;
  }
}

void RowStore::start(const Placed& placed, const uint64_t* ids) {
  std::vector<float> wide(format_.is_narrow() ? format_.dim : 0);
  for (const int64_t i : placed.created) {
    float* weights = row(placed.numbers[i]);
    std::fill_n(weights, words_, 0.0f);
    if (initializer_.scale == 0) continue;
    initializer_.fill(ids[i], wide.empty() ? weights : wide.data(), format_.dim);
    if (!wide.empty()) pack_row(format_, weights, 0, format_.dim, wide.data());
  }
}

void RowStore::read_weights(const Numbers& numbers, const uint64_t* ids, float* out) const {
  if (format_.is_narrow()) return read_narrow_weights(numbers, ids, out);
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

// An id without a row reads as its row will start, which is rounded.
void RowStore::read_narrow_weights(const Numbers& numbers, const uint64_t* ids, float* out) const {
  with_weights(format_, [&](auto type) {
    dispatch([=, &numbers, dim = format_.dim] {
      for (size_t i = 0; i < numbers.size(); ++i) {
        prefetch(numbers, i, 0, (dim + 1) / 2);
        float* weights = out + i * dim;
        if (numbers[i] != kNoRow) {
          const HalfBits* bits = reinterpret_cast<const HalfBits*>(row(numbers[i]));
          FLEETPS_INDEPENDENT
          for (int64_t at = 0; at < dim; ++at) weights[at] = type.wide(bits[at]);
        } else if (ids) {
          initializer_.fill(ids[i], weights, dim);
          for (int64_t at = 0; at < dim; ++at) weights[at] = type.wide(type.nearest(weights[at]));
        } else {
          std::fill_n(weights, dim, 0.0f);
        }
      }
    });
  });
}

void RowStore::read(const Numbers& numbers, int64_t offset, int64_t count, float* out) const {
  const int64_t held = format_.held(offset, count);
  for (size_t i = 0; i < numbers.size(); ++i, out += count) {
    prefetch_values(numbers, i, offset, held);
    if (numbers[i] == kNoRow) {
      std::fill_n(out, count, 0.0f);
    } else {
      unpack_row(format_, row(numbers[i]), offset, count, out);
    }
  }
}

void RowStore::write(const Numbers& numbers, int64_t offset, int64_t count, const float* values) {
  for (size_t i = 0; i < numbers.size(); ++i, values += count) {
    prefetch_values(numbers, i, offset, count);
    if (numbers[i] != kNoRow) pack_row(format_, row(numbers[i]), offset, count, values);
  }
}

// The rule runs unchanged, on a float32 copy of the row.
int64_t RowStore::update_narrow(const Settings& settings, int64_t step, const Numbers& numbers,
                                const uint64_t* ids, const uint8_t* is_first,
                                const float* gradients) {
  std::vector<float> copy(format_.width);
  std::vector<uint16_t> halves(format_.dim);
  const bool is_float16 = format_.weights == Dtype::float16;
  return with_row_rule(settings, step, [&](auto rule) {
    return dispatch([=, &numbers, dim = format_.dim, wide = copy.data(), rounded = halves.data()] {
      constexpr bool shares_state = std::is_same_v<decltype(rule), rules::RowwiseAdagrad>;
      const int64_t floats = state_floats(rule, dim);
      int64_t overflowed = -1;
      for (size_t i = 0; i < numbers.size(); ++i) {
        prefetch(numbers, i, 0, (dim + 1) / 2 + floats);
        if (numbers[i] == kNoRow) continue;
        float* stored = row(numbers[i]);
        unpack_row(format_, stored, 0, dim + floats, wide);
        bool overflows = update_row(rule, wide, gradients + i * dim, dim, is_first[i]);
        const uint32_t key = rounding_key(initializer_.seed, ids[i], step);
        const auto store = [&](auto type) {
          return store_update<decltype(type)>(wide, dim, floats, shares_state, key, rounded, stored);
        };
        overflows |= is_float16 ? store(Float16Weights()) : store(BFloat16Weights());
        if (overflows) overflowed = i;
      }
      return overflowed;
    });
  });
}

int64_t RowStore::update(const Settings& settings, int64_t step, const Numbers& numbers,
                         const uint64_t* ids, const uint8_t* is_first, const float* gradients) {
  if (format_.is_narrow()) return update_narrow(settings, step, numbers, ids, is_first, gradients);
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
