// Stands in for CUDA's header, so that the kernels' own source runs under the host's sanitizers.
//
// Each thread of a block is a host thread, and blocks run one after another. This exercises
// indexing, barriers and reductions. It says nothing of races between blocks, or of a real GPU.
#pragma once

#include <barrier>
#include <cstdint>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define FLEETPS_MAX_BLOCKS 3

struct dim3 {
  unsigned x, y, z;
};

using cudaStream_t = void*;
using cudaError_t = int;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline dim3 gridDim, blockDim;
inline thread_local dim3 blockIdx, threadIdx;

namespace host {
inline std::deque<std::barrier<>> barriers;  // The block's, then each warp's.
inline uint64_t shuffled[2][1024];           // Used in turn, so a shuffle needs one barrier.
inline thread_local int turn;
}  // namespace host

inline void __syncthreads() { host::barriers[0].arrive_and_wait(); }
inline void __syncwarp() { host::barriers[1 + threadIdx.x / 32].arrive_and_wait(); }

template <class V>
V __shfl_xor_sync(unsigned, V value, int mask) {
  uint64_t* slots = host::shuffled[host::turn ^= 1];
  std::memcpy(slots + threadIdx.x, &value, sizeof value);
  __syncwarp();
  std::memcpy(&value, slots + (threadIdx.x ^ mask), sizeof value);
  return value;
}

inline unsigned long long atomicCAS(unsigned long long* at, unsigned long long expected,
                                    unsigned long long value) {
  __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  gridDim = config->gridDim, blockDim = config->blockDim;
  if (gridDim.x == 0 || blockDim.x == 0 || blockDim.x > 1024 || blockDim.x % 32) return 1;
  host::barriers.clear();
  host::barriers.emplace_back(blockDim.x);
  for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) host::barriers.emplace_back(32);
  std::vector<std::jthread> threads;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    threads.emplace_back([=] {
      threadIdx.x = thread;
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        kernel(arguments...);
        __syncthreads();
      }
    });
  }
  return 0;
}
