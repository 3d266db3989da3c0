// The threads that share the work of one request to a server.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

namespace fleetps {

// As constructed, it runs everything on the calling thread. `start_threads` makes one with more.
struct Threads {
  using Task = std::function<void(int64_t)>;

  // Waking a thread takes about as long as updating this many floats.
  static constexpr int64_t kMinFloats = 1 << 14;

  // How many threads are worth using on that many floats.
  int64_t count_for(int64_t floats) const {
    return std::clamp<int64_t>(floats / kMinFloats, 1, count);
  }

  // Calls `task(i)` for each `i` below `tasks`, which have `floats` to work on in all. It returns
  // when all have ended, and rethrows the exception of one that failed.
  void run(int64_t tasks, int64_t floats, const Task& task) const {
    if (tasks > 1 && count_for(floats) > 1) return share(tasks, count_for(floats), task);
    for (int64_t i = 0; i < tasks; ++i) task(i);
  }

  int64_t count = 1;
  std::function<void(int64_t tasks, int64_t threads, const Task&)> share;
};

// The calling thread counts as one of them. Only one thread at a time may call `run`, and a task
// must not. Throws std::system_error if the system refuses a thread.
Threads start_threads(int64_t count);

}  // namespace fleetps
