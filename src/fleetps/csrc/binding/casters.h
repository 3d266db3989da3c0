// How Python's integers and tuples become the kernels' arguments.
#pragma once

#include <pybind11/pybind11.h>

#include <tuple>

#include "sampling.h"

namespace fleetps {

// A tensor's `data_ptr()`, which becomes whatever pointer a kernel takes.
struct Address {
  uintptr_t value;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

}  // namespace fleetps

template <>
struct pybind11::detail::type_caster<fleetps::Address> {
  PYBIND11_TYPE_CASTER(fleetps::Address, const_name("int"));
  bool load(handle source, bool) {
    value.value = source.cast<uintptr_t>();
    return true;
  }
};

template <>
struct pybind11::detail::type_caster<fleetps::Draws> {
  PYBIND11_TYPE_CASTER(fleetps::Draws, const_name("tuple"));
  bool load(handle source, bool) {
    const auto [data, dtype, logits, rows, columns, row_stride, samples] =
        source.cast<std::tuple<fleetps::Address, int, bool, int64_t, int64_t, int64_t, int64_t>>();
    value = {data, static_cast<fleetps::Dtype>(dtype), logits, rows, columns, row_stride, samples};
    return true;
  }
};
