// Rows whose weights have 16 bits: reading and writing them as floats, and updating them.
//
// A value that is written is rounded to the nearest. An update is rounded up or down at random, in
// proportion to its distance, so that steps below the type's resolution still add up.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/dispatch.h"
#include "cpu/update.h"
#include "floats.h"
#include "hash.h"
#include "row_format.h"

namespace fleetps {

typedef uint16_t __attribute__((may_alias)) HalfBits;  // They lie in memory that holds floats.

struct BFloat16Weights {
  static float wide(uint16_t bits) { return widen(BFloat16{bits}); }
  static uint16_t nearest(float x) { return to_bfloat16(x).bits; }
  static bool is_finite(uint16_t bits) { return (bits & 0x7f80) != 0x7f80; }

  // `x` is finite, and `random` has 16 bits.
  static uint16_t at_random(float x, uint32_t random) {
    return (bit_cast<uint32_t>(x) + random) >> 16;
  }
};

struct Float16Weights {
  static float wide(uint16_t bits) { return widen(Float16{bits}); }
  static uint16_t nearest(float x) { return to_float16(x).bits; }
  static bool is_finite(uint16_t bits) { return (bits & 0x7c00) != 0x7c00; }

  static uint16_t at_random(float x, uint32_t random) {
    const int32_t size = bit_cast<int32_t>(x) & 0x7fffffff, noise = random;
    const int32_t normal = std::min((size - (112 << 23) + (noise >> 3)) >> 13, 0x7c00);
    // A subnormal counts units of 2^-24, here with 16 more bits for its fraction.
    const float units = bit_cast<float>(std::min(size, 113 << 23)) * 0x1p40f;
    const int32_t subnormal = (static_cast<int32_t>(units) + noise) >> 16;
    return bit_cast<uint32_t>(x) >> 31 << 15 | (size < 113 << 23 ? subnormal : normal);
  }
};

// Calls `f` with one of the two types above. The format is narrow.
template <class F>
auto with_weights(const RowFormat& format, F f) {
  return format.weights == Dtype::float16 ? f(Float16Weights()) : f(BFloat16Weights());
}

// Whether each of the floats would still be finite as a weight of that format.
inline bool stays_finite(const RowFormat& format, const float* weights, int64_t n) {
  return !format.is_narrow() || with_weights(format, [=](auto type) {
    uint32_t overflows = 0;
    for (int64_t i = 0; i < n; ++i) overflows |= !type.is_finite(type.nearest(weights[i]));
    return !overflows;
  });
}

// Copies out `count` values of a row of any format, from `offset` on, which is 0 or in the state.
// What the row lacks reads as zeros.
inline void unpack_row(const RowFormat& format, const float* row, int64_t offset, int64_t count,
                       float* out) {
  const int64_t held = format.held(offset, count);
  const int64_t halves = format.is_narrow() && offset == 0 ? std::min(held, format.dim) : 0;
  if (halves > 0) {
    with_weights(format, [=](auto type) {
      const HalfBits* bits = reinterpret_cast<const HalfBits*>(row);
      for (int64_t i = 0; i < halves; ++i) out[i] = type.wide(bits[i]);
    });
  }
  if (held > halves) {
    const int64_t first = offset + halves - format.dim + format.weight_words();
    std::copy_n(row + first, held - halves, out + halves);
  }
  std::fill(out + held, out + count, 0.0f);
}

// The reverse. The row must be wide enough.
inline void pack_row(const RowFormat& format, float* row, int64_t offset, int64_t count,
                     const float* values) {
  const int64_t halves = format.is_narrow() && offset == 0 ? std::min(count, format.dim) : 0;
  if (halves > 0) {
    with_weights(format, [=](auto type) {
      HalfBits* bits = reinterpret_cast<HalfBits*>(row);
      for (int64_t i = 0; i < halves; ++i) bits[i] = type.nearest(values[i]);
    });
  }
  if (count > halves) {
    const int64_t first = offset + halves - format.dim + format.weight_words();
    std::copy_n(values + halves, count - halves, row + first);
  }
}

// Rounding depends on the seed, the id, the step and the column alone, so copies of a table agree.
inline uint32_t rounding_key(uint64_t seed, uint64_t id, int64_t step) {
  return mix(mix(id ^ ~seed) + step * 0x9e3779b97f4a7c15ULL);
}

inline uint32_t rounding_bits(uint32_t key, uint32_t column) {
  uint32_t x = key + column * 0x9e3779b9u;
  x = (x ^ x >> 16) * 0x85ebca6bu;
  return (x ^ x >> 13) * 0xc2b2ae35u >> 16;
}

// Stores `wide`, an updated float32 copy of the row's `dim` weights and `floats` of state. A weight
// that would not be finite once rounded keeps its value and its state. If the weights share their
// state, the whole row then stays as it is. Returns whether that happened.
template <class Weights>
inline bool store_update(const float* wide, int64_t dim, int64_t floats, bool shares_state,
                         uint32_t key, uint16_t* rounded, float* row) {
  uint32_t overflows = 0;
  FLEETPS_INDEPENDENT
  for (int32_t i = 0; i < dim; ++i) {
    rounded[i] = Weights::at_random(wide[i], rounding_bits(key, i));
    overflows |= !Weights::is_finite(rounded[i]);
  }
  HalfBits* weights = reinterpret_cast<HalfBits*>(row);
  float* state = row + (dim + 1) / 2;
  if (!overflows) {
    std::copy_n(rounded, dim, weights);
    std::copy_n(wide + dim, floats, state);
    return false;
  }
  for (int64_t i = 0; i < dim && !shares_state; ++i) {
    if (!Weights::is_finite(rounded[i])) continue;
    weights[i] = rounded[i];
    for (int64_t at = i; at < floats; at += dim) state[at] = wide[dim + at];
  }
  return true;
}

}  // namespace fleetps
