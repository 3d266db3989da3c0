// The sampler's sum of exponentials with AVX-512, whose instructions for splitting a number and for
// scaling by a power of two make it about twice as fast as the portable loop in `sums.h`.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>

#include <cfloat>
#include <cstdint>

#include "cpu/dispatch.h"

namespace fleetps {

constexpr int64_t kAvx512Step = 64;  // Four vectors, so that their arithmetic overlaps.

inline bool uses_avx512() {
  static const bool has_it = has_avx2() && __builtin_cpu_supports("avx512dq");
  return has_it && use_avx2.load(std::memory_order_relaxed);
}

// Returns the sum of e^(x - peak), or NaN if a logit is NaN or +inf. `n` is a multiple of the step.
__attribute__((target("avx512f,avx512dq,fma"), noinline)) inline float mass_of_logits_avx512(
    const float* x, int64_t n, float& peak) {
  constexpr int kWays = kAvx512Step / 16;
  constexpr __mmask16 kAll = 0xffff;
  __m512 tops[kWays], sums[kWays];
  for (int way = 0; way < kWays; ++way) {
    tops[way] = _mm512_set1_ps(-FLT_MAX), sums[way] = _mm512_setzero_ps();
  }
  for (int64_t at = 0; at < n; at += kAvx512Step) {
    for (int way = 0; way < kWays; ++way) {  // A NaN in the first operand is passed over.
      tops[way] = _mm512_maskz_max_ps(kAll, _mm512_loadu_ps(x + at + 16 * way), tops[way]);
    }
  }
  __m512 top = tops[0];
  for (int way = 1; way < kWays; ++way) top = _mm512_maskz_max_ps(kAll, top, tops[way]);
  // Each of these four steps leaves the maximum of twice as many lanes in every lane.
  top = _mm512_maskz_max_ps(kAll, top, _mm512_maskz_shuffle_f32x4(kAll, top, top, 0x4e));
  top = _mm512_maskz_max_ps(kAll, top, _mm512_maskz_shuffle_f32x4(kAll, top, top, 0xb1));
  top = _mm512_maskz_max_ps(kAll, top, _mm512_maskz_permute_ps(kAll, top, 0x4e));
  top = _mm512_maskz_max_ps(kAll, top, _mm512_maskz_permute_ps(kAll, top, 0xb1));
  peak = top[0];
  for (int64_t at = 0; at < n; at += kAvx512Step) {
#pragma GCC unroll 4
    for (int way = 0; way < kWays; ++way) {
      __builtin_prefetch(x + n + at + 16 * way);  // The entries of the next call.
      const __m512 power = (_mm512_loadu_ps(x + at + 16 * way) - top) * 1.44269504f;
      const __m512 r = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
      // This is 2^r for r in [0, 1), within 2e-7 of its value.
      const __m512 tail = 5.58263176e-2f + r * (8.98934034e-3f + r * 1.87757667e-3f);
      const __m512 near_one = 0.999999925f + r * (0.693153073f + r * (0.240153617f + r * tail));
      // Subnormal results count as zero, since some processors are slow to make them.
      const __mmask16 counts = _mm512_cmp_ps_mask(power, _mm512_set1_ps(-125), _CMP_NLT_UQ);
      sums[way] += _mm512_maskz_scalef_ps(counts, near_one, power);
    }
  }
  const __m512 all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (int lane = 0; lane < 16; ++lane) total += all[lane];
  return total;
}

}  // namespace fleetps
#endif
