// Compiles a kernel twice, for AVX2 with FMA and for the baseline processor, and picks at run time.
#pragma once

#include <atomic>
#include <cstdint>
#include <type_traits>

// Goes before a loop whose iterations touch separate memory.
#if defined(__clang__)
#define FLEETPS_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define FLEETPS_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace fleetps {

constexpr int64_t kAhead = 16;  // Ids or rows between a prefetch and its use.

// Calls `prefetch` for what is due at item `i` of `n`. The first item starts all up to its distance,
// which matters where a table has only a few dozen ids in a message.
template <class Prefetch>
inline void prefetch_ahead(int64_t i, int64_t n, Prefetch prefetch) {
  for (int64_t due = i ? i + kAhead : 0; due <= i + kAhead && due < n; ++due) prefetch(due);
}

// Fetches into L2, which has room for more misses in flight than L1. The empty asm is a side
// effect: without one, GCC deletes calls to a function that only prefetches.
inline void prefetch_line(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

inline bool has_avx2() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

inline std::atomic<bool> use_avx2{has_avx2()};

// `flatten` inlines all that the kernel calls, so all of it is compiled for this target, and no
// AVX2 copy of a shared function is left for the linker to choose.
#if defined(__x86_64__)
template <class Kernel>
__attribute__((target("avx2,fma"), flatten, noinline)) auto run_avx2(Kernel kernel) {
  return kernel();
}
#endif

template <class Kernel>
__attribute__((flatten, noinline)) auto run_scalar(Kernel kernel) {
  return kernel();
}

template <class Kernel>
auto dispatch(Kernel kernel) {
#if defined(__x86_64__)
  if (use_avx2.load(std::memory_order_relaxed)) return run_avx2(kernel);
#endif
  return run_scalar(kernel);
}

// Runs `kernel(dim)`, with the common small widths as constants, so that a row needs no loop.
template <class Kernel>
auto dispatch_dim(int64_t dim, Kernel kernel) {
  return dispatch([=] {
    switch (dim) {
      case 8: return kernel(std::integral_constant<int64_t, 8>());
      case 16: return kernel(std::integral_constant<int64_t, 16>());
      case 32: return kernel(std::integral_constant<int64_t, 32>());
      default: return kernel(dim);
    }
  });
}

}  // namespace fleetps
