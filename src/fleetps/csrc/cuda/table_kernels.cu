#include "cuda/table_kernels.h"

#include "cuda/launch.h"

namespace fleetps::cuda {
namespace {

// The initializer makes two values at once, so an odd column's thread has nothing to do.
__device__ void start_pair(Initializer initializer, uint64_t id, float* row, int64_t column,
                           int64_t dim) {
  if (column % 2 == 0) initializer.fill(id, row, Least()(column + 2, dim), column);
}

__global__ void start_each(RowList list, const uint64_t* ids, Initializer initializer, int64_t dim,
                           int64_t width) {
  for_each_entry(list.n, width, [&](int64_t i, int64_t column) {
    if (column < dim && initializer.scale != 0) {
      start_pair(initializer, ids[i], list.rows[i], column, dim);
    } else {
      list.rows[i][column] = 0;
    }
  });
}

__global__ void read_each(RowList list, int64_t offset, int64_t held, int64_t count,
                          const uint64_t* ids, Initializer initializer, float* out) {
  for_each_entry(list.n, count, [&](int64_t i, int64_t column) {
    const float* row = list.rows[i];
    if (!row && ids) {
      start_pair(initializer, ids[i], out + i * count, column, count);
    } else {
      out[i * count + column] = row && column < held ? row[offset + column] : 0;
    }
  });
}

__global__ void write_each(RowList list, int64_t offset, int64_t count, const float* values) {
  for_each_entry(list.n, count, [&](int64_t i, int64_t column) {
    if (float* row = list.rows[i]) row[offset + column] = values[i * count + column];
  });
}

__global__ void widen_each(const float* from, int64_t n, int64_t width, float* to, int64_t wider) {
  for_each_entry(n, wider, [&](int64_t i, int64_t column) {
    to[i * wider + column] = column < width ? from[i * width + column] : 0;
  });
}

__global__ void write_each_finite(float* to, const float* values, int64_t n) {
  for_each_team<1>(n, [&](int64_t at, int) {
    if (is_finite(values[at])) to[at] = values[at];
  });
}

__device__ void refuse(Gradients gradients, int64_t at) {
  gradients.values[at] = NAN;
  set_flag(gradients.overflowed);
}

// `slot(0)` is the weight, and `slot(1)` and up its state. Returns the weight as it is left.
template <class R, class Slot>
__device__ float update_weight(const R& rule, Slot slot, Gradients gradients, int64_t at,
                               bool first) {
  const float before = slot(0);
  State state{};
  if constexpr (R::kSlots > 0) state.a = slot(1);
  if constexpr (R::kSlots > 1) state.b = slot(2);
  if constexpr (R::kSlots > 2) state.c = slot(3);
  float weight = before;
  rule(weight, gradients.values[at], state, first);
  if (!(is_finite(weight) && is_finite(state.a) && is_finite(state.b) && is_finite(state.c))) {
    refuse(gradients, at);
    return before;
  }
  if constexpr (R::kSlots > 0) slot(1) = state.a;
  if constexpr (R::kSlots > 1) slot(2) = state.b;
  if constexpr (R::kSlots > 2) slot(3) = state.c;
  return slot(0) = weight;
}

template <class R>
__global__ void update_sparse(R rule, RowList list, int64_t dim, const uint8_t* is_first,
                              Gradients gradients) {
  for_each_entry(list.n, dim, [&](int64_t i, int64_t column) {
    float* row = list.rows[i];
    const auto slot = [&](int number) -> float& { return row[number * dim + column]; };
    if (row) update_weight(rule, slot, gradients, i * dim + column, is_first[i]);
  });
}

// A warp takes a row. Its weights share their state, so they all move or all stay.
__global__ void update_rowwise(rules::RowwiseAdagrad rule, RowList list, int64_t dim,
                               const uint8_t*, Gradients gradients) {
  for_each_team<kWarp>(list.n, [&](int64_t i, int lane) {
    float* row = list.rows[i];
    const float* g = gradients.values + i * dim;
    const int64_t n = row ? dim : 0;
    float squares = 0, probe = 0;
    for (int64_t c = lane; c < n; c += kWarp) squares += rule.square(row[c], g[c]);
    const float sum = (row ? row[dim] : 0) + team_reduce<kWarp>(squares, Sum()) / dim;
    const float rate = rule.rate(sum);
    for (int64_t c = lane; c < n; c += kWarp) probe += rule.moved(row[c], g[c], rate) * 0;
    const bool moves = is_finite(team_reduce<kWarp>(probe, Sum())) && is_finite(sum);
    __syncwarp();  // Every lane has read the state.
    for (int64_t c = lane; moves && c < n; c += kWarp) row[c] = rule.moved(row[c], g[c], rate);
    if (lane > 0 || !row) return;
    if (moves) {
      row[dim] = sum;
    } else {
      refuse(gradients, i * dim);
    }
  });
}

template <class R>
__global__ void update_dense(R rule, DenseRun run, bool first, Gradients gradients) {
  for_each_team<1>(run.n, [&](int64_t at, int) {
    const auto slot = [&](int number) -> float& { return run.columns[number][at]; };
    const float before = slot(0), after = update_weight(rule, slot, gradients, at, first);
    const float ahead = after + run.lookahead * (after - before);
    if (run.ahead) run.ahead[at] = is_finite(ahead) ? ahead : after;
  });
}

struct Load {
  template <class R>
  void operator()(R) const {
    load(update_sparse<R>), load(update_dense<R>);
  }
};

struct UpdateRows {
  RowList list;
  int64_t dim;
  const uint8_t* is_first;
  Gradients gradients;
  void* stream;

  template <class R>
  void operator()(R rule) const {
    launch(update_sparse<R>, list.n * dim, kBlock, stream, rule, list, dim, is_first, gradients);
  }
  void operator()(rules::RowwiseAdagrad rule) const {
    launch(update_rowwise, list.n * kWarp, kBlock, stream, rule, list, dim, is_first, gradients);
  }
};

}  // namespace

void load_table_kernels() {
  load(start_each), load(read_each), load(write_each), load(widen_each);
  load(write_each_finite), load(update_rowwise);
  for (const Settings& settings : settings_of_every_kernel()) with_rule(settings, 1, false, Load());
}

void start_rows(RowList list, const uint64_t* ids, Initializer initializer, int64_t dim,
                int64_t width, void* stream) {
  launch(start_each, list.n * width, kBlock, stream, list, ids, initializer, dim, width);
}

void read_rows(RowList list, int64_t offset, int64_t held, int64_t count, const uint64_t* ids,
               Initializer initializer, float* out, void* stream) {
  launch(read_each, list.n * count, kBlock, stream, list, offset, held, count, ids, initializer,
         out);
}

void write_rows(RowList list, int64_t offset, int64_t count, const float* values, void* stream) {
  launch(write_each, list.n * count, kBlock, stream, list, offset, count, values);
}

void widen_rows(const float* from, int64_t n, int64_t width, float* to, int64_t wider,
                void* stream) {
  launch(widen_each, n * wider, kBlock, stream, from, n, width, to, wider);
}

void update_rows(const Settings& settings, int64_t step, RowList list, int64_t dim,
                 const uint8_t* is_first, Gradients gradients, void* stream) {
  with_row_rule(settings, step, UpdateRows{list, dim, is_first, gradients, stream});
}

void update_run(const Settings& settings, int64_t step, DenseRun run, Gradients gradients,
                void* stream) {
  with_rule(settings, step, false, [&](auto rule) {
    launch(update_dense<decltype(rule)>, run.n, kBlock, stream, rule, run, step == 1, gradients);
  });
}

void write_finite(float* to, const float* values, int64_t n, void* stream) {
  launch(write_each_finite, n, kBlock, stream, to, values, n);
}

}  // namespace fleetps::cuda
