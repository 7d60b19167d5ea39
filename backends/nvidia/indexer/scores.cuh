// The sum over heads that follows the product of 64 keys and a row's queries. Both kernels add in this one order, so a
// row has the same bits whichever serves it.

#pragma once
#define IS_SCALED 1
#include "wgmma.cuh"

constexpr int TILE = 64;

// The key of a tile whose score this thread of a warpgroup ends with.
__device__ inline int own_key() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 2 * 8 + threadIdx.x % 32 / 4; }

// Those of this lane's columns of the accumulator.
template <int COLUMNS>
struct HeadWeights {
  float halved[COLUMNS / 4];  // relu(x) is (x + |x|) / 2, and an addition is quicker than a maximum.

  __device__ void load(const float* weights) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; ++i) {
      const int head = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      halved[i] = head < HEADS ? 0.5f * weights[head] : 0.f;
    }
  }
  // Over half of the heads. Lane ^ 2 has the other half.
  __device__ float half_sum(const float* products) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i)
      sums[i % 4] = fmaf(products[i] + fabsf(products[i]), halved[i / 4 * 2 + i % 2], sums[i % 4]);
    const float upper = sums[0] + sums[1], lower = sums[2] + sums[3];
    return (threadIdx.x % 2 ? lower : upper) + __shfl_xor_sync(ALL_LANES, threadIdx.x % 2 ? upper : lower, 1);
  }
};
