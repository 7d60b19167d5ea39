// wgmma on bf16, or on e4m3 under IS_SCALED, with its left operand in registers, for any multiple of 8 columns up to 128.

#pragma once
#define WGMMA_N 128
#include "wgmma.cuh"

#define SUMS_1 "%0,%1,%2,%3"
#define SUMS_2 SUMS_1 ",%4,%5,%6,%7"
#define SUMS_3 SUMS_2 ",%8,%9,%10,%11"
#define SUMS_4 SUMS_3 ",%12,%13,%14,%15"
#define SUMS_5 SUMS_4 ",%16,%17,%18,%19"
#define SUMS_6 SUMS_5 ",%20,%21,%22,%23"
#define SUMS_7 SUMS_6 ",%24,%25,%26,%27"
#define SUMS_8 SUMS_7 ",%28,%29,%30,%31"
#define SUMS_9 SUMS_8 ",%32,%33,%34,%35"
#define SUMS_10 SUMS_9 ",%36,%37,%38,%39"
#define SUMS_11 SUMS_10 ",%40,%41,%42,%43"
#define SUMS_12 SUMS_11 ",%44,%45,%46,%47"
#define SUMS_13 SUMS_12 ",%48,%49,%50,%51"
#define SUMS_14 SUMS_13 ",%52,%53,%54,%55"
#define SUMS_15 SUMS_14 ",%56,%57,%58,%59"
#define SUMS_16 SUMS_15 ",%60,%61,%62,%63"
#if IS_SCALED
#define RIGHT_LAYOUT ""
#else
#define RIGHT_LAYOUT ", 0"
#endif
#define WGMMA_OF(eights, columns)                                                                       \
  if constexpr (COLUMNS == columns)                                                                     \
    asm volatile("{ .reg .b64 b; mov.b64 b, {%68, 0x40000040}; wgmma.mma_async.sync.aligned.m64n" #columns \
                 TYPES " {" SUMS_##eights "}, {%64,%65,%66,%67}, b, 1, 1, 1" RIGHT_LAYOUT "; }"         \
                 : ACCUMULATORS                                                                         \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right));

// Adds to the accumulator's first COLUMNS. `right` is the descriptor of 32 bytes of K, in the 128-byte swizzle.
template <int COLUMNS>
__device__ inline void wgmma_from_registers(Accumulator& sums, const unsigned (&left)[4], unsigned right) {
  float(&at)[64] = sums.at;
  WGMMA_OF(1, 8) WGMMA_OF(2, 16) WGMMA_OF(3, 24) WGMMA_OF(4, 32) WGMMA_OF(5, 40) WGMMA_OF(6, 48)
  WGMMA_OF(7, 56) WGMMA_OF(8, 64) WGMMA_OF(9, 72) WGMMA_OF(10, 80) WGMMA_OF(11, 88)
  WGMMA_OF(12, 96) WGMMA_OF(13, 104) WGMMA_OF(14, 112) WGMMA_OF(15, 120) WGMMA_OF(16, 128)
}
