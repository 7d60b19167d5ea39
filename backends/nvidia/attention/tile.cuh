// Attention of 64 query rows to a tile of 64 keys, on wgmma. Kernels that fold the same tiles in the same order with
// these functions get the same bits, however they share the work out.
//
// A tile's weights are relative to its own level, its largest score rounded up. So they do not depend on earlier tiles,
// and bringing them to the running level is a multiplication by a power of two.

#pragma once
#define WGMMA_N 64
#define IS_SCALED 0
#include "softmax.cuh"
#include "wgmma.cuh"

constexpr int TILE = 64, V = 512, BOX_BYTES = TILE * STEP_BYTES;

// 64 columns of 64 rows, with the 128-byte swizzle.
struct __align__(1024) Box {
  char bytes[BOX_BYTES];
  __device__ unsigned address(int row, int vector) const {
    return smem_address(bytes) + row * STEP_BYTES + (vector ^ row % 8) * 16;
  }
};

// Between ordinary writes to shared memory and wgmma's or TMA's use of it.
__device__ inline void fence_shared_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A thread of a warpgroup has two query rows, 8 apart, and of each 16 of the weights. Even pairs are the first row's.
struct Weights {
  unsigned pairs[16];
  float levels[2];
};
__device__ inline int query_row(int which) { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * which; }

// A warpgroup's weights, for the same threads of another.
struct __align__(16) StoredWeights {
  Uint4 vectors[4][128];
  float2 levels[32];

  __device__ void put(const Weights& weights) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned* pairs = weights.pairs + 4 * i;
      vectors[i][threadIdx.x % 128] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    if (threadIdx.x % 4 == 0) levels[threadIdx.x % 128 / 4] = {weights.levels[0], weights.levels[1]};
  }
  __device__ Weights get() const {
    const float2 both = levels[threadIdx.x % 128 / 4];
    Weights weights = {{}, {both.x, both.y}};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Uint4 vector = vectors[i][threadIdx.x % 128];
#pragma unroll
      for (int p = 0; p < 4; ++p) weights.pairs[4 * i + p] = vector.pair[p];
    }
    return weights;
  }
};

// `seen` has a bit for each key that the row attends to.
__device__ inline Weights weights_of(Accumulator& scores, const unsigned long long (&seen)[2], float score_scale) {
#pragma unroll
  for (int i = 0; i < 32; ++i) scores.at[i] = __fmul_rn(scores.at[i], score_scale);
  if (~(seen[0] & seen[1])) {
#pragma unroll
    for (int i = 0; i < 32; ++i)
      if (!(seen[i / 2 % 2] >> threadIdx.x % 4 * 2 >> (i / 4 * 8 + i % 2) & 1)) scores.at[i] = minus_infinity();
  }
  Weights weights;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float largest[2] = {LOWEST_SCORE, LOWEST_SCORE};
#pragma unroll
    for (int i = 0; i < 16; ++i) largest[i % 2] = fmaxf(largest[i % 2], scores.at[i / 2 * 4 + 2 * r + i % 2]);
    float level = fmaxf(largest[0], largest[1]);
    level = fmaxf(level, __shfl_xor_sync(ALL_LANES, level, 1));
    weights.levels[r] = ceilf(fmaxf(level, __shfl_xor_sync(ALL_LANES, level, 2)));
  }
#pragma unroll
  for (int p = 0; p < 16; ++p)
    weights.pairs[p] = pack(exp2_approx(__fsub_rn(scores.at[2 * p], weights.levels[p % 2])),
                            exp2_approx(__fsub_rn(scores.at[2 * p + 1], weights.levels[p % 2])));
  return weights;
}

__device__ inline float sum_of_pair(unsigned pair) { return __fadd_rn(widened(pair).x, widened(pair).y); }

struct Softmax {
  float levels[2] = {LOWEST_SCORE, LOWEST_SCORE}, sums[2] = {};

  // Brings the weights to the new level, and returns what the earlier sums must be multiplied by.
  __device__ float2 admit(Weights& weights) {
    float decays[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float level = fmaxf(levels[r], weights.levels[r]), factor = exp2_approx(weights.levels[r] - level);
      decays[r] = exp2_approx(levels[r] - level), levels[r] = level;
#pragma unroll
      for (int p = r; p < 16; p += 2)
        asm("mul.rn." HALF_TYPE "x2 %0, %0, %1;" : "+r"(weights.pairs[p]) : "r"(pack(factor, factor)));
    }
    return {decays[0], decays[1]};
  }
  // The weights as they were rounded, so that a lone key comes back exactly.
  __device__ void count(const Weights& weights, float2 decays) {
    float added[4] = {};
#pragma unroll
    for (int p = 0; p < 16; ++p)
      added[p % 4] = p < 4 ? sum_of_pair(weights.pairs[p]) : __fadd_rn(added[p % 4], sum_of_pair(weights.pairs[p]));
    sums[0] = __fmaf_rn(sums[0], decays.x, __fadd_rn(added[0], added[2]));
    sums[1] = __fmaf_rn(sums[1], decays.y, __fadd_rn(added[1], added[3]));
  }
  __device__ float total(int r) const {
    const float half = __fadd_rn(sums[r], __shfl_xor_sync(ALL_LANES, sums[r], 1));
    return __fadd_rn(half, __shfl_xor_sync(ALL_LANES, half, 2));
  }
};

// 0 for a row that saw no key.
__device__ inline float inverse_of_sum(float level, float sum, float sink) {
  return sum == 0.f ? 0.f : reciprocal(__fadd_rn(sum, exp2_approx(__fmaf_rn(sink, LOG2_E, -level))));
}

// The weights come from registers. The values are transposed: 8 keys are 1024 bytes, and 64 columns a box.
#define MIX(columns, sums, weights, values)                                                                            \
  "{ .reg .b64 b; mov.b64 b, {" values ", 0x40000040}; wgmma.mma_async.sync.aligned.m64n" columns "k16.f32." HALF_TYPE \
  "." HALF_TYPE " {" sums "}, {" weights "}, b, 1, 1, 1, 1; }"
#define MIX_OPERANDS "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(descriptor)

// The weighted sums of 64, 128 or 256 columns, laid out as an `Accumulator`.
template <int COLUMNS>
struct Sums {
  float at[COLUMNS / 2] = {};

  __device__ void start_adding(Weights& weights, float2 decays, const Box* values) {
    if (__any_sync(ALL_LANES, decays.x != 1.f || decays.y != 1.f)) {
#pragma unroll
      for (int i = 0; i < COLUMNS / 2; ++i) at[i] = __fmul_rn(at[i], i / 2 % 2 ? decays.y : decays.x);
    }
    pin(weights);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const unsigned* pairs = weights.pairs + 4 * step;
      unsigned descriptor = smem_descriptor(values->bytes) + (BOX_BYTES / 16 << 16) + step * STEP_BYTES;
      if constexpr (COLUMNS == 64)
        asm volatile(MIX("64", TEN() TEN(1) TEN(2) "%30,%31", "%32,%33,%34,%35", "%36")
                     : SIXTEEN(0), SIXTEEN(16)
                     : MIX_OPERANDS);
      else  // In a block of 512 threads, the assembler refuses one instruction of 256 columns.
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; i += 64, descriptor += 2 * BOX_BYTES / 16)
          asm volatile(MIX("128", TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63", "%64,%65,%66,%67", "%68")
                       : SIXTEEN(i), SIXTEEN(i + 16), SIXTEEN(i + 32), SIXTEEN(i + 48)
                       : MIX_OPERANDS);
    }
    wgmma_commit();
  }
  __device__ void finish_adding(Weights& weights) {
    wgmma_wait<0>();
    pin(weights);
  }
  // Two neighbours of row p % 2. Adding 0 takes the sign off a zero, which is all that a tile of holes could change.
  __device__ unsigned pair(int p, const float (&inverses)[2]) const {
    return pack(__fmaf_rn(at[2 * p], inverses[p % 2], 0.f), __fmaf_rn(at[2 * p + 1], inverses[p % 2], 0.f));
  }
  __device__ void pin(Weights& weights) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i += 16) asm volatile("" : SIXTEEN(i)::"memory");
#pragma unroll
    for (int p = 0; p < 16; ++p) asm volatile("" : "+r"(weights.pairs[p]));
  }
};
