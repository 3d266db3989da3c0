#include "cpu/dense.h"

#include <algorithm>

#include "cpu/update.h"

namespace fleetps {
namespace {

// A multiple of any vector's width, so that a weight is rounded alike however the work is shared.
constexpr int64_t kPieceFloats = 1 << 15;

struct Piece {
  int64_t parameter, start, size;
  const float* gradients;
  bool has_overflowed;
};

}  // namespace

std::vector<int64_t> apply_push(const Settings& settings, const DensePush& push, float* columns,
                                int64_t stride, const Threads& threads) {
  const float* g = push.gradients;
  std::vector<Piece> pieces;
  for (int64_t p = 0; p < push.count; ++p) {
    const int64_t start = push.bounds[p], n = push.bounds[p + 1] - start;
    if (!push.active[p]) {
      if (push.ahead) std::copy_n(columns + start, n, push.ahead + start);
      continue;
    }
    for (int64_t at = 0; at < n; at += kPieceFloats) {
      pieces.push_back({p, start + at, std::min(kPieceFloats, n - at), g + at, false});
    }
    g += n;
  }
  for (int64_t p = 0; p < push.count; ++p) push.steps[p] += push.active[p];
  threads.run(pieces.size(), g - push.gradients, [&](int64_t i) {
    auto& [p, start, n, gradients, has_overflowed] = pieces[i];
    const LookAhead look{push.ahead ? push.ahead + start : nullptr, push.lookahead};
    has_overflowed =
        update_dense(settings, push.steps[p], columns + start, stride, gradients, n, look);
  });
  std::vector<int64_t> overflowed;
  for (const Piece& piece : pieces) {
    if (piece.has_overflowed) overflowed.push_back(piece.parameter);
  }
  overflowed.erase(std::unique(overflowed.begin(), overflowed.end()), overflowed.end());
  return overflowed;
}

}  // namespace fleetps
