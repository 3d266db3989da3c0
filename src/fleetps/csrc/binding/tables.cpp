// The server's tables and update rules, over numpy arrays.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <vector>

#include "binding/arrays.h"
#include "binding/dense_arrays.h"
#include "binding/table_class.h"
#include "cpu/dense.h"
#include "cpu/ids.h"
#include "cpu/row_store.h"
#include "cpu/rows.h"

namespace py = pybind11;
using namespace py::literals;

namespace fleetps {
namespace {

std::vector<int64_t> push_dense(const Settings& settings, Array<float> columns,
                                const Array<int64_t>& bounds, Array<int64_t> steps,
                                const Array<bool>& active, const Array<float>& gradients,
                                std::optional<Array<float>> ahead, float lookahead,
                                const Threads* threads) {
  require(columns.ndim() == 2 && columns.shape(0) > slots_of(settings), "too few state columns");
  const int64_t stride = columns.shape(1);
  const DensePush push = checked_push(stride, bounds, steps, active, gradients, ahead, lookahead);
  float* weights = columns.mutable_data();
  py::gil_scoped_release released;
  return apply_push(settings, push, weights, stride, threads ? *threads : Threads());
}

// The distinct ids, and the sum of each one's rows.
std::pair<Ids, Array<float>> sum_rows(const Ids& ids, const Array<float>& rows, int64_t dim) {
  const int64_t n = ids.size();
  require(1 <= dim && dim <= kMaxDim && rows.size() == n * dim, "not one row for each id");
  require(n <= 1 << 29, "too many ids in one round");
  std::vector<int32_t> slots(3 * n + 1), positions(n);
  std::vector<uint64_t> distinct(n);
  int64_t count;
  unique(bits(ids), n, 1, {slots.data(), 3 * n + 1, distinct.data()}, positions.data(), &count);
  Array<float> sums({count, dim});
  std::fill_n(sums.mutable_data(), count * dim, 0.0f);
  add_gathered({sums.mutable_data(), count, dim}, positions.data(), {rows.data(), 1, n, 0, dim});
  return {Ids(count, reinterpret_cast<const int64_t*>(distinct.data())), sums};
}

Ids hashes_of(const Array<uint8_t>& rows) {
  require(rows.ndim() == 2, "the rows are no matrix");
  Ids hashes(rows.shape(0));
  uint64_t* out = reinterpret_cast<uint64_t*>(hashes.mutable_data());
  {
    py::gil_scoped_release released;
    hash_rows(rows.data(), rows.shape(0), rows.shape(1), out);
  }
  return hashes;
}

void bind_settings(py::module_& m) {
  py::enum_<Rule> rules(m, "Rule");
#define X(name) rules.value(#name, Rule::name);
  FOR_EACH_RULE(X)
#undef X
#define NUMBER_TYPE(name, typical) , double
#define FLAG_TYPE(name) , bool
#define NUMBER(name, typical) , py::arg(#name) = 0.
#define FLAG(name) , py::arg(#name) = false
  py::class_<Settings>(m, "Settings")
      .def(py::init<Rule FOR_EACH_NUMBER(NUMBER_TYPE) FOR_EACH_FLAG(FLAG_TYPE)>(), "rule"_a,
           py::kw_only() FOR_EACH_NUMBER(NUMBER) FOR_EACH_FLAG(FLAG))
      .def_readonly("rule", &Settings::rule)
      .def_property_readonly("slots", &slots_of);
#undef NUMBER_TYPE
#undef FLAG_TYPE
#undef NUMBER
#undef FLAG
  m.def("settings_of_every_kernel", [] {
    py::list found;
    for (const Settings& settings : settings_of_every_kernel()) found.append(settings);
    return found;
  });
}

}  // namespace

void bind_tables(py::module_& m) {
  m.attr("MAX_DIM") = kMaxDim;
  m.attr("MAX_SLOTS") = kMaxSlots;
  bind_settings(m);
  m.attr("MAX_ADMISSION_COUNT") = WaitingList::kMaxThreshold;
  m.attr("TABLE_PARTS") = Directory::kParts;
  py::class_<Budget, std::shared_ptr<Budget>>(m, "Budget")
      .def(py::init<>())
      .def_readwrite("limit", &Budget::limit)
      .def_property_readonly("used", [](const Budget& budget) { return budget.used.load(); });
  py::class_<Threads>(m, "Threads").def(py::init(&start_threads));
  bind_sparse_table<SparseTable<RowStore>>(m, "SparseTable");
  // No conversion of what is updated in place: the update would go to a copy.
  m.def("push_dense", &push_dense, "settings"_a, "columns"_a.noconvert(), "bounds"_a,
        "steps"_a.noconvert(), "active"_a, "gradients"_a, "ahead"_a.noconvert() = py::none(),
        "lookahead"_a = 0.f, "threads"_a = py::none());
  m.def("sum_rows", &sum_rows);
  m.def("hash_rows", &hashes_of);
}

}  // namespace fleetps
