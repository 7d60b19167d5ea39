// Multiplies MXFP4 by one token in integers, which takes half the instructions of widening it to bf16.
//
// Twice an e2m1 value is an integer. Each block of 32 activations is rounded to 16 bits under a scale of its own, which
// is far finer than fp8. Its two bytes go to two columns of the MMA that no other block of the chunk uses, so a lane
// gets the sums of its own block, and scales them afterwards.

#pragma once
#include "mxfp4.cuh"

struct __align__(16) RoundedChunk {
  uint2 digits[2][4][2][2];  // By half of the block, block, digit and word.
  float scales[4];

  // The four lanes of a quad have a block. `word` counts from the start of the chunk.
  __device__ void store(const Uint4& values, int word, bool is_wanted) {
    constexpr float LARGEST = 127 * 256, ROUNDER = 0x1.8p23f + 128;  // The lower digit is signed too.
    unsigned most = largest_magnitude(largest_magnitudes(values, 0));
    most = max(most, __shfl_xor_sync(ALL_LANES, most, 1)), most = max(most, __shfl_xor_sync(ALL_LANES, most, 2));
    const float scale = low(most) * (1 / LARGEST), inverse = reciprocal(scale);
    auto rounded = [&](int i) { return __float_as_uint(fmaf(value_at(values, i), inverse, ROUNDER)); };
    auto two = [&](int i) { return __byte_perm(rounded(i), rounded(i + 1), 0x5140); };
    auto four = [&](int i, int digit) { return __byte_perm(two(i), two(i + 2), digit ? 0x7632 : 0x5410); };
    if (!is_wanted) return;
    auto& block = digits[word / 2 % 2][word / 4];
    block[0][word % 2] = {four(0, 0) ^ 0x80808080, four(4, 0) ^ 0x80808080};
    block[1][word % 2] = {four(0, 1), four(4, 1)};
    scales[word / 4] = scale / 2;
  }
};

__device__ inline void mma_m16n8k32(int (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Twice the first four values of a word. A nibble's sign makes prmt give the top bit of its entry, so 0.
__device__ inline unsigned positive_values(unsigned word) {
  const unsigned lower = 0x03020100 | threadIdx.z;  // Which is 0. A constant would be moved to a register for each use.
  asm("prmt.b32 %0, %1, 0x0c080604, %0;" : "+r"(word) : "r"(lower));
  return word;
}

struct IntegerSums {
  float sums[2] = {};
  Uint4 columns[2] = {};  // They stay 0 in the lanes whose column is another block's.

  __device__ void add(const RoundedChunk& inputs, const Uint4 (&words)[2], const unsigned (&scales)[2]) {
    const int block = threadIdx.x % 4, column = threadIdx.x % 32 / 4;
    if (column / 2 == block)
#pragma unroll
      for (int i = 0; i < 2; ++i) columns[i] = ((const Uint4*)inputs.digits[i])[column];
    int products[2][4] = {};  // Of the positive weights, and of the negative ones.
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int word = i / 2;
      const unsigned signs = i % 2 * 0x88888888;
      const unsigned first = words[0].pair[word] ^ signs, second = words[1].pair[word] ^ signs;
      const unsigned left[4] = {positive_values(first), positive_values(second), positive_values(first >> 16),
                                positive_values(second >> 16)};
      mma_m16n8k32(products[i % 2], left, columns[word / 2].pair[word % 2 * 2], columns[word / 2].pair[word % 2 * 2 + 1]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto digit = [&](int i) { return products[0][2 * half + i] - products[1][2 * half + i]; };
      float scale;
      asm("shl.b32 %0, %1, 23;" : "=r"((unsigned&)scale) : "r"(scales[half]));
      sums[half] = fmaf((digit(0) + 256 * digit(1)) * inputs.scales[block], scale, sums[half]);
    }
  }

  __device__ float total(int half) const {
    float sum = sums[half] + __shfl_xor_sync(ALL_LANES, sums[half], 1);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    return fmaf(sum, 0, sum);  // The scale that stands for NaN was taken for infinity.
  }
};
