// The Python module. `_native.pyi` describes it.
#include <pybind11/pybind11.h>
#include <sys/wait.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "cpu/dispatch.h"

namespace fleetps {
void bind_batch_ids(pybind11::module_& m);
void bind_data(pybind11::module_& m);
void bind_data_plane(pybind11::module_& m);
void bind_disk_tier(pybind11::module_& m);
void bind_kernels(pybind11::module_& m);
void bind_messages(pybind11::module_& m);
void bind_tables(pybind11::module_& m);

// Python's exit hooks are not told the exit status, and glibc's are.
static void wait_for_child(int status, void* child) {
  const auto pid = static_cast<pid_t>(reinterpret_cast<intptr_t>(child));
  if (status != 0) kill(pid, SIGKILL);
  while (waitpid(pid, nullptr, 0) < 0 && errno == EINTR) continue;
}
}  // namespace fleetps

PYBIND11_MODULE(_native, m) {
  using namespace fleetps;
  bind_batch_ids(m);
  bind_data(m);
  bind_kernels(m);
  bind_messages(m);
  bind_tables(m);
  bind_disk_tier(m);
  bind_data_plane(m);
  m.def("wait_at_exit",
        [](intptr_t pid) { on_exit(wait_for_child, reinterpret_cast<void*>(pid)); });
  m.def("cpu_path", [] { return use_avx2 ? "avx2" : "scalar"; });
  m.def("set_cpu_path", [](const std::string& path) {
    if (path != "scalar" && !(path == "avx2" && has_avx2())) {
      throw std::invalid_argument("this processor has no path '" + path + "'");
    }
    use_avx2 = path == "avx2";
  });
}
