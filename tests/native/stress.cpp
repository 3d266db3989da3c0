// Many threads use the kernels and the sampler at once, on shared input, each with a table of its
// own, as a worker's threads and embedded servers do.
#include <atomic>
#include <deque>
#include <map>
#include <thread>

#include "cpu/batch_ids.h"
#include "cpu/dense.h"
#include "cpu/ids.h"
#include "cpu/multinomial.h"
#include "cpu/row_store.h"
#include "cpu/rows.h"
#include "cpu/update.h"
#include "harness.h"
#include "table_parts.h"

using namespace fleetps;

namespace {

constexpr int kThreads = 6, kStressRounds = 12;

// A server's threads share the tables of a message, or the rows of its one table.
void share_tables(const std::vector<uint64_t>& all_ids, int64_t count) {
  constexpr int64_t kDim = 16, kIds = 2000;
  const Threads threads = start_threads(3);
  const auto budget = std::make_shared<Budget>();
  std::deque<SparseTable<RowStore>> tables;
  for (int64_t t = 0; t < count; ++t) {
    tables.emplace_back(kDim, Initializer{false, 0, 0}, Admission{}, budget);
  }
  std::map<std::pair<int64_t, uint64_t>, float> oracle;
  for (int round = 0; round < 3; ++round) {
    std::vector<IdMatrix> lookups;
    for (int64_t t = 0; t < 2 * count; ++t) lookups.push_back({&all_ids[t + round], 2, kIds, 1, 3});
    const BatchIds batch(lookups, std::vector<int64_t>(count, 2),
                         std::vector<BatchIds::Span>(count, {0, 1}), 1);
    TableParts<SparseTable<RowStore>> parts;
    for (int64_t t = 0, first = 0; t < count; first += batch.arrays->counts[t++]) {
      CHECK(batch.match(t, lookups[2 * t + 1]) == 2 * t + 1);
      parts.push_back({&tables[t], first, batch.arrays->counts[t], first * kDim});
    }
    const uint64_t* ids = batch.arrays->ids.get();
    std::vector<float> ones(count_floats(parts), 1), rows(ones.size());
    for (const auto& pushed : push_parts(parts, Settings{}, ids, ones.data(), threads)) {
      CHECK(pushed && !pushed->refused);
    }
    read_parts(parts, ids, 0, false, rows.data(), threads);
    for (int64_t t = 0; t < count; ++t) {
      for (int64_t i = parts[t].first_id; i < parts[t].first_id + parts[t].ids; ++i) {
        const std::pair row(t, ids[i]);
        CHECK(rows[i * kDim] == ++oracle[row]);
      }
    }
    int64_t bounds[] = {0, count_floats(parts)}, steps = 0;
    const bool active = true;
    std::vector<float> dense(ones.size());
    const DensePush push{1, bounds, &steps, &active, ones.data(), nullptr, 0};
    CHECK(apply_push(Settings{}, push, dense.data(), dense.size(), threads).empty());
    CHECK(dense == ones);
  }
}

// Through growth, widening and erasure, against a map. The values are integers, so sums are exact.
void train_table(const std::vector<uint64_t>& all_ids, int64_t dim, int seed) {
  std::mt19937 random(seed);
  SparseTable<RowStore> table(dim, {false, 0, 0});
  std::map<uint64_t, float> oracle;
  for (int round = 0; round < kStressRounds; ++round) {
    const int64_t n = round == 3 ? 0 : random() % 3000;
    const uint64_t* ids = &all_ids[random() % (all_ids.size() - n)];
    std::vector<int32_t> slots(3 * n + 1), positions(n), located(n);
    std::vector<uint64_t> distinct(n);
    int64_t counts[3];
    const BatchIndex index{slots.data(), 3 * n + 1, distinct.data()};
    const int64_t rows = unique(ids, n, 3, index, positions.data(), counts);
    locate(index, rows, ids, n, located.data());
    CHECK(located == positions);

    std::vector<float> pulled(rows * dim), out(n * dim), sums(rows * dim), ones(n * dim, 1),
        bag(dim);
    table.read(distinct.data(), rows, 0, false, pulled.data());
    gather({pulled.data(), rows, dim}, positions.data(), n, out.data());
    double total = 0;
    for (int64_t i = 0; i < n; ++i) {
      CHECK(out[i * dim + dim - 1] == oracle[ids[i]]);
      total += oracle[ids[i]];
    }
    const int64_t offsets[] = {0, n};
    const Bags bags{positions.data(), n, offsets, 1, nullptr, false};
    pool({pulled.data(), rows, dim}, bags, bag.data());
    CHECK(bag[0] == total);

    add_gathered({sums.data(), rows, dim}, positions.data(), {ones.data(), 1, n, 0, dim});
    add_pooled({sums.data(), rows, dim}, bags, ones.data(), dim);
    CHECK(finite_prefix(sums.data(), rows * dim) == rows * dim);
    CHECK(!table.push(Settings{}, distinct.data(), rows, sums.data()).overflowed);
    for (int64_t i = 0; i < n; ++i) oracle[ids[i]] += 2;

    Settings still{};  // Each rule moves its state, and at this rate no weight.
    still.rule = Rule(1 + round % 5), still.eps = 1, still.momentum = 0.5, still.amsgrad = true;
    CHECK(!table.push(still, distinct.data(), rows, sums.data()).overflowed);
    std::vector<float> dense((1 + kMaxSlots) * sums.size());
    CHECK(!update_dense(still, 1, dense.data(), sums.size(), sums.data(), sums.size()));

    CHECK(table.directory.erase(distinct.data(), rows / 3) == rows / 3);
    for (int64_t i = 0; i < rows / 3; ++i) oracle.erase(distinct[i]);
    CHECK(table.directory.scan(0, table.directory.end()).size() == oracle.size());
  }
}

void sample(const Draws& draws, int threads) {
  for (const bool replacement : {true, false}) {
    std::vector<int64_t> alone(draws.rows * draws.samples), shared(alone.size());
    const bool failed = multinomial(draws, replacement, threads, 1, alone.data()).failed;
    CHECK(multinomial(draws, replacement, threads, threads, shared.data()).failed == failed);
    CHECK(shared == alone);
  }
}

thread_local int team_size = 1, team_member = 0;

}  // namespace

// The OpenMP calls that the kernels make, over threads whose ordering ThreadSanitizer can see.
extern "C" int omp_get_num_threads() { return team_size; }
extern "C" int omp_get_thread_num() { return team_member; }
extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned, unsigned) {
  constexpr int size = 3;
  std::vector<std::jthread> team;
  for (int member = 0; member < size; ++member) {
    team.emplace_back([=] { team_size = size, team_member = member, body(data); });
  }
}

int stress() {
  std::mt19937_64 random(0);
  std::vector<uint64_t> ids(20000);
  for (uint64_t& id : ids) id = (random() % 8000) * 0x9e3779b97f4a7c15ULL;
  std::vector<Rows> inputs;
  inputs.reserve(32);
  for (int kind = 0; kind < 8; ++kind) {
    inputs.emplace_back(Dtype(kind / 2), kind % 2, 1, 100001, 300);
    inputs.emplace_back(Dtype(kind / 2), kind % 2, 1200, 17 + 16 * kind, 2);
    inputs.back().set(700, 3, NAN);
  }
  for (const int64_t tables : {1, 5}) share_tables(ids, tables);
  std::atomic<int> cases{0};
  {
    std::vector<std::jthread> threads;
    for (int t = 0; t < kThreads; ++t) {
      threads.emplace_back([&, t] {
        const int64_t dims[kThreads] = {1, 7, 8, 16, 33, 128};
        train_table(ids, dims[t], t);
        for (size_t i = t % 3; i < inputs.size(); i += 3, ++cases)
          sample(inputs[i].draws, 2 + t / 3);
      });
    }
  }
  return cases;
}
