// The Python module of the CUDA kernels. `_cuda.pyi` describes it. Importing it needs no GPU.
#include "binding/casters.h"
#include "cuda/multinomial.h"

PYBIND11_MODULE(_cuda, m) {
  using namespace fleetps;
  // A launch blocks while the device's queue is full.
  const auto def = [&](const char* name, auto kernel) {
    m.def(name, kernel, pybind11::call_guard<pybind11::gil_scoped_release>());
  };
  m.def("scratch_bytes", &cuda::scratch_bytes);
  def("multinomial", [](Draws draws, Address seed, Address scratch, Address failure,
                        bool keeps_earlier, Address out, Address stream) {
    cuda::multinomial(draws, seed, scratch, {failure, keeps_earlier}, out, stream);
  });
  def("start_race", [](Draws draws, Address seed, Address keys, Address stream) {
    cuda::start_race(draws, seed, keys, stream);
  });
  def("finish_race", [](Draws draws, Address best, Address scratch, Address failure,
                        bool keeps_earlier, Address out, Address stream) {
    cuda::finish_race(draws, best, scratch, {failure, keeps_earlier}, out, stream);
  });
}
