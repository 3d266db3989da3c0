// A worker's CUDA kernels, on host threads, must give what the CPU's give.
#include <algorithm>
#include <numeric>

#include "cuda/flat.cu"
#include "cuda/rows.cu"
#include "harness.h"

using namespace fleetps;

namespace {

using Floats = std::vector<float>;

std::mt19937 random_integer;

// Small integers, whose sums are exact in any order.
Floats integers(int64_t n) {
  Floats values(n);
  for (float& value : values) value = static_cast<int>(random_integer() % 9) - 4;
  return values;
}

bool agree(const Floats& a, const Floats& b, float tolerance) {
  const auto near = [=](float x, float y) { return std::abs(x - y) <= tolerance; };
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), near);
}

struct Batch {
  int64_t rows, dim;
  std::vector<int32_t> positions, sorted;
  std::vector<int64_t> order;

  Batch(int64_t rows, int64_t dim, std::vector<int32_t> all)
      : rows(rows), dim(dim), positions(all), order(all.size()) {
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return all[a] < all[b]; });
    for (const int64_t place : order) sorted.push_back(all[place]);
  }

  int64_t n() const { return positions.size(); }
  std::vector<char> scratch(int64_t bags) const {
    return std::vector<char>(cuda::sum_scratch_bytes(n(), bags, dim), 0x7f);
  }
};

void compare_gather(const Batch& batch) {
  const int64_t n = batch.n(), dim = batch.dim, outer = n % 2 ? 1 : 2, inner = n / outer;
  Floats rows = integers(batch.rows * dim), wanted(n * dim), found(n * dim, NAN);
  gather({rows.data(), batch.rows, dim}, batch.positions.data(), n, wanted.data());
  cuda::gather({rows.data(), batch.rows, dim}, batch.positions.data(), n, found.data(), nullptr);
  CHECK(found == wanted);

  const Floats wide = integers(outer * (inner + 1) * (dim + 2));
  const StridedRows gradients{wide.data(), outer, inner, (inner + 1) * (dim + 2), dim + 2};
  wanted = found = rows;
  add_gathered({wanted.data(), batch.rows, dim}, batch.positions.data(), gradients);
  cuda::add_gathered({found.data(), batch.rows, dim}, {batch.sorted.data(), batch.order.data()},
                     gradients, batch.scratch(0).data(), nullptr);
  CHECK(found == wanted);
}

void compare_pool(const Batch& batch, int64_t count, bool mean) {
  const int64_t n = batch.n(), dim = batch.dim;
  std::vector<int64_t> offsets(count + 1);  // Some bags are empty, and the last members in none.
  for (int64_t b = 1; b <= count; ++b) offsets[b] = count == 1 ? n : random_integer() % (n + 1);
  std::sort(offsets.begin(), offsets.end());
  const Floats weights = integers(n), gradients = integers(count * (dim + 1));
  const Bags bags{batch.positions.data(), n, offsets.data(), count,
                  mean ? nullptr : weights.data(), mean};
  Floats rows = integers(batch.rows * dim), wanted(count * dim), found(count * dim, NAN);
  pool({rows.data(), batch.rows, dim}, bags, wanted.data());
  cuda::pool({rows.data(), batch.rows, dim}, bags, batch.scratch(count).data(), found.data(),
             nullptr);
  CHECK(agree(found, wanted, mean ? 1e-4 : 0));

  wanted = found = rows;
  add_pooled({wanted.data(), batch.rows, dim}, bags, gradients.data(), dim + 1);
  cuda::add_pooled({found.data(), batch.rows, dim}, bags, {batch.sorted.data(), batch.order.data()},
                   gradients.data(), dim + 1, batch.scratch(count).data(), nullptr);
  CHECK(agree(found, wanted, mean ? 1e-4 : 0));
}

// What the CPU refuses, the GPU must pass over without touching memory that is not its own.
void pass_over_bad_positions() {
  const Batch batch(2, 3, {1, 2, INT32_MAX, INT32_MIN});
  Floats rows(6, 1), out(12, NAN), sums(6);
  cuda::gather({rows.data(), 2, 3}, batch.positions.data(), 4, out.data(), nullptr);
  CHECK(std::accumulate(out.begin(), out.end(), 0.f) == 3);
  const int64_t offsets[] = {-5, 99, 1};
  const Bags bags{batch.positions.data(), 4, offsets, 2, nullptr, false};
  cuda::pool({rows.data(), 2, 3}, bags, batch.scratch(2).data(), out.data(), nullptr);
  cuda::add_pooled({sums.data(), 2, 3}, bags, {batch.sorted.data(), batch.order.data()}, out.data(),
                   3, batch.scratch(2).data(), nullptr);
  CHECK(sums == Floats({0, 0, 0, 1, 1, 1}));
}

// More tensors than one launch takes, of every type, some empty and some of several tiles.
void flatten_and_back() {
  std::vector<std::vector<char>> memory(300);
  std::vector<cuda::Span> spans;
  int64_t total = 0;
  for (auto& bytes : memory) {
    const int64_t t = spans.size(), size = t % 50 == 7 ? 2500 : t % 5 * 3;
    bytes.resize(size * (t % 3 == 2 ? 4 : 2), -1);
    spans.push_back({bytes.data(), size, Dtype(t % 3)});
    total += size;
  }
  const Floats flat = integers(total);
  Floats back(total, NAN);
  std::vector<int32_t> flags(300), wanted(300);
  cuda::unflatten(spans, flat.data(), nullptr);
  cuda::find_edits(spans, flat.data(), flags.data(), nullptr);
  cuda::flatten(spans, back.data(), flags.data(), nullptr);
  CHECK(back == flat && flags == wanted);
  for (const int t : {1, 57, 128, 207, 299}) {
    std::fill(memory[t].end() - 2, memory[t].end(), -1);  // NaN, in each type.
    wanted[t] = 1;
  }
  cuda::flatten(spans, back.data(), flags.data(), nullptr);
  CHECK(flags == wanted);
  flags.assign(300, 0);
  cuda::find_edits(spans, flat.data(), flags.data(), nullptr);
  CHECK(flags == wanted);
  cuda::flatten({}, nullptr, nullptr, nullptr);
}

}  // namespace

int cuda_worker() {
  int cases = 0;
  for (const int64_t dim : {1, 7, 16, 33, 128}) {
    for (const auto& [rows, n] : {std::pair(0, 0), {0, 3}, {40, 16}, {5, 301}}) {
      std::vector<int32_t> positions(n);
      for (int32_t& position : positions) position = int32_t(random_integer() % (rows + 1)) - 1;
      const Batch batch(rows, dim, positions);
      compare_gather(batch);
      compare_pool(batch, n == 3 ? 0 : 9, ++cases % 3 == 0);
    }
  }
  for (const int64_t dim : {1, 7}) {
    const Batch repeated(3, dim, std::vector<int32_t>(100000, 1));
    compare_gather(repeated);
    compare_pool(repeated, dim == 1 ? 1 : 500, false);
  }
  pass_over_bad_positions();
  flatten_and_back();
  return cases + 4;
}
