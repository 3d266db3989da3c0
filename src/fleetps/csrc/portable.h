// What source that is compiled for both the CPU and the GPU needs.
#pragma once

#include <cstring>

#ifdef __CUDACC__
#define FLEETPS_PORTABLE __host__ __device__
#else
#define FLEETPS_PORTABLE
#endif

namespace fleetps {

template <class To, class From>
FLEETPS_PORTABLE inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace fleetps
