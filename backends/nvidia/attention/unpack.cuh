// Turns the fp8 of a packed cache into bf16, without the slow conversion instructions. Placed in a bf16, an fp8's
// bits are its value over 2^120, or 2^119 for e4m3fnuz: that is the shift. The code for NaN comes out as a number.
//
// Defined by the caller: IS_PACKED, and HAS_TAIL if a key has 64 more columns than its value, as in DeepSeek-V3.2.

#pragma once
#include "common.cuh"

// Of 64 columns in fp8, and where the rotary ones start. With a tail, the four f32 scales lie just before those.
constexpr int PACKED_GROUPS = HAS_TAIL ? 8 : 7, ROTARY_START = HAS_TAIL ? 528 : 448, PACKED_BYTES = ROTARY_START + 128;
// An exponent is biased. That of an f32 scale keeps the fraction that a bf16 has room for, so a power of two is exact.
constexpr int FRACTION_BITS = HAS_TAIL ? 7 : 0, LARGEST_EXPONENT = 254 << FRACTION_BITS;

// From a scale's byte, or from the bits of its f32.
__device__ inline int exponent_of(unsigned scale, int shift) {
  return (HAS_TAIL ? (scale + 0x8000) >> 16 : scale) + (shift << FRACTION_BITS);
}

__device__ inline unsigned times_power_of_two(unsigned pair, int exponent) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(exponent * (0x00800080u >> FRACTION_BITS)));
  return pair;
}

// Eight values of 16. Of an exponent above the largest, the rest is still owed.
__device__ inline Uint4 unpacked(const Uint4& stored, int half, int exponent) {
  Uint4 vector;
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    unsigned extended;  // Each byte with its sign, to 16 bits.
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(stored.pair[2 * half + p / 2]), "r"(p % 2 ? 0xb3a2 : 0x9180));
    vector.pair[p] = times_power_of_two(extended * 16 & 0x87f087f0u, min(exponent, LARGEST_EXPONENT));
  }
  return vector;
}
__device__ inline unsigned with_what_is_owed(unsigned pair, int exponent) {
  return times_power_of_two(pair, (127 << FRACTION_BITS) + max(exponent - LARGEST_EXPONENT, 0));
}

__device__ inline void store_shared(unsigned address, const Uint4& vector) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(vector.pair[0]), "r"(vector.pair[1]),
               "r"(vector.pair[2]), "r"(vector.pair[3])
               : "memory");
}

// For 16 values in a swizzled row. `offset` is a multiple of eight rows.
__device__ inline void store_unpacked(unsigned address, int offset, const Uint4& stored, int exponent) {
  const Uint4 first = unpacked(stored, 0, exponent), second = unpacked(stored, 1, exponent);
  store_shared(address + offset, first), store_shared((address ^ 16) + offset, second);
}
// Only groups that reach beyond 30000 need this.
__device__ inline void settle_unpacked(unsigned address, int exponent) {
#pragma unroll 1
  for (int offset = 0; offset < 32; offset += 4) {
    unsigned pair;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(pair) : "r"(address ^ offset) : "memory");
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address ^ offset), "r"(with_what_is_owed(pair, exponent)) : "memory");
  }
}

// A hole leaves the bytes as they were. Any bytes unpack to finite values, which its weight of 0 takes out.
__device__ inline void load_unless_hole(Uint4& stored, const char* token, int offset) {
  asm volatile("{ .reg .pred is_key; setp.ne.b64 is_key, %4, 0; @is_key ld.global.cg.v4.b32 {%0,%1,%2,%3}, [%5]; }"
               : "+r"(stored.pair[0]), "+r"(stored.pair[1]), "+r"(stored.pair[2]), "+r"(stored.pair[3])
               : "l"(token), "l"(token + offset));
}

// 16 bytes without a register; zeros for a hole.
__device__ inline void copy_or_clear(unsigned address, const char* token, int offset) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(token + offset), "r"(token ? 16 : 0)
               : "memory");
}
