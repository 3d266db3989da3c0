// The disk tier, and the tables that use it.
#include <pybind11/pybind11.h>

#include <exception>
#include <memory>
#include <string>

#include "binding/table_class.h"
#include "disk/tiered_table.h"

namespace fleetps {

void bind_disk_tier(pybind11::module_& m) {
  namespace py = pybind11;
  using namespace py::literals;
  static py::handle error_class = PyExc_RuntimeError;
  m.def("raise_disk_errors_as", [](py::type kind) { error_class = kind.release(); });
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const DiskError& error) {
      PyErr_SetString(error_class.ptr(), error.what());
    }
  });
  m.attr("DISK_ENTRY_BYTES") = DiskIndex::kEntryBytes;
  m.attr("BYTES_SAVED_ON_DISK") = Directory::kRowOverheadBytes - RowLog::kCopyOverheadBytes;
  py::class_<DiskTier, std::shared_ptr<DiskTier>>(m, "DiskTier")
      .def(py::init<std::shared_ptr<Budget>, int, std::string, int64_t, bool, bool>(),
           "budget"_a.none(false), "descriptor"_a, "name"_a, "max_bytes"_a, py::kw_only(),
           "tries_direct"_a = true, "tries_aio"_a = true)
      .def_readonly("hits", &DiskTier::hits)
      .def_readonly("misses", &DiskTier::misses)
      .def_readwrite("is_lenient", &DiskTier::is_lenient)
      .def_property_readonly("ram_bytes", &DiskTier::ram_bytes)
      .def_property_readonly("file_bytes", [](DiskTier& tier) { return tier.file().held_bytes(); })
      .def_property_readonly("write_error", [](DiskTier& tier) { return tier.file().write_error(); })
      .def_property_readonly("is_direct", [](DiskTier& tier) { return tier.file().alignment() > 1; })
      .def_property_readonly("uses_aio", &DiskTier::uses_aio)
      .def("room", [](DiskTier& tier) {
        const DiskTier::FreeBytes room = tier.room();
        return std::tuple(room.ram_bytes, room.disk_bytes, room.index_bytes);
      })
      .def("settle", [](DiskTier& tier) { tier.settle(); }, py::call_guard<py::gil_scoped_release>());
  bind_sparse_table<TieredTable, std::shared_ptr<DiskTier>>(m, "TieredTable", "tier"_a)
      .def("set_name", [](TieredTable& table, const std::string& name) { table.name() = name; })
      .def_static("read_ahead", [](const py::list& tables, const py::list& counts, const Ids& ids) {
        const TieredTable::Parts parts = checked_parts<TieredTable>(tables, counts, ids);
        py::gil_scoped_release released;
        read_ahead(parts, bits(ids));
      });
}

}  // namespace fleetps
