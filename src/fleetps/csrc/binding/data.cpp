// Reading slot files, and hashing values into ids. `fleetps.data` checks the arguments first.
#include <pybind11/pybind11.h>

#include "binding/arrays.h"
#include "cpu/slot_batcher.h"
#include "cpu/text_hash.h"

namespace py = pybind11;

namespace fleetps {
namespace {

SlotBatcher* make_batcher(int format, const py::list& slots, size_t batch_size,
                          size_t shuffle_buffer, uint64_t seed) {
  std::vector<SlotSpec> specs;
  for (const py::handle slot : slots) {
    const auto [name, width, missing, weights] =
        slot.cast<std::tuple<std::string, uint32_t, py::object, int>>();
    require(!name.empty() && weights < static_cast<int>(slots.size()), "a slot is malformed");
    specs.push_back({name, width, {}, weights});
    if (!missing.is_none()) specs.back().missing = missing.cast<float>();
  }
  require(!specs.empty(), "there is no slot");
  require(batch_size > 0 && shuffle_buffer < kTickets, "a size is out of range");
  return new SlotBatcher(static_cast<SlotFormat>(format), specs, batch_size, shuffle_buffer, seed);
}

void load_columns(SlotBatcher& batcher, Ids ids, Ids counts, Array<float> dense) {
  const SlotParser& parser = batcher.parser();
  require(counts.ndim() == 2 && dense.ndim() == 2 && counts.shape(0) == parser.sparse_slots() &&
              counts.shape(1) == dense.shape(0) && dense.shape(1) == parser.dense_values(),
          "the columns do not have the slots' shapes");
  int64_t left = ids.size();
  for (int64_t i = 0; i < counts.size(); left -= counts.data()[i++]) {
    require(counts.data()[i] >= 0 && counts.data()[i] <= left, "a count of ids is out of range");
  }
  require(left == 0 && ids.size() <= UINT32_MAX, "the counts do not add up to the ids");
  batcher.load_columns(dense.shape(0), bits(ids), counts.data(), dense.data());
}

py::object fill(SlotBatcher& batcher) {
  try {
    bool full;
    {
      py::gil_scoped_release released;
      full = batcher.fill();
    }
    return py::bool_(full);
  } catch (const LineFault& fault) {
    return py::make_tuple(fault.reason, fault.slot, py::bytes(std::string(fault.token)),
                          fault.count, batcher.line_number(), py::bytes(batcher.line()));
  }
}

py::tuple take(SlotBatcher& batcher) {
  const size_t rows = batcher.rows(), slots = batcher.parser().sparse_slots();
  Ids integers(slots * rows + batcher.id_count()), sizes(slots);
  Array<float> dense(rows * batcher.parser().dense_values());
  int64_t *const offsets = integers.mutable_data(), *const counts = sizes.mutable_data();
  float* const numbers = dense.mutable_data();
  {
    py::gil_scoped_release released;
    batcher.take(reinterpret_cast<uint64_t*>(offsets + slots * rows), counts, offsets, numbers);
  }
  return py::make_tuple(rows, integers, sizes, dense);
}

// False if `value` is neither text that UTF-8 can hold, nor bytes, nor an integer.
bool hash_object(PyObject* value, uint64_t seed, uint64_t& id) {
  if (PyBytes_Check(value)) {
    id = xxh64(PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value), seed);
    return true;
  }
  if (PyUnicode_Check(value)) {
    Py_ssize_t size;
    const char* text = PyUnicode_AsUTF8AndSize(value, &size);
    if (text) id = xxh64(text, size, seed);
    return text != nullptr;
  }
  if (PyBool_Check(value)) return false;
  const auto number = py::reinterpret_steal<py::object>(PyNumber_Index(value));
  if (!number) return false;
  int overflow;
  const int64_t small = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (!overflow) {
    hash_decimals(&small, 1, seed, &id);
    return true;
  }
  const auto text = py::reinterpret_steal<py::object>(PyNumber_ToBase(number.ptr(), 10));
  return text && hash_object(text.ptr(), seed, id);
}

int64_t hash_values(const py::array& values, uint64_t seed, Ids ids) {
  const int64_t n = values.size();
  const char kind = values.dtype().kind();
  require(ids.size() == n && values.itemsize() == 8 && (values.flags() & py::array::c_style) &&
              (kind == 'O' || kind == 'i' || kind == 'u'),
          "values must be contiguous objects or 64-bit integers, one for each id");
  auto* const out = reinterpret_cast<uint64_t*>(ids.mutable_data());
  const void* const data = values.data();
  if (kind == 'O') {
    for (int64_t i = 0; i < n; ++i) {
      PyObject* const value = static_cast<PyObject* const*>(data)[i];
      if (!value || !hash_object(value, seed, out[i])) {
        PyErr_Clear();
        return i;
      }
    }
    return n;
  }
  py::gil_scoped_release released;
  if (kind == 'i') hash_decimals(static_cast<const int64_t*>(data), n, seed, out);
  if (kind == 'u') hash_decimals(static_cast<const uint64_t*>(data), n, seed, out);
  return n;
}

}  // namespace

void bind_data(py::module_& m) {
  m.attr("MAX_LINE_BYTES") = kMaxLineBytes;
  m.attr("LINE_TICKETS") = kTickets;
  py::class_<SlotBatcher>(m, "SlotBatcher")
      .def(py::init(&make_batcher))
      .def("start", &SlotBatcher::start)
      .def("load", &SlotBatcher::load)
      .def("load_columns", &load_columns)
      .def("fill", &fill)
      .def("drain", &SlotBatcher::drain)
      .def("take", &take);
  m.def("hash_values", &hash_values);
}

}  // namespace fleetps
