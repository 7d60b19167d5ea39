// Multiplies MXFP4 by one token in e4m3, to the bits of mxfp4_tiles.cu. That takes wgmma, since mma.sync adds otherwise.
//
// The four warps of a warpgroup may have different experts. So each row of the token's inputs is a column of the right
// operand, and a warp keeps only its own. The columns past ROWS overlap what follows them, and nobody reads their sums.

#pragma once
#include "mxfp4_e4m3.cuh"

template <int ROWS, int CHUNKS>
struct E4m3Inputs {
  static_assert(ROWS <= 8);
  __align__(128) Uint4 sixteens[8 * CHUNKS][ROWS];  // Not swizzled.
  unsigned largest[ROWS];

  __device__ void init() {
    if (threadIdx.x < ROWS) largest[threadIdx.x] = 0;
    __syncthreads();
  }

  // By the whole block. A thread has every `threads`th of the rows' vectors.
  template <int EACH>
  __device__ void store(const Uint4 (&vectors)[EACH], int threads) {
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const unsigned at = threadIdx.x + i * threads, row = at / (16 * CHUNKS);
      const unsigned lanes = CHUNKS % 2 ? 0xffff << (threadIdx.x & 16) : ALL_LANES;
      const unsigned most = __reduce_max_sync(lanes, largest_magnitude(largest_magnitudes(vectors[i], 0)));
      if (row < ROWS && at % (CHUNKS % 2 ? 16 : 32) == 0) atomicMax(largest + row, most);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const unsigned at = threadIdx.x + i * threads, row = at / (16 * CHUNKS);
      if (row >= ROWS) break;
      const uint2 bytes = RowScale(largest[row]).rounded<false>(vectors[i]);
      const int first = at / 16 % CHUNKS * 8 + at % 4 * 2, block = at / 4 % 4;
      sixteens[first][row].pair[block] = bytes.x, sixteens[first + 1][row].pair[block] = bytes.y;
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
};

struct E4m3Sums {
  float sums[4] = {};
  E4m3Widener widener;

  template <int ROWS, int CHUNKS>
  __device__ void add(const E4m3Inputs<ROWS, CHUNKS>& inputs, int, int chunk, const Uint4 (&words)[2],
                      const unsigned (&scales)[2]) {
    widener.set_scales<8>({(int)scales[0], (int)scales[1]}, sums);
    unsigned left[4][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) widener.widen(left + i / 2, i % 2, words[i % 2], i / 2);
#pragma unroll
    for (auto& operand : left) asm volatile("" : "+r"(operand[0]), "+r"(operand[1]), "+r"(operand[2]), "+r"(operand[3]));
    // Both of the descriptor's strides are that from one 16 bytes of K to the next.
    const unsigned right = smem_descriptor((const char*)inputs.sixteens) + 8 * ROWS * chunk + (ROWS << 16);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm volatile("{ .reg .b64 b; mov.b64 b, {%8, %9}; wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3"
                   " {%0,%1,%2,%3}, {%4,%5,%6,%7}, b, 1, 1, 1; }"
                   : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                   : "r"(left[i][0]), "r"(left[i][1]), "r"(left[i][2]), "r"(left[i][3]), "r"(right + 2 * ROWS * i),
                     "n"(ROWS));
    wgmma_commit();
    wgmma_wait<0>();
    asm volatile("" : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])::"memory");
  }

  template <int ROWS, int CHUNKS>
  __device__ float total(const E4m3Inputs<ROWS, CHUNKS>& inputs, int row, int half) const {
    const float sum = __shfl_sync(ALL_LANES, row % 2 ? sums[2 * half + 1] : sums[2 * half], row / 2, 4);
    return sum * widener.gain(half) * RowScale(inputs.largest[row]).scale;
  }
};
