// Draws with replacement from one row, by its tiles' totals. `sampling.h` has the method.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "sampling.h"

namespace fleetps {

template <class E>
class TileSampler {
  using T = typename E::Stored;
  using Real = typename E::Real;

 public:
  static constexpr int64_t kTile = 512;

  TileSampler(const Draws& draws, uint64_t seed, int threads)
      : columns_(draws.columns), samples_(draws.samples), seed_(seed), threads_(threads),
        tiles_((columns_ + kTile - 1) / kTile), totals_(tiles_), peaks_(tiles_),
        every_total_(tiles_ > 1 && samples_ > tiles_ ? columns_ : 0) {}

  // Returns false for a bad row. `number` is the row's.
  bool sample(const T* row, int64_t number, int64_t* out) {
    if (tiles_ == 0 || !total_tiles(row)) return false;
    parallel_for(samples_, samples_ > 256 ? threads_ : 1, [=](int, int64_t first, int64_t last) {
      dispatch([=] {
        double totals[kTile];
        for (int64_t s = first; s < last; ++s) {
          double u = uniform(seed_, number * samples_ + s);
          const int64_t tile = pick_tile(totals_.data(), tiles_, u), start = tile * kTile;
          const int64_t n = size(tile);
          if (every_total_.empty()) total_entries(row + start, n, peaks_[tile], totals);
          const double* running = every_total_.empty() ? totals : &every_total_[start];
          out[s] = start + first_above(running, n, u * running[n - 1]);
        }
      });
    });
    return true;
  }

  // The same for a row of one tile, with no call in it, for a caller that is in `dispatch`.
  bool sample_narrow(const T* row, int64_t number, int64_t* out) const {
    double totals[kTile];
    const int64_t n = columns_;
    // float64 totals of narrower weights need no unit.
    total_entries(row, n, E::kLogits || E::kDouble ? peak_of(row, n) : 1, totals);
    if (!(totals[n - 1] > 0)) return false;
    for (int64_t s = 0; s < samples_; ++s) {
      out[s] = first_above(totals, n, uniform(seed_, number * samples_ + s) * totals[n - 1]);
    }
    return true;
  }

 private:
  static constexpr int kLanes = 128 / sizeof(Real);  // Four vectors, so that additions overlap.
  using Bits = std::conditional_t<E::kDouble, uint64_t, uint32_t>;

  int64_t size(int64_t tile) const { return std::min(kTile, columns_ - tile * kTile); }

  // Calls `f(lane, entry)` for each entry.
  template <class F>
  static void in_lanes(const T* x, int64_t n, F f) {
    for (; n >= kLanes; n -= kLanes, x += kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) f(lane, widen(x[lane]));
    }
    for (int lane = 0; lane < n; ++lane) f(lane, widen(x[lane]));
  }

  template <class V, class F>
  static V fold(V (&lanes)[kLanes], F f) {
#pragma GCC unroll 8
    for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma omp simd
      for (int lane = 0; lane < half; ++lane) lanes[lane] = f(lanes[lane], lanes[lane + half]);
    }
    return lanes[0];
  }

  static Real peak_of(const T* x, int64_t n) {
    // In this order of bits, floats compare as integers do, and an integer maximum vectorises.
    using Signed = std::make_signed_t<Bits>;
    const auto flip = [](Signed bits) { return bits ^ Signed(Bits(bits < 0 ? -1 : 0) >> 1); };
    Signed peak = flip(bit_cast<Signed>(E::kLowestPeak));
    for (int64_t i = 0; i < n; ++i) peak = std::max(peak, flip(bit_cast<Signed>(widen(x[i]))));
    return bit_cast<Real>(flip(peak));
  }

  // The tile's mass in the unit of `peak`, which it sets. NaN if an entry is bad.
  static double mass_of(const T* x, int64_t n, Real& peak) {
    const auto add = [](Real a, Real b) { return a + b; };
    if constexpr (!E::kLogits) {
      Real sums[kLanes] = {};
      Bits tops[kLanes] = {};
      in_lanes(x, n, [&](int lane, Real value) {
        sums[lane] += value;
        tops[lane] = std::max(tops[lane], bit_cast<Bits>(value));
      });
      // As unsigned bits, NaN, infinity and whatever has a sign all lie above any plain weight.
      const Bits top = fold(tops, [](Bits a, Bits b) { return std::max(a, b); });
      peak = bit_cast<Real>(top);
      if (top <= bit_cast<Bits>(E::kLarge)) return double{fold(sums, add)} * E::scale(peak);
    }
    const Real found = peak = peak_of(x, n);
    Real sums[kLanes] = {};
    in_lanes(x, n, [&](int lane, Real value) { sums[lane] += E::weight(value, found); });
    return fold(sums, add);
  }

  static void total_entries(const T* x, int64_t n, Real peak, double* totals) {
    Real weights[kTile];
    for (int64_t i = 0; i < n; ++i) weights[i] = E::weight(widen(x[i]), peak);
    double total = 0;
    for (int64_t i = 0; i < n; ++i) totals[i] = total += weights[i];
  }

  bool total_tiles(const T* row) {
    parallel_for(tiles_, threads_, [=](int, int64_t first, int64_t last) {
      dispatch([=] {
        for (int64_t tile = first; tile < last; ++tile) {
          const T* x = row + tile * kTile;
          totals_[tile] = mass_of(x, size(tile), peaks_[tile]);
          // With more draws than tiles, reading every tile again once is cheaper.
          if (every_total_.empty()) continue;
          total_entries(x, size(tile), peaks_[tile], &every_total_[tile * kTile]);
        }
      });
    });
    const Real row_peak = *std::max_element(peaks_.begin(), peaks_.end());
    double total = 0;
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      totals_[tile] = total += totals_[tile] * E::rescale(peaks_[tile], row_peak);
    }
    return total > 0;
  }

  int64_t columns_, samples_;
  uint64_t seed_;
  int threads_;
  int64_t tiles_;
  std::vector<double> totals_;
  std::vector<Real> peaks_;
  std::vector<double> every_total_;  // Each tile's running totals, or empty.
};

}  // namespace fleetps
