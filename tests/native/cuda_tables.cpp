// Tables in a GPU's memory, with their kernels on host threads, must follow the CPU's.
#define FLEETPS_PIECE_ROWS 24

#include <numeric>

#include "cpu/row_store.h"
#include "cpu/update.h"
#include "cuda/device.cpp"
#include "cuda/device_columns.cpp"
#include "cuda/device_rows.cpp"
#include "cuda/table_kernels.cu"
#include "harness.h"
#include "sparse_table.h"

using namespace fleetps;

namespace {

using Floats = std::vector<float>;
using Ids = std::vector<uint64_t>;
using OnDevice = SparseTable<cuda::DeviceRows>;

std::mt19937 random_number;

Floats noise(int64_t n) {
  Floats values(n);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random_number);
  return values;
}

Ids run_of_ids(uint64_t first, int64_t n) {
  Ids ids(n);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

bool agree(const Floats& a, const Floats& b) {
  const auto near = [](float x, float y) { return std::abs(x - y) <= 1e-5 * (1 + std::abs(y)); };
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), near);
}

template <class Table>
Floats read(const Table& table, const Ids& ids, int column = 0) {
  Floats rows(ids.size() * table.dim(), NAN);
  table.read(ids.data(), ids.size(), column, false, rows.data());
  return rows;
}

template <class Table>
Floats dump(const Table& table) {
  const auto numbers = table.directory.scan(0, table.directory.end());
  Floats rows(numbers.size() * table.width(), NAN);
  table.dump(numbers, table.width(),
             {Ids(numbers.size()).data(), std::vector<Usage>(numbers.size()).data(), rows.data()});
  return rows;
}

Settings adam_settings() {
  const std::vector<Settings> all = settings_of_every_kernel();
  return *std::find_if(all.begin(), all.end(), [](auto s) { return s.rule == Rule::adam; });
}

void compare_sparse(std::shared_ptr<cuda::Device> device, const Settings& settings, int64_t dim) {
  const Initializer initializer{dim % 3 == 1, dim == 16 ? 0.f : 0.5f, 7};
  const Admission admission{0, dim == 33 ? 0.8 : 1, 35};  // Some ids get no row, and some lose it.
  SparseTable<RowStore> wanted(dim, initializer, admission);
  OnDevice found(dim, initializer, admission, std::make_shared<Budget>(), device);
  const Ids some = run_of_ids(0, 5), all = run_of_ids(0, 45);
  const Floats pretrained = noise(5 * dim);  // The first push must widen these.
  wanted.write(some.data(), 5, 0, dim, pretrained.data());
  found.write(some.data(), 5, 0, dim, pretrained.data());
  for (const Ids& ids : {run_of_ids(3, 30), Ids(), run_of_ids(20, 20)}) {
    Floats gradients = noise(ids.size() * dim);
    if (ids.size() == 30) gradients[dim] = gradients[27 * dim - 1] = INFINITY;
    const auto overflowed =
        wanted.push(settings, ids.data(), ids.size(), gradients.data()).overflowed;
    CHECK(overflowed.has_value() == (ids.size() == 30));
    CHECK(found.push(settings, ids.data(), ids.size(), gradients.data()).overflowed == overflowed);
  }
  CHECK(agree(dump(found), dump(wanted)));
  CHECK(agree(read(found, all), read(wanted, all)));
  CHECK(agree(read(found, run_of_ids(38, 4), 1), read(wanted, run_of_ids(38, 4), 1)));
}

void compare_dense(std::shared_ptr<cuda::Device> device, const Settings& settings) {
  constexpr int64_t kSize = 700, bounds[] = {0, 7, 7, 40, 500, kSize};
  Floats wanted = noise(kSize), found(kSize), ahead(kSize), wanted_ahead(kSize);
  cuda::DeviceColumns columns(device, kSize);
  columns.write(0, 0, kSize, wanted.data());
  wanted.resize((1 + kMaxSlots) * kSize);
  int64_t steps[5] = {}, wanted_steps[5] = {};
  for (const bool skips : {true, false}) {
    const bool active[] = {true, true, !skips, true, true};
    Floats gradients = noise(kSize);
    gradients[7] = INFINITY;
    std::vector<int64_t> overflowed;
    std::copy_n(wanted.begin(), kSize, wanted_ahead.begin());
    const float* g = gradients.data();
    for (int p = 0; p < 5; g += active[p] * (bounds[p + 1] - bounds[p]), ++p) {
      if (active[p] && update_dense(settings, ++wanted_steps[p], &wanted[bounds[p]], kSize, g,
                                    bounds[p + 1] - bounds[p], {&wanted_ahead[bounds[p]], 2})) {
        overflowed.push_back(p);
      }
    }
    const DensePush push{5, bounds, steps, active, gradients.data(), ahead.data(), 2};
    CHECK(columns.push(settings, push) == overflowed && overflowed.size() == 1);
    CHECK(agree(ahead, wanted_ahead) && std::equal(steps, steps + 5, wanted_steps));
  }
  const float edit[] = {NAN, 3};
  columns.write(0, 8, 2, edit);
  wanted[9] = 3;
  for (int column = 0; column <= kMaxSlots; ++column) {
    columns.read(column, 0, kSize, found.data());
    CHECK(agree(found, {&wanted[column * kSize], &wanted[column * kSize] + kSize}));
  }
}

template <class F>
bool runs_out(F f) {
  try {
    return f(), false;
  } catch (const std::bad_alloc&) {
    return true;
  }
}

void run_out_of_memory(std::shared_ptr<cuda::Device> device) {
  constexpr int64_t kDim = 1 << 16, kChunkRows = 8;
  const Settings add{}, adam = adam_settings();
  OnDevice table(kDim, {false, 0, 0}, {}, std::make_shared<Budget>(), device);
  cuda::DeviceColumns columns(device, 10);
  host::memory.limit = host::memory.used + kChunkRows * kDim * sizeof(float) + 512;
  const Ids ids = run_of_ids(0, kChunkRows + 2);
  Floats ones(ids.size() * kDim, 1), wanted = ones;
  CHECK(table.push(add, ids.data(), ids.size(), ones.data()).refused == 2);
  CHECK(runs_out([&] { table.push(adam, ids.data(), 1, ones.data()); }));
  std::fill(wanted.begin() + kChunkRows * kDim, wanted.end(), 0);
  CHECK(read(table, ids) == wanted && table.width() == kDim && table.directory.step == 1);

  int64_t step = 0;
  const int64_t bounds[] = {0, 10};
  const bool active = true;
  const DensePush push{1, bounds, &step, &active, ones.data(), nullptr, 0};
  CHECK(runs_out([&] { columns.push(adam, push); }) && step == 0);

  host::memory.limit = -1;
  CHECK(columns.push(adam, push).empty() && step == 1);
  CHECK(table.push(add, &ids[kChunkRows], 2, ones.data()).refused == 0);
  CHECK(read(table, ids) == ones);
}

// The two widths' chunks end at different rows.
void fill_pages_and_widen(std::shared_ptr<cuda::Device> device) {
  constexpr int64_t kDim = 4097, kRows = 130, kPage = cuda::Device::kPageBytes;
  const size_t before = host::memory.used;
  OnDevice table(kDim, {false, 0, 0}, {}, std::make_shared<Budget>(), device);
  const Ids ids = run_of_ids(0, kRows);
  const Floats rows = noise(kRows * kDim);
  table.write(ids.data(), 100, 0, kDim, rows.data());
  CHECK(host::memory.used - before == kPage);
  table.reserve(kDim);
  table.write(&ids[100], kRows - 100, 0, kDim, &rows[100 * kDim]);
  CHECK(read(table, ids) == rows && host::memory.used - before == 3 * kPage);
  CHECK(cuda::DeviceRows::bytes_for(kRows, {kDim, 2 * kDim}) == 3 * kPage);
}

// A table makes few allocations however large it grows, and still fills the device's last page.
void grow_in_blocks(std::shared_ptr<cuda::Device> device) {
  constexpr int64_t kPages = 101, kPage = cuda::Device::kPageBytes;
  const size_t before = host::memory.count_allocations();
  cuda::DeviceRows rows(RowFormat::without_state(1 << 10), {false, 0, 0}, device);
  host::memory.limit = host::memory.used + kPages * kPage;
  int64_t capacity = 0;
  while (!runs_out([&] { capacity = rows.grow(); })) continue;
  CHECK(capacity == kPages * 512 && host::memory.count_allocations() - before < kPages / 3);
  host::memory.limit = -1;
}

// An embedded server's thread works while its worker captures a graph.
void work_during_a_capture(std::shared_ptr<cuda::Device> device) {
  const size_t before = host::memory.used;
  host_is_capturing = true;
  compare_dense(device, adam_settings());
  compare_sparse(device, adam_settings(), 7);
  CHECK(host::memory.used == before && host::capture_forbids());
  host_is_capturing = false;
}

}  // namespace

int cuda_tables() {
  host::devices = 2;
  auto device = std::make_shared<cuda::Device>(1);
  const int64_t dims[] = {1, 7, 16, 33, 128};
  int cases = 0;
  for (const Settings& settings : settings_of_every_kernel()) {
    cudaSetDevice(0);  // Each call must choose its device itself.
    compare_dense(device, settings);
    for (int i = 0; i < (settings.rule == Rule::rowwise_adagrad ? 5 : 1); ++i) {
      cudaSetDevice(0);
      compare_sparse(device, settings, dims[cases++ % 5]);
    }
  }
  fill_pages_and_widen(device);
  run_out_of_memory(device);
  grow_in_blocks(device);
  work_during_a_capture(device);
  device.reset();
  CHECK(host::memory.used == 0 && host::pinned.used == 0);
  return cases;
}
