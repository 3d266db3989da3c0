// Draws without replacement from one row: the entries with the highest keys. See `sampling.h`.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "sampling.h"

namespace fleetps {

template <class E>
class RaceSampler {
  using T = typename E::Stored;

 public:
  RaceSampler(const Draws& draws, uint64_t seed, int threads)
      : columns_(draws.columns), samples_(draws.samples), seed_(seed), leaders_(threads) {}

  // Returns false for a bad row. `number` is the row's.
  bool sample(const T* row, int64_t number, int64_t* out) {
    for (Runners& part : leaders_) part.clear();
    parallel_for(columns_, leaders_.size(), [=](int part, int64_t first, int64_t last) {
      run(row, number * columns_, first, last, leaders_[part]);
    });
    Runners& all = leaders_[0];
    for (size_t part = 1; part < leaders_.size(); ++part) {
      all.insert(all.end(), leaders_[part].begin(), leaders_[part].end());
    }
    if (all.size() < samples_) return false;
    keep_best(all);
    std::sort(all.begin(), all.end());
    if (all[0].key == INFINITY) return false;
    for (size_t s = 0; s < samples_; ++s) out[s] = all[s].column;
    return true;
  }

 private:
  static constexpr int64_t kBatch = 256;

  struct Runner {
    double key;
    int64_t column;
    bool operator<(const Runner& other) const {  // Ahead of it.
      return key > other.key || (key == other.key && column < other.column);
    }
  };
  using Runners = std::vector<Runner>;

  // Returns the key to beat.
  double keep_best(Runners& runners) const {
    std::nth_element(runners.begin(), runners.begin() + (samples_ - 1), runners.end());
    runners.resize(samples_);
    return runners.back().key;
  }

  // An entry whose random number is at least its chance cannot beat `key`, since -log(1 - u) > u.
  // That spares nearly every entry its logarithms. A bad entry's chance is NaN.
  static void chances(const T* x, int64_t n, double key, double* out) {
    const double bar = 2 * key - 1e-3;  // Lowered by more than any rounding.
    if (!(std::fabs(bar) < (E::kLogits ? 1e9 : 700))) {
      std::fill_n(out, n, 1.0);
      return;
    }
    dispatch([=, factor = std::exp(-bar)] {
      for (int64_t i = 0; i < n; ++i) {
        const typename E::Real value = widen(x[i]);
        const float gap = std::max(-100.0, std::min(0.0, value - bar));
        out[i] = !E::is_valid(value) ? NAN : E::kLogits ? exp_negative(gap) : value * factor;
      }
    });
  }

  void run(const T* row, int64_t offset, int64_t first, int64_t last, Runners& runners) const {
    const uint64_t seed = seed_;
    double to_beat = -INFINITY, chance[kBatch];
    for (int64_t start = first; start < last; start += kBatch) {
      const int64_t n = std::min(kBatch, last - start);
      chances(row + start, n, to_beat, chance);
      for (int64_t i = 0; i < n; ++i) {
        const double u = uniform(seed, offset + start + i);
        if (__builtin_expect(u >= chance[i], true)) continue;
        const double key = E::key(widen(row[start + i]), u);
        if (key > to_beat) runners.push_back({key, start + i});
      }
      if (runners.size() >= 2 * samples_) to_beat = keep_best(runners);
    }
  }

  int64_t columns_;
  size_t samples_;
  uint64_t seed_;
  std::vector<Runners> leaders_;  // Of each thread's part of the row.
};

}  // namespace fleetps
