// gemm_bf16_fp32 for few rows, in one launch. A block takes a small tile and splits K among its threads, so that
// every load is coalesced and goes straight to registers. The order of a sum depends on K alone.
//
// The tensor cores spare the unpacking. Each quad of lanes holds its own stretch of K as one row of the MMA's A and
// one column of its B, so the diagonal of the result has the eight quads' dot products, and the rest is ignored.
//
// Defined by the caller: K, IS_ALIGNED (rows are whole uint4), ROWS (at least `tile_rows`), COLUMNS (at most n),
// PREFETCH_BYTES (of each row of b) and PARTS. If that is not 0, a sum has the bits that cluster_gemm.cu gives it with
// so many splits: a quad then takes one of that kernel's steps, and they are added in its order.

#include "common.cuh"

constexpr int THREADS = 256, QUADS = THREADS / 4, SPAN = 8 * THREADS;
constexpr int STEPS = K > SPAN || PARTS ? 2 : 1;  // Loads in flight for each row.
constexpr int PAIRS = (COLUMNS + 1) / 2;  // Two columns fill the 16 rows of A.
constexpr int SUM_LANES = 8;              // That add up the quads' sums for a pair.
static_assert(ROWS * PAIRS * SUM_LANES <= THREADS && PARTS <= SUM_LANES);
// A thread's first value, and how far its next load lies beyond.
__device__ inline int own_start() { return PARTS ? threadIdx.x / 4 * 64 + threadIdx.x % 4 * 8 : threadIdx.x * 8; }
constexpr int NEXT_LOAD = PARTS ? 32 : SPAN;
constexpr int SUMS = PARTS ? (K + 63) / 64 : QUADS;

// Safe before the PDL wait, as `prefetch_l2` is.
__device__ inline void bulk_prefetch_l2(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// Uint4 values, with zeros in place of those past the `valid` that the row has left.
template <bool IS_STREAMED>
__device__ inline Uint4 load_vector(const Half* first, long long stride, int valid) {
  Uint4 values = {};
  if (!IS_ALIGNED) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (i < valid) values.pair[i / 2] |= (unsigned)first[i * stride] << i % 2 * 16;
  } else if (valid > 0) {
    values = IS_STREAMED ? load_streaming(first) : *(const Uint4*)first;
  }
  return values;
}

// Each MMA must get 16 neighbouring values, as in wgmma, but two lanes hold them.
__device__ inline void regroup(Uint4 (&values)[STEPS]) {
  const bool is_upper = threadIdx.x & 2;
#pragma unroll
  for (int i = 0; i < 2 * STEPS; ++i) {
    unsigned &first = values[i / 2].pair[i % 2], &second = values[i / 2].pair[2 + i % 2];
    const unsigned other = __shfl_xor_sync(ALL_LANES, is_upper ? first : second, 2);
    first = is_upper ? other : first, second = is_upper ? second : other;
  }
}

// Even lanes get the pair's first column, and odd lanes its second.
__device__ inline float sum_of_quads(const float2* sums, int lane) {
  const float4* own = (const float4*)sums + lane;
  float2 sum = {own->x + own->z, own->y + own->w};
#pragma unroll
  for (int i = SUM_LANES; i < QUADS / 2; i += SUM_LANES) sum.x += own[i].x + own[i].z, sum.y += own[i].y + own[i].w;
  float result = (lane % 2 ? sum.y : sum.x) + __shfl_xor_sync(ALL_LANES, lane % 2 ? sum.x : sum.y, 1);
#pragma unroll
  for (int distance = 2; distance < SUM_LANES; distance *= 2) result += __shfl_xor_sync(ALL_LANES, result, distance);
  return result;
}

// Likewise. A lane adds up a part.
__device__ inline float sum_of_parts(const float2* sums, int lane) {
  constexpr int COUNT = PARTS ? PARTS : 1, SHORTEST = SUMS / COUNT;
  const int own = min(lane, COUNT - 1), first = own * SUMS / COUNT, end = (own + 1) * SUMS / COUNT;
  float2 part = {}, total = {};
#pragma unroll 32
  for (int i = 0; i < SHORTEST; ++i) part.x += sums[first + i].x, part.y += sums[first + i].y;
  if (SUMS % COUNT && first + SHORTEST < end) part.x += sums[end - 1].x, part.y += sums[end - 1].y;
#pragma unroll
  for (int from = 0; from < COUNT; ++from) {
    total.x += __shfl_sync(ALL_LANES, part.x, from, SUM_LANES);
    total.y += __shfl_sync(ALL_LANES, part.y, from, SUM_LANES);
  }
  return lane % 2 ? total.y : total.x;
}

extern "C" __global__ void __launch_bounds__(THREADS, ROWS == 1 ? 4 : 2)
    hal_gemm_bf16_fp32_thin_sm90(const Half* a, const Half* b, float* out, long long b_row_stride,
                                 long long b_column_stride, int m, int n, int row_tiles, int tile_rows) {
  __shared__ __align__(16) float2 memory[ROWS * PAIRS * SUMS];
  // The shuffle stops ptxas from deriving this address again, from a special register, before each store.
  float2* quad_sums = (float2*)__cvta_shared_to_generic(uniform(smem_address(memory)));
  if (IS_ALIGNED) b_column_stride = 1;
  const long long first_row = blockIdx.x % row_tiles * tile_rows;
  const int rows = min(tile_rows, m - (int)first_row);
  // The last columns' tile moves back to fit. Where it overlaps its neighbour, both write the same bits.
  const long long first_column = min(blockIdx.x / row_tiles * COLUMNS, n - COLUMNS);
  a += first_row * K, b += first_column * b_row_stride, out += first_row * n + first_column;
  if (PREFETCH_BYTES > 0 && threadIdx.x == 0)
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column) bulk_prefetch_l2(b + column * b_row_stride, PREFETCH_BYTES);
  a += own_start(), b += own_start() * b_column_stride;
  asm volatile("" ::"l"(a), "l"(b), "l"(out));  // Keeps the address arithmetic ahead of the wait.
  pdl_wait_then_release();

  const int quad = threadIdx.x / 4;
  const bool has_diagonal = threadIdx.x % 4 == quad % 8 / 2;
#pragma unroll 1
  for (long long start = 0; start < K; start += STEPS * SPAN) {
    Uint4 a_values[ROWS][STEPS], b_values[COLUMNS][STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const long long k = start + step * NEXT_LOAD;
      const int valid = K % (STEPS * SPAN) == 0 ? 8 : K - k - own_start();
#pragma unroll
      for (int column = 0; column < COLUMNS; ++column) {
        const Half* first = b + column * b_row_stride + k * b_column_stride;
        b_values[column][step] = load_vector<true>(first, b_column_stride, valid);
      }
#pragma unroll
      for (int row = 0; row < ROWS; ++row)
        a_values[row][step] = load_vector<false>(a + row * (long long)K + k, 1, row == 0 || row < rows ? valid : 0);
    }
    if (PARTS) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) regroup(a_values[row]);
#pragma unroll
      for (int column = 0; column < COLUMNS; ++column) regroup(b_values[column]);
    }
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair)
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        float accumulator[4] = {};  // Anew in each round, since a long sum on the tensor cores loses bits.
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
          const auto& upper = b_values[2 * pair][step].pair;
          const auto& lower = b_values[min(2 * pair + 1, COLUMNS - 1)][step].pair;
          const auto& own = a_values[row][step].pair;
          mma_m16n8k16(accumulator, {upper[0], lower[0], upper[1], lower[1]}, own[0], own[1]);
          mma_m16n8k16(accumulator, {upper[2], lower[2], upper[3], lower[3]}, own[2], own[3]);
        }
        float2 sum = quad % 2 ? float2{accumulator[1], accumulator[3]} : float2{accumulator[0], accumulator[2]};
        const int nth = PARTS ? start / 64 + quad : quad;
        float2& so_far = (quad_sums + nth)[(row * PAIRS + pair) * SUMS];
        if (has_diagonal && (!PARTS || nth < SUMS)) {
          if (start > 0 && !PARTS) sum.x += so_far.x, sum.y += so_far.y;
          so_far = sum;
        }
      }
  }
  __syncthreads();

  const int index = threadIdx.x / SUM_LANES, lane = threadIdx.x % SUM_LANES;
  if (threadIdx.x / 32 * 32 >= ROWS * PAIRS * SUM_LANES) return;
  const float2* sums = quad_sums + min(index, ROWS * PAIRS - 1) * SUMS;
  const float result = PARTS ? sum_of_parts(sums, lane) : sum_of_quads(sums, lane);
  const int row = index / PAIRS, column = index % PAIRS * 2 + lane;
  if (lane < 2 && row < rows && column < COLUMNS) out[row * (long long)n + column] = result;
}
