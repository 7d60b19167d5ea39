// The Hadamard transform and the fp8 scale of a head of 128, for the indexer's queries and the compressor's entries.
// A lane holds some neighbouring CHANNELS.
//
// Defined by the caller: HADAMARD.

#pragma once
#include "common.cuh"

constexpr float LARGEST_FP8 = 448, LEAST_AMAX = 1e-10f, GAIN = HADAMARD ? 0.08838834764831845f : 1.f;  // 128^-0.5

// Sylvester's matrix of 128, unscaled.
template <int CHANNELS>
__device__ inline void hadamard(float (&values)[CHANNELS]) {
#pragma unroll
  for (int distance = 1; distance < CHANNELS; distance *= 2)
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i)
      if (!(i & distance)) {
        const float a = values[i], b = values[i + distance];
        values[i] = __fadd_rn(a, b), values[i + distance] = __fsub_rn(a, b);
      }
#pragma unroll
  for (int distance = 1; distance < 128 / CHANNELS; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1.f : 1.f;
#pragma unroll
    for (float& value : values) value = fmaf(value, sign, __shfl_xor_sync(ALL_LANES, value, distance));
  }
}

template <int LANES, int CHANNELS>
__device__ inline float amax_over(const float (&values)[CHANNELS]) {
  float amax = 0;
#pragma unroll
  for (const float value : values) amax = fmaxf(amax, fabsf(value));
  if (LANES == 32) return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(amax)));
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2)
    amax = fmaxf(amax, __shfl_xor_sync(ALL_LANES, amax, distance));
  return amax;
}

template <int CHANNELS>
__device__ inline float scale_of_head(const float (&values)[CHANNELS]) {
  return fmaxf(amax_over<128 / CHANNELS>(values) * GAIN, LEAST_AMAX) * (1 / LARGEST_FP8);
}
