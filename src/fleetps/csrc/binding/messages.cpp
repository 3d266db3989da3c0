// The arrays of messages: their order, memory that two processes share, and bfloat16.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "binding/arrays.h"
#include "cpu/rows.h"

namespace py = pybind11;

namespace fleetps {
namespace {

using Bytes = Array<uint8_t>;

// Unlike Python's mmap it keeps no descriptor, of which a server would run out.
Bytes map_shared(int fd, size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (start == MAP_FAILED) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  }
  struct Mapped {
    void* start;
    size_t bytes;
    ~Mapped() { munmap(start, bytes); }
  };
  const py::capsule owner(new Mapped{start, bytes},
                          [](void* mapped) { delete static_cast<Mapped*>(mapped); });
  return Bytes(bytes, static_cast<uint8_t*>(start), owner);
}

// The arrays of a list, or one array, each contiguous.
std::vector<py::array> parts_of(py::handle values) {
  std::vector<py::array> parts;
  const auto add = [&](py::handle part) {
    parts.push_back(py::array::ensure(part, py::array::c_style));
    require(static_cast<bool>(parts.back()), "a part is no array");
  };
  if (!py::isinstance<py::list>(values)) {
    add(values);
  } else {
    for (const py::handle part : values) add(part);
  }
  return parts;
}

class Arena {
 public:
  Arena(Bytes block, size_t used) : block_(std::move(block)), used_(used) {
    require(used_ <= size() && used_ % kAlignment == 0, "the arena starts outside its block");
  }

  size_t used() const { return used_; }

  py::object take(size_t floats) {
    uint8_t* start = reserve(floats * sizeof(float));
    if (!start) return Array<float>(floats);
    return Array<float>(floats, reinterpret_cast<float*>(start), block_);
  }

  py::object put(py::handle values) {
    const std::vector<py::array> parts = parts_of(values);
    uint64_t bytes = 0;
    for (const py::array& part : parts) bytes += part.nbytes();
    const auto* start = parts.size() == 1 ? static_cast<const uint8_t*>(parts[0].data()) : nullptr;
    if (!holds(start, bytes)) {
      uint8_t* to = reserve(bytes);
      if (!(start = to)) return py::none();
      py::gil_scoped_release released;
      for (const py::array& part : parts) {
        std::memcpy(to, part.data(), part.nbytes());
        to += part.nbytes();
      }
    }
    const uint64_t stretch[] = {static_cast<uint64_t>(start - block_.data()), bytes};
    return py::bytes(reinterpret_cast<const char*>(stretch), sizeof stretch);
  }

 private:
  static constexpr size_t kAlignment = 64;

  size_t size() const { return block_.size(); }

  bool holds(const uint8_t* start, size_t bytes) const {
    const auto base = reinterpret_cast<uintptr_t>(block_.data());
    const size_t at = reinterpret_cast<uintptr_t>(start) - base;
    return at <= used_ && bytes <= used_ - at;
  }

  uint8_t* reserve(size_t bytes) {
    const size_t padded = (bytes + kAlignment - 1) / kAlignment * kAlignment;
    if (padded < bytes || padded > size() - used_) return nullptr;
    return block_.mutable_data() + std::exchange(used_, used_ + padded);
  }

  Bytes block_;
  size_t used_;
};

std::vector<Array<float>> floats_of(py::handle values) {
  std::vector<Array<float>> floats;
  for (const py::array& part : parts_of(values)) {
    require(Array<float>::check_(part), "values are not float32");
    floats.push_back(py::reinterpret_borrow<Array<float>>(part));
  }
  return floats;
}

// The parts hold a stretch of `counts[i][j]` rows for each `i` and `j`, in the order of `i` first.
// This copies those into `out` in the order of `j` first. A stretch lies within one part.
void transpose_stretches(py::handle values, const Ids& counts, int64_t row_bytes, py::array out) {
  const std::vector<py::array> parts = parts_of(values);
  require(counts.ndim() == 2 && out.flags() & py::array::c_style, "the counts are no matrix");
  const int64_t outer = counts.shape(0), inner = counts.shape(1), *sizes = counts.data();
  std::vector<const char*> starts(outer * inner);
  int64_t part = -1, at = 0, end = 0, total = 0;
  for (int64_t i = 0; i < outer * inner; ++i) {
    const int64_t bytes = sizes[i] * row_bytes;
    if (bytes == 0) continue;
    while (at == end && ++part < static_cast<int64_t>(parts.size())) {
      at = 0, end = parts[part].nbytes();
    }
    require(0 < bytes && bytes <= end - at, "the values are not one row for each id");
    starts[i] = static_cast<const char*>(parts[part].data()) + at;
    at += bytes, total += bytes;
  }
  require(total == out.nbytes(), "there is not room for one row for each id");
  char* to = static_cast<char*>(out.mutable_data());
  py::gil_scoped_release released;
  for (int64_t j = 0; j < inner; ++j) {
    for (int64_t i = j; i < outer * inner; i += inner) {
      to = std::copy_n(starts[i], sizes[i] * row_bytes, to);
    }
  }
}

bool all_finite(py::handle values) {
  const std::vector<Array<float>> parts = floats_of(values);
  py::gil_scoped_release released;
  return std::all_of(parts.begin(), parts.end(), [](const Array<float>& part) {
    return finite_prefix(part.data(), part.size()) == part.size();
  });
}

bool same_bytes(const py::buffer& one, const py::buffer& other) {
  const py::buffer_info a = one.request(), b = other.request();
  require(a.ndim == 1 && b.ndim == 1 && a.strides[0] == 1 && b.strides[0] == 1, "not plain bytes");
  py::gil_scoped_release released;
  return a.size == b.size && std::memcmp(a.ptr, b.ptr, a.size) == 0;
}

Array<uint16_t> narrow_all(py::handle values) {
  const std::vector<Array<float>> parts = floats_of(values);
  py::ssize_t size = 0;
  for (const Array<float>& part : parts) size += part.size();
  Array<uint16_t> halves(size);
  uint16_t* out = halves.mutable_data();
  for (const Array<float>& part : parts) {
    py::gil_scoped_release released;
    narrow(part.data(), part.size(), out);
    out += part.size();
  }
  return halves;
}

Array<float> widen_all(const Array<uint16_t>& halves) {
  Array<float> values(halves.size());
  widen(halves.data(), halves.size(), values.mutable_data());
  return values;
}

}  // namespace

void bind_messages(py::module_& m) {
  m.def("map_shared", &map_shared);
  py::class_<Arena>(m, "Arena")
      .def(py::init<Bytes, size_t>(), py::arg("block").noconvert(), py::arg("used"))
      .def_property_readonly("used", &Arena::used)
      .def("take", &Arena::take)
      .def("put", &Arena::put);
  m.def("transpose_stretches", &transpose_stretches);
  m.def("all_finite", &all_finite);
  m.def("same_bytes", &same_bytes);
  m.def("narrow", &narrow_all);
  m.def("widen", &widen_all);
}

}  // namespace fleetps
