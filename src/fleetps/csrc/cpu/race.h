// Draws without replacement from one row: the entries with the highest keys. See `sampling.h`.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/sums.h"
#include "sampling.h"

namespace fleetps {

template <class E>
class RaceSampler {
  using Real = typename E::Real;

 public:
  RaceSampler(const Draws& draws, uint64_t seed, int threads)
      : columns_(draws.columns), samples_(draws.samples), seed_(seed), leaders_(threads) {}

  // Returns false for a bad row. `number` is the row's.
  bool sample(Row<Real> row, int64_t number, int64_t* out) {
    for (Runners& part : leaders_) part.clear();
    const int64_t batches = (columns_ + kBatch - 1) / kBatch;
    parallel_for(batches, leaders_.size(), [=](int part, int64_t first, int64_t last) {
      run(row, {seed_, number, columns_}, first, last, leaders_[part]);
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

  // Flags the entries that may beat `key`, and the bad ones. Since -log(1 - u) > u, one whose
  // number is above its weight over e^(2 key) cannot. That spares nearly all their logarithms.
  static void shortlist(const Real* x, int64_t n, RaceNumbers numbers, int64_t start, double key,
                        uint8_t* flags) {
    const Real bar = 2 * key - 1e-3 - std::fabs(key) * 1e-6;  // Lowered by more than any rounding.
    if (!(std::fabs(bar) < (E::kLogits ? 1e9 : E::kDouble ? 700 : 85))) {
      std::fill_n(flags, n, 1);
      return;
    }
    uint16_t leading[kBatch];
    for (int64_t i = 0; i < n; i += 4) {
      const uint64_t four = numbers.leading((start + i) / 4);
      static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
      std::memcpy(leading + i, &four, sizeof four);
    }
    dispatch([=, &leading, factor = std::exp(-bar)] {
      FLEETPS_INDEPENDENT
      for (int64_t i = 0; i < n; ++i) {
        const Real value = x[i];
        const Real chance = E::kLogits ? E::weight(value < bar ? value : bar, bar) : value * factor;
        flags[i] = !E::is_valid(value) | (leading[i] * 0x1p-16f <= chance);
      }
    });
  }

  // Keeps at least the leaders of batches [first, last).
  void run(Row<Real> row, RaceNumbers numbers, int64_t first, int64_t last,
           Runners& runners) const {
    double to_beat = -INFINITY;
    for (int64_t start = first * kBatch; start < last * kBatch; start += kBatch) {
      const int64_t n = std::min(kBatch, columns_ - start);
      uint8_t flags[kBatch];
      Real buffer[kBatch];
      const Real* x = dispatch([&] { return row.read(start, n, buffer); });
      shortlist(x, n, numbers, start, to_beat, flags);
      for (int64_t i = 0; i < n; ++i) {
        if (!flags[i]) {
          const void* next = std::memchr(flags + i, 1, n - i);
          if (!next) break;
          i = static_cast<const uint8_t*>(next) - flags;
        }
        const double key = E::key(x[i], numbers.at(start + i));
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
