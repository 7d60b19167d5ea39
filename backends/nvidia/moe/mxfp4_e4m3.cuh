// Widens MXFP4 to e4m3, for activations in fp8.
//
// Half h of a lane's word i goes to the tensor cores at 32 i + 16 h + 4 t. A block's scale goes into the exponents,
// relative to a unit that its row's sums are kept in. e4m3 has room for 12 binades of scales, and 3 more among its
// subnormals. When a chunk's scales leave that window, the unit moves and the sums are rescaled.

#pragma once
#include "mxfp4.cuh"

constexpr int WINDOW = 12, LEAST_UNIT = 60, NAN_SCALE = 255;

__device__ inline float power_of_two(int exponent) {
  float power = exponent;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}

// The eight magnitudes under one scale.
struct Magnitudes {
  unsigned lower, upper;

  // `offset` is within the window.
  __device__ static Magnitudes exact(unsigned offset) {
    return {0x14100800 + offset * 0x08080800, 0x24201c18 + offset * 0x08080808};
  }
  __device__ static Magnitudes rounded(int offset) {
    const float one = power_of_two(offset - 5);
    return {to_e4m3(0, 0.5f * one) | to_e4m3(one, 1.5f * one) << 16,
            to_e4m3(2 * one, 3 * one) | to_e4m3(4 * one, 6 * one) << 16};
  }

  __device__ void widen(unsigned& first, unsigned& second, unsigned word) const {
    const unsigned sizes = word & 0x77777777, even = word << 4;
    auto look_up = [&](unsigned selectors) {
      asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selectors) : "r"(lower), "r"(upper));
      return selectors;
    };
    first = look_up(sizes) | __byte_perm(even, word, 0x5140) & 0x80808080;
    second = look_up(sizes >> 16) | __byte_perm(even, word, 0x7362) & 0x80808080;
  }
};

// The scale at the bottom of a row's window. All lanes of a quad have the same.
struct Unit {
  int scale = -NAN_SCALE;

  __device__ bool holds(int other) const { return unsigned(other - scale) < WINDOW; }
  __device__ float value() const { return power_of_two(scale - 127 + 5); }

  // Centres the window on the quad's scales, or else keeps their largest in it. Returns the factor for the sums.
  __device__ float move(int own) {
    int most = own, least = own;
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      most = max(most, __shfl_xor_sync(ALL_LANES, most, distance));
      least = min(least, __shfl_xor_sync(ALL_LANES, least, distance));
    }
    const int before = scale;
    scale = min(max(max((most + least) / 2 - WINDOW / 2 + 1, most - WINDOW + 1), LEAST_UNIT), NAN_SCALE - WINDOW);
    return most == NAN_SCALE ? __int_as_float(0x7fffffff) : power_of_two(before - scale);
  }
};

// For a lane's two rows. All of a warp's units move at once, so the bits depend on which 16 rows it has.
struct E4m3Widener {
  Unit units[2];
  Magnitudes magnitudes[2];

  template <int COLUMNS>
  __device__ void set_scales(const int (&scales)[2], float* sums) {
#pragma unroll
    for (int half = 0; half < 2; ++half) magnitudes[half] = Magnitudes::exact(scales[half] - units[half].scale);
    if (__all_sync(ALL_LANES, units[0].holds(scales[0]) & units[1].holds(scales[1]))) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = units[half].move(scales[half]);
      magnitudes[half] = Magnitudes::rounded(scales[half] - units[half].scale);
#pragma unroll
      for (int i = 0; i < COLUMNS / 4; ++i)
        asm volatile("mul.f32 %0, %0, %1;" : "+f"(sums[i / 2 * 4 + 2 * half + i % 2]) : "f"(factor));
    }
  }
  __device__ void widen(unsigned (*left)[4], int half, const Uint4& words, int word) const {
    magnitudes[half].widen(left[0][half], left[0][half + 2], words.pair[word]);
  }
  __device__ float gain(int half) const { return units[half].value(); }
};

// Rounds a row of activations under one scale.
struct RowScale {
  float scale, inverse;

  __device__ RowScale(unsigned largest) : scale(low(largest) / 448), inverse(reciprocal(scale)) {}

  template <bool IS_PAIRED>
  __device__ uint2 rounded(const Uint4& values) const {
    auto scaled = [&](int i) { return value_at(values, IS_PAIRED ? paired_place(i) : i) * inverse; };
    auto two = [&](int i) { return to_e4m3(scaled(2 * i), scaled(2 * i + 1)); };
    return {two(0) | two(1) << 16, two(2) | two(3) << 16};
  }
};
