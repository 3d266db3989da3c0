// Splits a loop over OpenMP's threads. They are torch's own, so the two do not compete for cores.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <vector>

namespace fleetps {

// Calls `f(part, first, last)` for at most `threads` even parts of [0, n), and rethrows.
template <class F>
void parallel_for(int64_t n, int64_t threads, F f) {
  const int parts = static_cast<int>(std::min(n, threads));
  if (parts <= 1) return f(0, 0, n);
  std::vector<std::exception_ptr> errors(parts);
  // The whole team starts: asking for fewer would end threads that torch then has to make again.
#pragma omp parallel for schedule(static, 1)
  for (int part = 0; part < parts; ++part) {
    try {
      f(part, n * part / parts, n * (part + 1) / parts);
    } catch (...) {
      errors[part] = std::current_exception();
    }
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace fleetps
