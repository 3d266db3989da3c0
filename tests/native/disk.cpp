// Tables with rows on disk against their twins in RAM, while the reader's thread and a server's
// threads work, and another thread destroys a table of the same tier.
#include <cstdio>
#include <deque>
#include <set>
#include <thread>

#include "disk/tiered_table.h"
#include "harness.h"

using namespace fleetps;

namespace {

using Plain = SparseTable<RowStore>;

constexpr int64_t kTables = 3, kDim = 13, kIds = 900, kRounds = 25;

template <class Table>
TableParts<Table> parts_of(std::deque<Table>& tables) {
  TableParts<Table> parts;
  for (int64_t t = 0; t < kTables; ++t) parts.push_back({&tables[t], t * kIds, kIds, t * kIds * kDim});
  return parts;
}

std::vector<uint64_t> draw(std::mt19937& random) {
  std::vector<uint64_t> ids;
  for (int64_t t = 0; t < kTables; ++t) {
    std::set<uint64_t> distinct;
    while (distinct.size() < kIds) distinct.insert(random() % 8000);
    ids.insert(ids.end(), distinct.begin(), distinct.end());
  }
  return ids;
}

template <class Table>
std::set<std::pair<uint64_t, std::vector<float>>> take_snapshot(Table& table) {
  const int64_t width = table.snapshot()->width;
  std::set<std::pair<uint64_t, std::vector<float>>> rows;
  std::vector<float> values(width);
  Usage usage;
  for (uint64_t id; table.take_rows(1, {&id, &usage, values.data()});) rows.emplace(id, values);
  table.end_snapshot();
  return rows;
}

int compare(bool tries_direct, bool tries_aio) {
  std::mt19937 random(tries_direct + tries_aio);
  const auto budget = std::make_shared<Budget>();
  budget->limit = 1 << 20;
  std::FILE* file = std::tmpfile();
  const auto tier =
      std::make_shared<DiskTier>(budget, fileno(file), "file", 1 << 30, tries_direct, tries_aio);
  std::fclose(file);
  std::deque<TieredTable> tiered;
  std::deque<Plain> plain;
  for (int64_t t = 0; t < kTables; ++t) {
    const RowFormat format = RowFormat::without_state(kDim, Dtype(t));
    const Admission admission{uint32_t(t), 1, t == 1 ? 4000 : kUnbounded};
    tiered.emplace_back(format, Initializer{false, 1, 0}, admission, nullptr, tier);
    plain.emplace_back(format, Initializer{false, 1, 0}, admission, std::make_shared<Budget>());
  }
  auto doomed = std::make_unique<TieredTable>(plain[0].format(), Initializer{}, Admission{},
                                              nullptr, tier);
  const std::vector<float> gradients(kTables * kIds * kDim, 0.5f);
  doomed->push(Settings{}, draw(random).data(), kIds, gradients.data());
  const Threads threads = start_threads(2);
  Settings settings{};
  std::jthread destroyer;
  for (int round = 0; round < kRounds; ++round) {
    if (round == 8) settings.rule = Rule::adagrad, settings.lr = settings.eps = 0.1;
    if (round == 10) destroyer = std::jthread([&] { doomed.reset(); });
    const std::vector<uint64_t> pushed = draw(random), pulled = draw(random);
    read_ahead(parts_of(tiered), pulled.data());
    for (const auto& outcome :
         push_parts(parts_of(tiered), settings, pushed.data(), gradients.data(), threads)) {
      CHECK(outcome && !outcome->refused);
    }
    push_parts(parts_of(plain), settings, pushed.data(), gradients.data(), threads);
    std::vector<float> found(gradients.size()), wanted(gradients.size());
    read_parts(parts_of(tiered), pulled.data(), 0, false, found.data(), threads);
    read_parts(parts_of(plain), pulled.data(), 0, false, wanted.data(), threads);
    CHECK(found == wanted);
    for (int64_t t = 0; t < kTables; ++t) {
      CHECK(tiered[t].shrink(round, 3, 0) == plain[t].shrink(round, 3, 0));
      if (round == 5) tiered[t].begin_snapshot(), plain[t].begin_snapshot();
      if (round == 20) CHECK(take_snapshot(tiered[t]) == take_snapshot(plain[t]));
      if (round % 8) continue;
      CHECK(tiered[t].scan(0, tiered[t].end(), 2).size() == plain[t].scan(0, INT64_MAX, 2).size());
    }
  }
  CHECK(tier->misses > 10000);
  return kRounds;
}

}  // namespace

int disk() { return compare(true, true) + compare(true, false) + compare(false, false); }
