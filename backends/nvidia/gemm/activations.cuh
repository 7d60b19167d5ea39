// The input of a linear layer: normed, gated or rotated back, and quantised in groups of 128 by teams of 8 lanes.
// Every rounding is spelt out, so that all kernels which include this get the same bits.
//
// Defined by the caller: K, IS_FP16, GAIN_BITS (0 without a norm) and IS_GAIN_FP16, IS_GATED,
// ROTARY (0 without a rotation), HEAD_DIM and POSITION_BITS. With IS_CONTIGUOUS, a lane's 16 values lie together.

#pragma once
#include "softmax.cuh"

#ifndef IS_CONTIGUOUS
#define IS_CONTIGUOUS 0
#endif

constexpr int GROUP = 128, TEAM = 8, ALL_STEPS = K / GROUP;
constexpr float LARGEST_FP8 = 448.f, LEAST_AMAX = 1e-30f;

// Unlike fminf and fmaxf, these keep a NaN.
__device__ inline float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}
__device__ inline float within(float value, float limit) {
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

// A lane has twice 8 values.
struct Loaded {
  Uint4 values[2], up[IS_GATED ? 2 : 1], gains[2][GAIN_BITS == 32 ? 2 : 1];
  int position;
};

struct Angles {
  Float4 cos[2], sin[2];
};

struct Quantised {
  uint2 bytes[2];
  float scale, squares;  // Of the whole group. The scale still lacks the norm's factor.
};

struct Activations {
  const Half* x;
  const void* table;  // The norm's weight, or cos_sin.
  const void* positions;
  long long row_stride;
  float number;  // The norm's eps, or SwiGLU's limit.
  int last_position;

  static __device__ int column(int step, int half) {
    const int lane = threadIdx.x % TEAM;
    return step * GROUP + (IS_CONTIGUOUS ? lane * 16 + half * 8 : half * GROUP / 2 + lane * 8);
  }
  static __device__ int rotary_channel(int step, int half) {
    return (unsigned)column(step, half) % HEAD_DIM - (HEAD_DIM - ROTARY);
  }

  // Past the L1 cache, so that a guess before the PDL wait leaves nothing stale there.
  __device__ int position(int row) const {
    if (!ROTARY) return 0;
    if (POSITION_BITS == 32) return min(max(__ldcg((const int*)positions + row), 0), last_position);
    return min(max(__ldcg((const long long*)positions + row), 0ll), (long long)last_position);
  }

  __device__ Angles angles(int position, int step) const {
    Angles angles;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (const int channel = rotary_channel(step, half); ROTARY && channel >= 0) {
        const float* first = (const float*)table + (long long)position * ROTARY + channel / 2;
        angles.cos[half] = *(const Float4*)first, angles.sin[half] = *(const Float4*)(first + ROTARY / 2);
      }
    return angles;
  }

  __device__ Loaded load(int row, int step) const {
    Loaded loaded;
    loaded.position = position(row);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Half* first = x + row * row_stride + column(step, half);
      loaded.values[half] = *(const Uint4*)first;
      if (IS_GATED) loaded.up[half] = *(const Uint4*)(first + K);
#pragma unroll
      for (int i = 0; i < GAIN_BITS / 16; ++i)
        loaded.gains[half][i] = *(const Uint4*)((const char*)table + column(step, half) * (GAIN_BITS / 8) + 16 * i);
    }
    return loaded;
  }

  __device__ void apply_gain(float* values, const Uint4* gains) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 pair = widened<IS_GAIN_FP16>(gains->pair[i / 2]);
      const float gain = GAIN_BITS == 32 ? __uint_as_float(gains[i / 4].pair[i % 4]) : i % 2 ? pair.y : pair.x;
      values[i] = __fmul_rn(values[i], gain);
    }
  }

  __device__ void apply_gate(float* values, const Uint4& up) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 others = widened<IS_FP16>(up.pair[i / 2]);
      const float gate = at_most(values[i], number), other = within(i % 2 ? others.y : others.x, number);
      const float sigmoid = reciprocal(__fadd_rn(1.f, exp2_approx(gate * -LOG2_E)));
      values[i] = __fmul_rn(__fmul_rn(gate, sigmoid), other);
    }
  }

  __device__ void rotate_back(float* values, const Float4& cos, const Float4& sin) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float a = values[2 * i], b = values[2 * i + 1];
      values[2 * i] = fmaf(a, cos.at[i], __fmul_rn(b, sin.at[i]));
      values[2 * i + 1] = fmaf(b, cos.at[i], -__fmul_rn(a, sin.at[i]));
    }
  }

  // A lane's values as the product takes them, but for the norm's factor. Returns the sum of x's squares.
  __device__ float transform(const Loaded& loaded, const Angles& angles, int step, float (&values)[16]) const {
    float squares = 0.f;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* own = values + 8 * half;
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const float2 both = widened<IS_FP16>(loaded.values[half].pair[i / 2]);
        own[i] = both.x, own[i + 1] = both.y, squares = fmaf(both.y, both.y, fmaf(both.x, both.x, squares));
      }
      if (GAIN_BITS) apply_gain(own, loaded.gains[half]);
      if (IS_GATED) apply_gate(own, loaded.up[half]);
      if (ROTARY && rotary_channel(step, half) >= 0) rotate_back(own, angles.cos[half], angles.sin[half]);
    }
    return squares;
  }

  // The whole warp must call it.
  __device__ Quantised quantised(const Loaded& loaded, int step) const {
    float values[16], amax = LEAST_AMAX, squares = transform(loaded, angles(loaded.position, step), step, values);
    if (GAIN_BITS || IS_GATED || ROTARY) {
#pragma unroll
      for (int i = 0; i < 16; i += 2) amax = fmaxf(amax, fmaxf(fabsf(values[i]), fabsf(values[i + 1])));
    } else {  // Two at a time.
      unsigned pair = loaded.values[0].pair[0];
#pragma unroll
      for (int i = 1; i < 8; ++i)
        asm("max.xorsign.abs." HALF_TYPE "x2 %0, %0, %1;" : "+r"(pair) : "r"(loaded.values[i / 4].pair[i % 4]));
      const float2 both = widened<IS_FP16>(pair);
      amax = fmaxf(amax, fmaxf(fabsf(both.x), fabsf(both.y)));
    }
#pragma unroll
    for (int distance = 1; distance < TEAM; distance *= 2) {
      amax = fmaxf(amax, __shfl_xor_sync(ALL_LANES, amax, distance));
      if (GAIN_BITS) squares += __shfl_xor_sync(ALL_LANES, squares, distance);
    }
    const float scale = __fmul_rn(amax, 1 / LARGEST_FP8), inverse = reciprocal(scale);
    return {{{as_fp8(values, inverse), as_fp8(values + 4, inverse)},
             {as_fp8(values + 8, inverse), as_fp8(values + 12, inverse)}},
            scale,
            squares};
  }

  // From the squares of each of a row's groups.
  __device__ float norm_factor(const float* squares) const {
    float sum = 0.f;
#pragma unroll 8
    for (int step = 0; step < ALL_STEPS; ++step) sum += squares[step];
    return rsqrtf(fmaf(sum, 1.f / K, number));
  }
};
