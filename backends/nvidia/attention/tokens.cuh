// A key's entry in a slot list or a page table, and its place in the cache.

#pragma once
#include "common.cuh"

// The words of an entry. Nothing looks at them before `token`, so several can be on their way.
struct Slot {
  unsigned low = ~0u, high = 0;
};

__device__ inline void load_if(bool is_wanted, unsigned& word, const char* from) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.cg.b32 %0, [%1]; }"
               : "+r"(word)
               : "l"(from), "r"((int)is_wanted));
}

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

// Where keys `lane` and `32 + lane` of a tile are. Null for a hole.
template <typename Tiles>
__device__ inline void find_tokens(const Tiles& tiles, int tile, const char* (&tokens)[2]) {
  const int lane = threadIdx.x % 32;
  const Slot slots[] = {tiles.slot(tile, lane), tiles.slot(tile, 32 + lane)};
#pragma unroll
  for (int i = 0; i < 2; ++i) tokens[i] = tiles.token(tile, 32 * i + lane, slots[i]).values_or(nullptr);
}
