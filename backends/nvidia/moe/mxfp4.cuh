// What the kernels of fused_moe on MXFP4 share. They widen the weights to bf16 in registers, exactly, and add the
// products of a row in one order, so all give the same bits.
//
// The weights are read as the checkpoint has them, in chunks of 128 values. Lane t of a quad takes block t of a chunk:
// 32 values with one scale, in words i = 0 to 3. Pair j of word i holds values 32 t + 8 i + j and 4 more, and goes to
// the tensor cores at 32 i + 8 j + 2 t. It is the activations that are permuted to match.

#pragma once
#define WGMMA_N 128
#include "wgmma.cuh"

#ifndef ALU_SHIFTS
#define ALU_SHIFTS 0
#endif
#ifndef EVICTS
#define EVICTS 1
#endif
constexpr int CHUNK = 128, CHUNK_BYTES = 64, CHUNK_SCALES = 4;

// A nibble is widened to its value times 2^-126, and bf16 cannot hold 2^126 times a scale. So the weights stay 2^62
// too small, and the sums make up for it. Scales of 2^-70 to 2^63 are exact; a larger one makes the weights infinite.
constexpr unsigned SCALE_GAIN = 0x5f805f80;  // 2^64, twice.
constexpr float SUM_GAIN = 0x1p62f;

__device__ inline unsigned multiply_pairs(unsigned left, unsigned right) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
  return left;
}

__device__ inline unsigned widen_scale(unsigned e8m0) { return multiply_pairs(e8m0 * 0x00800080, SCALE_GAIN); }

// Of two nibbles in each half: the signs at bits 15 and 11, and the magnitudes 7 bits below them.
__device__ inline unsigned merge_signs(unsigned signs, unsigned magnitudes) {
  asm("lop3.b32 %0, %0, %1, 0x88008800, 0xe4;" : "+r"(signs) : "r"(magnitudes));
  return signs;
}

// The left operands of two MMAs, from a word of each of a lane's two rows. The memory roof leaves about 30 issue
// slots for a word, and 15 on the integer pipe. This takes 15 and 7, since left shifts can run as multiplications.
__device__ inline void widen(unsigned (&first)[4], unsigned (&second)[4], int row, unsigned word, unsigned scale) {
  const unsigned lower = merge_signs(ALU_SHIFTS > 0 ? __byte_perm(word, 0, 0x2104) : word << 8, ALU_SHIFTS > 1 ? __funnelshift_l(word, word, 2) : word << 2), upper = merge_signs(word, word >> 6);
  auto top = [&](unsigned nibbles) { return multiply_pairs(nibbles & 0x81c081c0, scale); };
  first[row] = top(ALU_SHIFTS > 2 ? __funnelshift_l(lower, lower, 4) : lower << 4), first[row + 2] = top(lower);
  second[row] = top(upper << 4), second[row + 2] = top(upper);
}

// Eight activations, paired as a word's weights are.
__device__ inline Uint4 paired(const Uint4& values) {
  return {__byte_perm(values.pair[0], values.pair[2], 0x5410), __byte_perm(values.pair[0], values.pair[2], 0x7632),
          __byte_perm(values.pair[1], values.pair[3], 0x5410), __byte_perm(values.pair[1], values.pair[3], 0x7632)};
}

// Two values, the first in the low byte.
__device__ inline unsigned to_e4m3(float first, float second) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
}

// No step may be contracted, or the kernels could differ.
__device__ inline float swiglu(float gate, float up, float limit) {
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(gate) : "f"(gate), "f"(limit));
  asm("min.NaN.xorsign.abs.f32 %0, %1, %2;" : "=f"(up) : "f"(up), "f"(limit));
  float decay = __fmul_rn(gate, -1.442695041f);
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(decay));
  return __fmul_rn(__fmul_rn(gate, reciprocal(__fadd_rn(decay, 1.f))), up);
}

// Or -1, for an id of no expert.
__device__ inline int expert_of(const void* ids, bool has_wide_ids, long long pair, int experts) {
  const long long id = has_wide_ids ? __ldcg((const long long*)ids + pair) : __ldcg((const int*)ids + pair);
  return id >= 0 && id < experts ? id : -1;
}

// For scales, whose next lie in the same line.
template <int BYTES>
__device__ inline void cp_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(smem_address(to)), "l"(from), "n"(BYTES)
               : "memory");
}

// Unlike a test of the lane, this lets the compiler keep a TMA copy's operands in uniform registers.
__device__ inline bool elect_one() {
  int is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

// Its lines are the first to leave the L2 cache.
__device__ inline void tma_load_once(void* to, const TensorMap& map, int byte, int row, int expert, Mbarrier& full_barrier) {
  constexpr unsigned long long EVICT_FIRST = EVICTS ? 0x12f0000000000000 : 0x1000000000000000;  // What createpolicy gives.
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(smem_address(to)),
      "l"(&map), "r"(byte), "r"(row), "r"(expert), "r"(smem_address(&full_barrier)), "l"(EVICT_FIRST)
      : "memory");
}

// Some of an expert's rows, once sorted.
struct __align__(16) Group {
  int expert, first_row, rows;
  int stored;  // Warps' results of the first GEMM.
};

struct __align__(16) Schedule {
  int taken[2];  // Tiles that each GEMM's blocks have drawn.
  int count, rows;
  Group groups[1];  // And so on.
};
