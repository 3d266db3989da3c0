// The ids of a batch's lookups as a Python object, made in one call. `fleetps.ops` checks types and
// sizes first.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <vector>

#include "binding/arrays.h"
#include "binding/casters.h"
#include "cpu/batch_ids.h"

namespace py = pybind11;

namespace fleetps {
namespace {

// `fleetps.ops.ids` makes the tuple.
IdMatrix as_matrix(py::handle described) {
  const auto at = [&](int i) { return PyLong_AsLongLong(PyTuple_GET_ITEM(described.ptr(), i)); };
  return {reinterpret_cast<const uint64_t*>(at(0)), at(1), at(2), at(3), at(4)};
}

template <class T, class Stored>
Array<T> view_of(py::handle owner, const Stored* data, int64_t n) {
  return Array<T>(n, reinterpret_cast<const T*>(data), owner);
}

}  // namespace

void bind_batch_ids(py::module_& m) {
  py::class_<BatchIds>(m, "BatchIds")
      .def(py::init([](const py::list& lookups, const std::vector<int64_t>& each,
                       const std::vector<std::array<int64_t, 3>>& given) {
        require(!given.empty() && given.size() == each.size(), "not one span for each table");
        std::vector<BatchIds::Span> spans;
        const int64_t shards = given[0][2];
        for (const auto& [first, count, total] : given) {
          require(total == shards && 0 <= first && 0 < count && count <= shards - first,
                  "a table must lie on at least 1 of the shards");
          spans.push_back({first, count});
        }
        std::vector<IdMatrix> matrices;
        for (const py::handle lookup : lookups) matrices.push_back(as_matrix(lookup));
        py::gil_scoped_release released;
        return new BatchIds(matrices, each, spans, shards);
      }))
      .def("arrays", [](py::handle self) {
        const BatchIds& batch = self.cast<const BatchIds&>();
        const py::capsule owner(new BatchIds::Shared(batch.arrays), [](void* shared) {
          delete static_cast<BatchIds::Shared*>(shared);
        });
        const BatchIds::Arrays& arrays = *batch.arrays;
        return py::make_tuple(view_of<int64_t>(owner, arrays.ids.get(), batch.distinct()),
                              view_of<int32_t>(owner, arrays.positions.get(), batch.size()),
                              view_of<int64_t>(owner, arrays.counts.data(), arrays.counts.size()));
      })
      .def("match", [](const BatchIds& batch, int64_t table, py::handle ids) {
        return batch.match(table, as_matrix(ids));
      })
      .def("locate", [](const BatchIds& batch, int64_t table, py::handle ids, Address out) {
        const IdMatrix matrix = as_matrix(ids);
        py::gil_scoped_release released;
        return batch.locate(table, matrix, out);
      });
  m.def("are_below", [](py::handle ids, uint64_t size) { return are_below(as_matrix(ids), size); });
}

}  // namespace fleetps
