// The Python module of the CUDA kernels. `_cuda.pyi` describes it. Importing it needs no GPU.
#include <cuda_runtime.h>

#include "binding/casters.h"
#include "binding/dense_arrays.h"
#include "binding/table_class.h"
#include "cuda/device_columns.h"
#include "cuda/device_rows.h"
#include "cuda/flat.h"
#include "cuda/multinomial.h"
#include "cuda/rows.h"

namespace py = pybind11;
using namespace py::literals;

namespace fleetps::cuda {
namespace {

using Released = py::gil_scoped_release;
using Table = SparseTable<DeviceRows>;
using SpanTuples = std::vector<std::tuple<Address, int64_t, int>>;

// A launch blocks while the device's queue is full.
template <class Kernel>
void def(py::module_& m, const char* name, Kernel kernel) {
  m.def(name, kernel, py::call_guard<Released>());
}

void bind_sampler(py::module_& m) {
  def(m, "load_sampler_kernels", &load_sampler_kernels);
  m.def("scratch_bytes", &scratch_bytes);
  def(m, "multinomial", [](Draws draws, Address seed, Address scratch, Address failure,
                           bool keeps_earlier, Address out, Address stream) {
    multinomial(draws, seed, scratch, {failure, keeps_earlier}, out, stream);
  });
  m.attr("GROUP_SIZE") = kGroupSize;
  m.def("count_groups", &count_groups);
  def(m, "key_groups", [](Draws draws, Address seed, Address keys, Address stream) {
    key_groups(draws, seed, keys, stream);
  });
  def(m, "key_members", [](Draws draws, Address seed, Address chosen, Address keys,
                           Address stream) { key_members(draws, seed, chosen, keys, stream); });
  def(m, "finish_race", [](Draws draws, Address best, Address chosen, Address scratch,
                           Address failure, bool keeps_earlier, Address out, Address stream) {
    finish_race(draws, best, chosen, scratch, {failure, keeps_earlier}, out, stream);
  });
}

void bind_rows(py::module_& m) {
  def(m, "load_row_kernels", &load_row_kernels);
  m.def("sum_scratch_bytes", &sum_scratch_bytes);
  def(m, "gather", [](Address rows, int64_t count, int64_t dim, Address positions, int64_t n,
                      Address out, Address stream) {
    gather({rows, count, dim}, positions, n, out, stream);
  });
  def(m, "pool", [](Address rows, int64_t count, int64_t dim, Address positions, int64_t n,
                    Address offsets, int64_t bags, Address weights, bool mean, Address scratch,
                    Address out, Address stream) {
    pool({rows, count, dim}, {positions, n, offsets, bags, weights, mean}, scratch, out, stream);
  });
  def(m, "add_gathered", [](Address sums, int64_t count, int64_t dim, Address sorted, Address order,
                            Address gradients, int64_t outer, int64_t inner, int64_t outer_stride,
                            int64_t inner_stride, Address scratch, Address stream) {
    add_gathered({sums, count, dim}, {sorted, order},
                 {gradients, outer, inner, outer_stride, inner_stride}, scratch, stream);
  });
  def(m, "add_pooled", [](Address sums, int64_t count, int64_t dim, Address positions, int64_t n,
                          Address offsets, int64_t bags, Address weights, bool mean, Address sorted,
                          Address order, Address gradients, int64_t stride, Address scratch,
                          Address stream) {
    add_pooled({sums, count, dim}, {positions, n, offsets, bags, weights, mean}, {sorted, order},
               gradients, stride, scratch, stream);
  });
}

std::vector<Span> spans(const SpanTuples& tensors) {
  std::vector<Span> all;
  for (const auto& [data, size, dtype] : tensors) all.push_back({data, size, Dtype(dtype)});
  return all;
}

void bind_flat(py::module_& m) {
  def(m, "flatten", [](const SpanTuples& tensors, Address flat, Address flags, Address stream) {
    flatten(spans(tensors), flat, flags, stream);
  });
  def(m, "unflatten", [](const SpanTuples& tensors, Address flat, Address stream) {
    unflatten(spans(tensors), flat, stream);
  });
  def(m, "find_edits", [](const SpanTuples& tensors, Address flat, Address flags, Address stream) {
    find_edits(spans(tensors), flat, flags, stream);
  });
}

void check_stretch(const DeviceColumns& columns, int column, int64_t start, int64_t n) {
  require(0 <= column && column <= kMaxSlots, "no such column");
  require(0 <= start && 0 <= n && n <= columns.size() - start, "that lies outside the table");
}

void bind_tables(py::module_& m) {
  def(m, "count_devices", &count_devices);
  def(m, "describe_device", &describe_device);
  m.def("rows_bytes", [](int64_t rows, int64_t width) {
    require(0 <= rows && rows < INT64_MAX / 8 / std::max<int64_t>(width, 1) && 0 < width &&
                width <= Device::kPieceFloats,
            "the rows or their width are out of range");
    return DeviceRows::bytes_for(rows, RowFormat::without_state(width));
  });
  m.def("in_whole_pages", &Device::in_whole_pages);
  py::class_<Device, std::shared_ptr<Device>>(m, "Device")
      .def(py::init([](int index) {
        Released released;
        return std::make_shared<Device>(index);
      }))
      .def("free_bytes", &Device::free_bytes);
  bind_sparse_table<Table, std::shared_ptr<Device>>(m, "SparseTable", "device"_a);
  m.def("held_bytes", [](Table& table) { return table.rows().bytes(); });
  def(m, "reserve_rows", [](const std::vector<std::pair<Table*, uint32_t>>& tables,
                            const std::vector<Table*>& replaced) {
    std::vector<std::pair<DeviceRows*, int64_t>> fresh;
    std::vector<const DeviceRows*> old;
    for (const auto& [table, rows] : tables) fresh.emplace_back(&table->rows(), rows);
    for (Table* table : replaced) old.push_back(&table->rows());
    DeviceRows::reserve(fresh, old);
  });
  py::class_<DeviceColumns>(m, "Columns")
      .def(py::init([](std::shared_ptr<Device> device, int64_t size) {
        require(device && 0 <= size && size < INT64_MAX / 8, "no device, or a size out of range");
        return std::make_unique<DeviceColumns>(device, size);
      }))
      .def("reserve", [](DeviceColumns& columns, int count) {
        require(count <= 1 + kMaxSlots, "too many columns");
        Released released;
        columns.reserve(count);
      })
      .def("read", [](const DeviceColumns& columns, int column, int64_t start, Array<float> out) {
        check_stretch(columns, column, start, out.size());
        float* values = out.mutable_data();
        Released released;
        columns.read(column, start, out.size(), values);
      }, "column"_a, "start"_a, "out"_a.noconvert())
      .def("write", [](DeviceColumns& columns, int column, int64_t start, const Array<float>& in) {
        check_stretch(columns, column, start, in.size());
        Released released;
        columns.write(column, start, in.size(), in.data());
      })
      .def("push", [](DeviceColumns& columns, const Settings& settings,
                      const Array<int64_t>& bounds, Array<int64_t> steps, const Array<bool>& active,
                      const Array<float>& gradients, std::optional<Array<float>> ahead,
                      float lookahead) {
        const DensePush push =
            checked_push(columns.size(), bounds, steps, active, gradients, ahead, lookahead);
        Released released;
        return columns.push(settings, push);
      }, "settings"_a, "bounds"_a, "steps"_a.noconvert(), "active"_a, "gradients"_a,
         "ahead"_a.noconvert(), "lookahead"_a);
  def(m, "update_rows", [](const Settings& settings, int64_t step, Address rows, int64_t n,
                           int64_t dim, Address is_first, Address gradients, Address overflowed,
                           Address stream) {
    update_rows(settings, step, {rows, n}, dim, is_first, {gradients, overflowed}, stream);
  });
}

}  // namespace
}  // namespace fleetps::cuda

PYBIND11_MODULE(_cuda, m) {
  using namespace fleetps::cuda;
  py::module_::import("fleetps._native");  // It defines `Settings` and `Budget`.
  m.attr("RUNTIME_VERSION") = CUDART_VERSION;
  bind_sampler(m);
  bind_rows(m);
  bind_flat(m);
  bind_tables(m);
}
