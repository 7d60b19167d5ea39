// What the kernels of fused_moe on MXFP4 share. For bf16 activations they widen the weights in registers, exactly, and
// add the products of a row in one order, so all give the same bits.
//
// The weights keep the checkpoint's order, in chunks of 128 values. Lane t of a quad takes block t of a chunk:
// 32 values with one scale, in words i = 0 to 3. Pair j of word i holds values 32 t + 8 i + j and 4 more, and goes to
// the tensor cores at 32 i + 8 j + 2 t. It is the activations that are permuted to match.

#pragma once
#define WGMMA_N 128
#include "wgmma.cuh"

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

// The left operands of two MMAs, from a word of each of a lane's two rows.
__device__ inline void widen(unsigned (&first)[4], unsigned (&second)[4], int row, unsigned word, unsigned scale) {
  const unsigned lower = merge_signs(word << 8, word << 2), upper = merge_signs(word, word >> 6);
  auto top = [&](unsigned nibbles) { return multiply_pairs(nibbles & 0x81c081c0, scale); };
  first[row] = top(lower << 4), first[row + 2] = top(lower);
  second[row] = top(upper << 4), second[row + 2] = top(upper);
}

// Eight activations, paired as a word's weights are.
__device__ inline Uint4 paired(const Uint4& values) {
  return {__byte_perm(values.pair[0], values.pair[2], 0x5410), __byte_perm(values.pair[0], values.pair[2], 0x7632),
          __byte_perm(values.pair[1], values.pair[3], 0x5410), __byte_perm(values.pair[1], values.pair[3], 0x7632)};
}

// Where value i of eight lies once they are paired.
__device__ constexpr int paired_place(int i) { return i % 4 * 2 + i / 4; }

__device__ inline float value_at(const Uint4& values, int i) {
  return i % 2 ? high(values.pair[i / 2]) : low(values.pair[i / 2]);
}

// In each half. They are compared as integers, so that NaN is the largest.
__device__ inline unsigned largest_magnitudes(const Uint4& values, unsigned most) {
#pragma unroll
  for (const unsigned pair : values.pair) most = __vmaxu2(most, pair & 0x7fff7fff);
  return most;
}

// Of both halves, and at least 2^-100, so that a scale made of it has a reciprocal.
__device__ inline unsigned largest_magnitude(unsigned halves) { return max(max(halves >> 16, halves & 0xffff), 0x0d80); }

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

// Packed weights lie in tiles of 128 rows by 128 bytes, which memory delivers faster than as many pieces of rows.
constexpr int TILE_SIDE = 128;

// L2 policies, as createpolicy gives them.
constexpr unsigned long long EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12f0000000000000;

template <int DEPTH>
__device__ inline void tma_load_weights(void* to, const TensorMap& map, bool is_tiled, unsigned byte, unsigned row,
                                        int expert, unsigned long long policy, Mbarrier& full_barrier) {
  if (is_tiled) row = row / TILE_SIDE * (DEPTH / 2) + byte / TILE_SIDE * TILE_SIDE + row % TILE_SIDE, byte %= TILE_SIDE;
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(smem_address(to)),
      "l"(&map), "r"(byte), "r"(row), "r"(expert), "r"(smem_address(&full_barrier)), "l"(policy)
      : "memory");
}

// Some of an expert's rows, once sorted.
struct __align__(16) Group {
  int expert, first_row, rows;
  int stores;  // Counts the first GEMM's, and then in fp8 the rows that are quantised.

  // By a whole warp.
  __device__ void announce(int count) {
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(&stores), "r"(count) : "memory");
  }
  __device__ void wait_for(int count) const {
    int seen;
    auto acquire = [&] { asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(&stores) : "memory"); };
    if (acquire(), seen >= count) return;
    do __nanosleep(500);  // Gently and with no acquire, which empties an L1 cache that the first GEMM may be using.
    while (*(const volatile int*)&stores < count);
    acquire();
  }
};

// For a group, one from each warp of each tile.
__device__ constexpr int stores_of_up(int columns) { return columns / 8; }

struct __align__(16) Schedule {
  int taken[2];  // Tiles that each GEMM's blocks have drawn.
  int count;
  Group groups[1];  // And so on.
};
