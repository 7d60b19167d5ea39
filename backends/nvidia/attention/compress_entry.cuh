// For compress.cu: RoPE and the two caches' formats. A lane holds four neighbouring channels.

#pragma once
#include "head_fp8.cuh"

// Of the norm, in fp32, bf16 or fp16.
struct __align__(4 * WEIGHT_BYTES) Gains {
  unsigned words[WEIGHT_BYTES];

  __device__ float operator[](int i) const {
    if (WEIGHT_BYTES == 4) return __uint_as_float(words[i]);
    if (!WEIGHT_IS_FP16) return i % 2 ? high(words[i / 2]) : low(words[i / 2]);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((Half)(words[i / 2] >> i % 2 * 16)));
    return value;
  }
};

// It turns the last R of D columns.
struct Rotation {
  float2 cos, sin;

  __device__ void load(const float* angles, int column) {
    const int pair = (column - (D - R)) / 2;
    if (pair >= 0) cos = *(const float2*)(angles + pair), sin = *(const float2*)(angles + R / 2 + pair);
  }

  __device__ void apply(float (&values)[4], int column) const {
    auto turn = [](float& first, float& second, float cos, float sin) {
      const float a = first, b = second;
      first = fmaf(a, cos, -(b * sin)), second = fmaf(b, cos, a * sin);
    };
    if (column >= D - R) turn(values[0], values[1], cos.x, sin.x), turn(values[2], values[3], cos.y, sin.y);
  }
};

__device__ inline void store_as_fp8(char* to, const float (&values)[4], float factor) {
  unsigned short pairs[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(pairs[i])
        : "f"(values[2 * i + 1] * factor), "f"(values[2 * i] * factor));
  *(ushort2*)to = {pairs[0], pairs[1]};
}

// 448 values in fp8 and 64 in bf16, and the exponents after all of the page's values.
__device__ inline void store_packed(char* page, int place, int column, const float (&values)[4]) {
  // Less the bits of 448, and rounded up: the exponent of amax / 448.
  const unsigned bits = __float_as_uint(fmaxf(amax_over<16>(values), LEAST_AMAX)) - 0x43e00000u;
  const unsigned scale = (bits + 0x3fffffffu) & 0x7f800000u;
  char* const token = page + place * 576;
  if (column < 448)
    store_as_fp8(token + column, values, __uint_as_float(0x7f000000u - scale));
  else
    *(uint2*)(token + 2 * column - 448) = {pack(values[0], values[1]), pack(values[2], values[3])};
  if (column % 64 == 0) page[PAGE_SIZE * 576 + place * 8 + column / 64] = column < 448 ? scale >> 23 : 0;
}

// 128 values in fp8, and the fp32 scales after all of the page's values.
__device__ inline void store_for_indexer(char* page, int place, int column, float (&values)[4]) {
  if (HADAMARD) hadamard(values);
  const float scale = scale_of_head(values);
  store_as_fp8(page + place * 128 + column, values, reciprocal(scale) * GAIN);
  if (column == 0) ((float*)(page + PAGE_SIZE * 128))[place] = scale;
}
