// The sampler's vector loops over a run of entries. Call them inside `dispatch`.
#pragma once

#include <algorithm>

#include "cpu/dispatch.h"
#include "cpu/logits_avx512.h"
#include "sampling.h"

namespace fleetps {

// One row of the input. 16-bit entries are read as floats, so they share the loops of those.
template <class Real>
class Row {
 public:
  Row(const Draws& draws, int64_t number)
      : data_(draws.data), first_(number * draws.row_stride), dtype_(draws.dtype) {}

  // Entries [start, start + n). They are copied to `buffer` only if they must be widened.
  const Real* read(int64_t start, int64_t n, Real* buffer) const {
    const auto copy = [=](auto stored) {
      const auto* x = static_cast<const decltype(stored)*>(data_) + first_ + start;
      for (int64_t i = 0; i < n; ++i) buffer[i] = widen(x[i]);
      return buffer;
    };
    if constexpr (std::is_same_v<Real, float>) {
      if (dtype_ == Dtype::float16) return copy(Float16());
      if (dtype_ == Dtype::bfloat16) return copy(BFloat16());
    }
    return static_cast<const Real*>(data_) + first_ + start;
  }

 private:
  const void* data_;
  int64_t first_;
  Dtype dtype_;
};

template <class E>
class Sums {
  using Real = typename E::Real;

 public:
  static Real peak(const Real* x, int64_t n) {
    // With these bits flipped, floats compare as integers do, and an integer maximum vectorises.
    using Signed = std::make_signed_t<Bits>;
    const auto flip = [](Signed bits) { return bits ^ Signed(Bits(bits < 0 ? -1 : 0) >> 1); };
    Signed most = flip(bit_cast<Signed>(E::kLowestPeak));
    for (int64_t i = 0; i < n; ++i) most = std::max(most, flip(bit_cast<Signed>(x[i])));
    return bit_cast<Real>(flip(most));
  }

  // The mass in the unit of `peak`, or NaN if an entry is bad.
  static Real mass(const Real* x, int64_t n, Real peak) {
    Reals sums[kWays] = {};
    in_vectors(x, n, [=](Real value) { return E::weight(value, peak); },
               [&](int way, const Reals& weights) { sums[way] += weights; });
    return sum(sums);
  }

  // The same for entries that are known to be good.
  static Real good_mass(const Real* x, int64_t n, Real peak) {
    if (E::kLogits || E::scale(peak) != 1) return mass(x, n, peak);
    Reals sums[kWays] = {};
    in_vectors(x, n, AsTheyAre(), [&](int way, const Reals& weights) { sums[way] += weights; });
    return sum(sums);
  }

  // `mass`, finding the peak on the way. Nearly all of the sampler's time is spent here.
  static double mass_and_peak(const Real* x, int64_t n, Real& found) {
    if constexpr (!E::kLogits) {
      Reals sums[kWays] = {};
      Words tops[2] = {};
      in_vectors(x, n, AsTheyAre(), [&](int way, const Reals& weights) {
        sums[way] += weights;
        const Words bits = reinterpret_cast<Words>(weights);
        tops[way % 2] = tops[way % 2] > bits ? tops[way % 2] : bits;
      });
      const Words both = tops[0] > tops[1] ? tops[0] : tops[1];
      Bits top = 0;
      for (int lane = 0; lane < kWidth; ++lane) top = std::max<Bits>(top, +both[lane]);
      found = bit_cast<Real>(top);
      // As unsigned bits, NaN, infinity and whatever has a sign all lie above any plain weight.
      if (top <= bit_cast<Bits>(E::kLarge)) return double{sum(sums)} * E::scale(found);
    } else if constexpr (!E::kDouble) {
#if defined(__x86_64__)
      if (n % kAvx512Step == 0 && uses_avx512()) return mass_of_logits_avx512(x, n, found);
#endif
      return mass_of_logits(x, n, found);
    }
    return mass(x, n, found = peak(x, n));
  }

  // The running totals of 1 to `kMost` entries. The last is NaN if an entry is bad.
  template <int kMost>
  static void running(const Real* x, int64_t n, Real peak, double* totals) {
    double total = 0;
    if constexpr (E::kLogits) {
      Real weights[kMost];
      for (int64_t i = 0; i < n; ++i) weights[i] = E::weight(x[i], peak);
      for (int64_t i = 0; i < n; ++i) totals[i] = total += weights[i];
    } else {
      const double scale = E::kDouble ? E::scale(peak) : 1;  // Floats add up safely as doubles.
      Real least = 0;
#pragma GCC unroll 2
      for (int64_t i = 0; i < n; ++i) {
        totals[i] = total += x[i] * scale;
        least = least < x[i] ? least : x[i];
      }
      if (!(least == 0 && total < INFINITY)) totals[n - 1] = NAN;
    }
  }

 private:
  using Bits = std::conditional_t<E::kDouble, uint64_t, uint32_t>;
  typedef Real Reals __attribute__((vector_size(32)));
  typedef Real Unaligned __attribute__((vector_size(32), aligned(sizeof(Real)), may_alias));
  struct AsTheyAre {};
  typedef Bits Words __attribute__((vector_size(32)));
  static constexpr int kWidth = 32 / sizeof(Real), kWays = 4;  // So that additions overlap.
  static constexpr int kStep = kWays * kWidth;

  static Real sum(const Reals (&ways)[kWays]) {
    const Reals all = (ways[0] + ways[1]) + (ways[2] + ways[3]);
    const Real low = (all[0] + all[1]) + (all[2] + all[3]);
    if constexpr (kWidth == 8) return low + ((all[4] + all[5]) + (all[6] + all[7]));
    return low;
  }

  // A NaN stays one through the arithmetic, and +inf becomes one, so no entry needs a check.
  static Real mass_of_logits(const Real* x, int64_t n, Real& found) {
    Real top = E::kLowestPeak;
    const int64_t whole = n - n % kStep;
    Real tops[kStep], sums[kStep] = {};
    std::fill_n(tops, kStep, top);
    for (int64_t at = 0; at < whole; at += kStep) {
#pragma omp simd
      for (int i = 0; i < kStep; ++i) tops[i] = tops[i] > x[at + i] ? tops[i] : x[at + i];
    }
    for (int64_t i = whole; i < n; ++i) top = top > x[i] ? top : x[i];
#pragma omp simd reduction(max : top)
    for (int i = 0; i < kStep; ++i) top = top > tops[i] ? top : tops[i];
    found = top;
    for (int64_t at = 0; at < whole; at += kStep) {
      prefetch_line(x + n + at), prefetch_line(x + n + at + kStep / 2);  // The next run's entries.
#pragma omp simd
      for (int i = 0; i < kStep; ++i) sums[i] += exp_or_nan(x[at + i] - top);
    }
    Real total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = whole; i < n; ++i) total += exp_or_nan(x[i] - top);
#pragma omp simd reduction(+ : total)
    for (int i = 0; i < kStep; ++i) total += sums[i];
    return total;
  }

  // As `exp_negative`, but it keeps a NaN, and takes fewer instructions.
  static float exp_or_nan(float x) {
    constexpr float kRound = 0x1.8p23f + 127;  // The sum's low bits are then a float's exponent.
    const float power = std::max(x * 1.44269504f, -127.f), shifted = power + kRound;
    const float r = power - (shifted - kRound);
    const float tail = 5.55071327e-2f + r * (9.67554133e-3f + r * 1.32764720e-3f);
    const float near_one = 1.00000007f + r * (0.693146967f + r * (0.240221197f + r * tail));
    return near_one * bit_cast<float>(bit_cast<uint32_t>(shifted) << 23);
  }

  // Calls `use(way, vector)` with the entries under `map`, and entries of no mass after the last.
  template <class Map, class Use>
  static void in_vectors(const Real* x, int64_t n, Map map, Use use) {
    const auto take = [&](const Real* entries) {
#pragma GCC unroll 4
      for (int way = 0; way < kWays; ++way) {
        Reals next = {};
        if constexpr (std::is_same_v<Map, AsTheyAre>) {
          // Volatile, or each use loads it again, and half of those loads cross a cache line.
          next = reinterpret_cast<const volatile Unaligned*>(entries)[way];
        } else {
#pragma omp simd
          for (int i = 0; i < kWidth; ++i) next[i] = map(entries[way * kWidth + i]);
        }
        use(way, next);
      }
    };
    for (; n >= kStep; n -= kStep, x += kStep) take(x);
    if (n == 0) return;
    Real rest[kStep];
    for (int i = 0; i < kStep; ++i) rest[i] = i < n ? x[i] : E::kNothing;
    take(rest);
  }
};

}  // namespace fleetps
