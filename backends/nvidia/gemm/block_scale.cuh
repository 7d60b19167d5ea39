// A block scale, stored as f32 or as e8m0.

#pragma once

template <bool IS_EXPONENT>
struct BlockScale {
  float value;
  __device__ operator float() const { return value; }
  __device__ void pin() {}
};

template <>
struct BlockScale<true> {
  unsigned char exponent;
  // The bit below the exponent makes 2^-127 of 0, and NaN of 255.
  __device__ operator float() const {
    return __int_as_float(exponent << 23 | (exponent == 0 || exponent == 255) << 22);
  }
  // Keeps the widening, which waits for the load, from moving up past this point.
  __device__ void pin() { exponent = __shfl_sync(~0u, exponent, threadIdx.x); }
};
