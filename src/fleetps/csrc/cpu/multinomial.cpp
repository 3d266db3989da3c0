#include "cpu/multinomial.h"

#include <algorithm>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/race.h"
#include "cpu/tiles.h"

namespace fleetps {
namespace {

constexpr int64_t kWorkAThread = 1 << 15;  // In entries. Less is not worth waking a thread for.
constexpr int64_t kWorkADraw = 32;

int threads_for(int64_t work, int most) {
  return std::clamp<int64_t>(work / kWorkAThread, 1, most);
}

template <class E>
Failure diagnose(const Draws& draws, int64_t number) {
  Failure failure{1, number, -1, 0, draws.samples, 0};
  for (int64_t column = 0; column < draws.columns; ++column) {
    const typename E::Real value = widen(E::row(draws, number)[column]);
    if (!E::is_valid(value)) return {1, number, column, 0, draws.samples, value};
    failure.available += value > E::kNothing;
  }
  return failure;
}

// Samples rows [first, last) with `threads` on each. Returns the first bad one, or `draws.rows`.
template <class E>
int64_t sample_rows(const Draws& draws, bool replacement, uint64_t seed, int threads, int64_t first,
                    int64_t last, int64_t* out) {
  const auto each_row = [&](auto sample) {
    int64_t bad = draws.rows;
    for (int64_t number = first; number < last; ++number) {
      int64_t* drawn = out + number * draws.samples;
      if (sample(Row<typename E::Real>(draws, number), number, drawn)) continue;
      std::fill_n(drawn, draws.samples, 0);
      bad = std::min(bad, number);
    }
    return bad;
  };
  if (!replacement && draws.samples > 1) {
    RaceSampler<E> race(draws, seed, threads);
    return each_row([&](auto... row) { return race.sample(row...); });
  }
  TileSampler<E> tiles(draws, seed, threads);
  if (0 < draws.columns && draws.columns <= tiles.kNarrow) {
    const auto narrow = [&](auto... row) { return tiles.sample_narrow(row...); };
    return dispatch([&] {
      if constexpr (!E::kLogits && !E::kDouble) {  // From a bad row on, `narrow` takes over.
        while (first + 4 <= last && tiles.sample_four(draws, first, out + first * draws.samples)) {
          first += 4;
        }
      }
      return each_row(narrow);
    });
  }
  return each_row([&](auto... row) { return tiles.sample(row...); });
}

}  // namespace

Failure multinomial(const Draws& draws, bool replacement, uint64_t seed, int threads,
                    int64_t* out) {
  Failure failure{};
  const int64_t row_work = draws.columns + kWorkADraw * draws.samples;
  // Threads take whole rows, unless sharing each row keeps more of them busy.
  const int across = std::min<int64_t>(threads_for(draws.rows * row_work, threads), draws.rows);
  const int within = threads_for(row_work, threads) > across ? threads_for(row_work, threads) : 1;
  if (draws.rows == 0) return failure;
  with_entry(draws, [&](auto entry) {
    using E = decltype(entry);
    using Wide = Entry<typename E::Real, E::kLogits>;
    std::vector<int64_t> bad(within > 1 ? 1 : across);
    parallel_for(draws.rows, bad.size(), [&](int part, int64_t first, int64_t last) {
      bad[part] = sample_rows<Wide>(draws, replacement, seed, within, first, last, out);
    });
    const int64_t first_bad = *std::min_element(bad.begin(), bad.end());
    if (first_bad < draws.rows) failure = diagnose<E>(draws, first_bad);
  });
  return failure;
}

}  // namespace fleetps
