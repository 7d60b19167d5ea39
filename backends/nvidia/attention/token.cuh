// Where a key lies in its cache.

#pragma once
#include "common.cuh"

// Never a branch, which would keep the loads of several tokens from overlapping.
__device__ inline int either(bool is_first, int first, int second) {
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.b32 %0, %0, %1, p; }"
      : "+r"(first)
      : "r"(second), "r"((int)is_first));
  return first;
}
template <typename Wide>
__device__ inline Wide either_wide(bool is_first, Wide first, Wide second) {
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.b64 %0, %0, %1, p; }"
      : "+l"(first)
      : "l"(second), "r"((int)is_first));
  return first;
}

struct Token {
  const char* values;
  int to_scales;
  bool is_key;  // Otherwise the others mean nothing.

  __device__ const char* values_or(const char* hole) const { return either_wide(is_key, values, hole); }
};
