// Draws with replacement from one row. A draw picks a tile, a group in it, and an entry in that.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/sums.h"
#include "sampling.h"

namespace fleetps {

template <class E>
class TileSampler {
  using Real = typename E::Real;
  static constexpr int64_t kGroup = 32, kGroups = 32, kTile = kGroups * kGroup;

 public:
  static constexpr int kNarrow = 96;

  TileSampler(const Draws& draws, uint64_t seed, int threads)
      : columns_(draws.columns), samples_(draws.samples), seed_(seed), threads_(threads),
        tiles_((columns_ + kTile - 1) / kTile), totals_(tiles_), peaks_(tiles_),
        group_totals_(samples_ > tiles_ ? tiles_ * kGroups : 0) {}

  // Returns false for a bad row. `number` is the row's.
  bool sample(Row<Real> row, int64_t number, int64_t* out) {
    if (tiles_ == 0 || !total_tiles(row)) return false;
    parallel_for(samples_, samples_ > 256 ? threads_ : 1, [=](int, int64_t first, int64_t last) {
      dispatch([=] {
        for (int64_t s = first; s < last; ++s) {
          out[s] = draw(row, uniform(seed_, number * samples_ + s));
        }
      });
    });
    return true;
  }

  // The same for a row of 1 to `kNarrow` entries. Call it inside `dispatch`.
  bool sample_narrow(Row<Real> row, int64_t number, int64_t* out) const {
    double totals[kNarrow];
    Real buffer[kNarrow];
    const int64_t n = columns_;
    const Real* x = row.read(0, n, buffer);
    const Real peak = E::kLogits || E::kDouble ? Sums<E>::peak(x, n) : 1;
    Sums<E>::template running<kNarrow>(x, n, peak, totals);
    if (!(totals[n - 1] > 0)) return false;
    for (int64_t s = 0; s < samples_; ++s) {
      out[s] = first_above(totals, n, uniform(seed_, number * samples_ + s) * totals[n - 1]);
    }
    return true;
  }

  // The same draws for four such rows of float weights, one in each lane of a vector.
  bool sample_four(const Draws& draws, int64_t number, int64_t* out) const {
    typedef float Floats __attribute__((vector_size(16)));
    typedef double Doubles __attribute__((vector_size(32)));
    Real buffers[4][kNarrow];
    const Real* x[4];
    for (int r = 0; r < 4; ++r) x[r] = Row<Real>(draws, number + r).read(0, columns_, buffers[r]);
    Doubles totals[kNarrow], total = {};
    Floats least = {};
    for (int64_t i = 0; i < columns_; ++i) {
      const Floats next = {x[0][i], x[1][i], x[2][i], x[3][i]};
      least = least < next ? least : next;
      totals[i] = total += Doubles{next[0], next[1], next[2], next[3]};
    }
    for (int r = 0; r < 4; ++r) {
      if (!(least[r] == 0 && total[r] > 0 && total[r] < INFINITY)) return false;
    }
    for (int64_t s = 0; s < samples_; ++s) {
      const auto u = [&](int r) { return uniform(seed_, (number + r) * samples_ + s); };
      const Doubles target = Doubles{u(0), u(1), u(2), u(3)} * total;
      decltype(total <= target) passed = {};
      for (int64_t i = 0; i < columns_; ++i) passed -= totals[i] <= target;  // True is -1.
      for (int r = 0; r < 4; ++r) out[r * samples_ + s] = passed[r];
    }
    return true;
  }

 private:
  int64_t size(int64_t start, int64_t most) const { return std::min(most, columns_ - start); }

  bool total_tiles(Row<Real> row) {
    parallel_for(tiles_, threads_, [=](int, int64_t first, int64_t last) {
      dispatch([=] {
        for (int64_t tile = first; tile < last; ++tile) {
          Real buffer[kTile];
          const int64_t start = tile * kTile, n = size(start, kTile);
          totals_[tile] = Sums<E>::mass_and_peak(row.read(start, n, buffer), n, peaks_[tile]);
          if (!group_totals_.empty()) total_groups(row, tile, &group_totals_[tile * kGroups]);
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

  // Groups past the end of the row add nothing.
  void total_groups(Row<Real> row, int64_t tile, double* totals) const {
    Real buffer[kTile];
    const int64_t n = size(tile * kTile, kTile);
    const Real *x = row.read(tile * kTile, n, buffer), peak = peaks_[tile];
    double total = 0;
    for (int64_t group = 0, start = 0; group < kGroups; ++group, start += kGroup) {
      if (start < n) total += Sums<E>::good_mass(x + start, std::min(kGroup, n - start), peak);
      totals[group] = total;
    }
  }

  int64_t draw(Row<Real> row, double u) const {
    double of_groups[kGroups], of_entries[kGroup];
    const int64_t tile = pick_part(totals_.data(), tiles_, u);
    if (group_totals_.empty()) total_groups(row, tile, of_groups);
    const double* groups = group_totals_.empty() ? of_groups : &group_totals_[tile * kGroups];
    const int64_t start = tile * kTile + pick_part(groups, kGroups, u) * kGroup;
    const int64_t n = size(start, kGroup);
    Real buffer[kGroup];
    Sums<E>::template running<kGroup>(row.read(start, n, buffer), n, peaks_[tile], of_entries);
    return start + first_above(of_entries, n, u * of_entries[n - 1]);
  }

  int64_t columns_, samples_;
  uint64_t seed_;
  int threads_;
  int64_t tiles_;
  std::vector<double> totals_;
  std::vector<Real> peaks_;
  std::vector<double> group_totals_;  // Kept only where there are more draws than tiles.
};

}  // namespace fleetps
