// The server's tables, over numpy arrays. Those come off the wire, so every size is checked here.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <vector>

#include "cpu/ids.h"
#include "cpu/rows.h"
#include "cpu/sparse_table.h"
#include "cpu/update.h"

namespace py = pybind11;
using namespace py::literals;

namespace fleetps {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;
using Ids = Array<int64_t>;

constexpr int64_t kMaxDim = 1 << 16;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

const uint64_t* bits(const Ids& ids) { return reinterpret_cast<const uint64_t*>(ids.data()); }

void check_column(int column) { require(0 <= column && column <= kMaxSlots, "no such column"); }

void check_rows(const SparseTable& table, const Ids& ids, const Array<float>& values) {
  require(values.size() == ids.size() * table.dim(), "the values are not one row for each id");
}

// Advances and updates each active parameter, and returns those in which a weight overflowed.
// `ahead` gets every weight, moved on by `lookahead` times its update.
std::vector<int64_t> push_dense(const Settings& settings, Array<float> columns,
                                const Array<int64_t>& bounds, Array<int64_t> steps,
                                const Array<bool>& active, const Array<float>& gradients,
                                std::optional<Array<float>> ahead, float lookahead) {
  const int64_t count = active.size(), *edge = bounds.data();
  require(columns.ndim() == 2 && columns.shape(0) > slots_of(settings), "too few state columns");
  const int64_t stride = columns.shape(1);
  require(steps.size() == count && bounds.size() == count + 1, "not one flag for each parameter");
  require(edge[0] >= 0 && edge[count] <= stride && std::is_sorted(edge, edge + count + 1),
          "the parameters do not lie in the table");
  int64_t expected = 0;
  for (int64_t p = 0; p < count; ++p) expected += active.data()[p] ? edge[p + 1] - edge[p] : 0;
  require(gradients.size() == expected, "the gradients do not match the flagged parameters");
  require(!ahead || ahead->size() == stride, "no room for the weights ahead");

  float* weights = columns.mutable_data();
  int64_t* step = steps.mutable_data();
  const float* g = gradients.data();
  float* out = ahead ? ahead->mutable_data() : nullptr;
  py::gil_scoped_release released;
  std::vector<int64_t> overflowed;
  for (int64_t p = 0; p < count; ++p) {
    const int64_t n = edge[p + 1] - edge[p];
    const LookAhead look{out ? out + edge[p] : nullptr, lookahead};
    if (!active.data()[p]) {
      if (out) std::copy_n(weights + edge[p], n, look.out);
      continue;
    }
    if (update_dense(settings, ++step[p], weights + edge[p], stride, g, n, look)) {
      overflowed.push_back(p);
    }
    g += n;
  }
  return overflowed;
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

void bind_settings(py::module_& m) {
  py::enum_<Rule>(m, "Rule")
      .value("add", Rule::add)
      .value("sgd", Rule::sgd)
      .value("adagrad", Rule::adagrad)
      .value("rmsprop", Rule::rmsprop)
      .value("adam", Rule::adam);
  py::class_<Settings>(m, "Settings")
      .def(py::init<Rule, double, double, double, double, double, double, double, double, double,
                    double, bool, bool, bool, bool, bool>(),
           "rule"_a, py::kw_only(), "lr"_a = 0., "weight_decay"_a = 0., "eps"_a = 0.,
           "momentum"_a = 0., "dampening"_a = 0., "alpha"_a = 0., "beta1"_a = 0., "beta2"_a = 0.,
           "lr_decay"_a = 0., "initial_accumulator_value"_a = 0., "maximize"_a = false,
           "nesterov"_a = false, "centered"_a = false, "amsgrad"_a = false,
           "decoupled_weight_decay"_a = false)
      .def_property_readonly("slots", &slots_of);
}

void bind_sparse_table(py::module_& m) {
  py::class_<SparseTable>(m, "SparseTable")
      .def(py::init([](int64_t dim, bool normal, float scale, uint64_t seed) {
             require(1 <= dim && dim <= kMaxDim, "dim is out of range");
             require(std::isfinite(scale * 8), "the initial values would not be finite");
             return SparseTable(dim, {normal, scale, seed});
           }),
           "dim"_a, "normal"_a = false, "scale"_a = 0., "seed"_a = 0)
      .def("__len__", &SparseTable::size)
      .def_property_readonly("dim", &SparseTable::dim)
      .def_property_readonly("end", &SparseTable::end)
      .def_readwrite("step", &SparseTable::step)
      .def("reserve", [](SparseTable& table, int slots) {
        check_column(slots);
        py::gil_scoped_release released;
        table.reserve(slots);
      })
      .def("read", [](const SparseTable& table, const Ids& ids, int column, bool unknown_as_zeros) {
        check_column(column);
        Array<float> rows({ids.size(), table.dim()});
        float* out = rows.mutable_data();
        {
          py::gil_scoped_release released;
          table.read(bits(ids), ids.size(), column, unknown_as_zeros, out);
        }
        return rows;
      })
      .def("write", [](SparseTable& table, const Ids& ids, int column, const Array<float>& values) {
        check_column(column);
        check_rows(table, ids, values);
        py::gil_scoped_release released;
        table.write(bits(ids), ids.size(), column, values.data());
      })
      .def("push", [](SparseTable& table, const Settings& settings, const Ids& ids,
                      const Array<float>& gradients) {
        check_rows(table, ids, gradients);
        py::gil_scoped_release released;
        return table.push(settings, bits(ids), ids.size(), gradients.data());
      })
      .def("erase", [](SparseTable& table, const Ids& ids) {
        py::gil_scoped_release released;
        return table.erase(bits(ids), ids.size());
      })
      .def("scan", [](const SparseTable& table, int64_t first, int64_t last) {
        const std::vector<uint64_t> ids = table.scan(first, last);
        return Ids(ids.size(), reinterpret_cast<const int64_t*>(ids.data()));
      });
}

}  // namespace

void bind_tables(py::module_& m) {
  m.attr("MAX_DIM") = kMaxDim;
  m.attr("MAX_SLOTS") = kMaxSlots;
  bind_settings(m);
  bind_sparse_table(m);
  // No conversion of what is updated in place: the update would go to a copy.
  m.def("push_dense", &push_dense, "settings"_a, "columns"_a.noconvert(), "bounds"_a,
        "steps"_a.noconvert(), "active"_a, "gradients"_a, "ahead"_a.noconvert() = py::none(),
        "lookahead"_a = 0.f);
  m.def("sum_rows", &sum_rows);
}

}  // namespace fleetps
