// The launches around the GEMMs of mxfp4_tiles.cu: the sort by expert, the rounding to fp8, and the sum
// over a token's experts.
//
// Defined by the caller: TOP_K, MOST_EXPERTS, and IS_SCALED for activations in fp8.

#include "mxfp4_e4m3.cuh"

constexpr int SORT_THREADS = 1024, QUANTISE_THREADS = 256, SUM_THREADS = 128;

// Of all threads before this one.
__device__ int block_exclusive_sum(int value, int& total) {
  __shared__ int of_warps[32];
  const int lane = threadIdx.x % 32, inclusive = warp_inclusive_sum(value);
  __syncthreads();
  if (lane == 31) of_warps[threadIdx.x / 32] = inclusive;
  __syncthreads();
  total = __reduce_add_sync(ALL_LANES, of_warps[lane]);
  return inclusive - value + __reduce_add_sync(ALL_LANES, lane < threadIdx.x / 32 ? of_warps[lane] : 0);
}

template <typename Visit>
__device__ void for_each_pair(const void* ids, bool has_wide_ids, int pairs, int experts, Visit visit) {
  constexpr int IN_FLIGHT = 8;
  for (int first = threadIdx.x; first < pairs; first += IN_FLIGHT * SORT_THREADS) {
    int chosen[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      chosen[i] = expert_of(ids, has_wide_ids, min(first + i * SORT_THREADS, pairs - 1), experts);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (const int pair = first + i * SORT_THREADS; pair < pairs) visit(pair, chosen[i]);
  }
}

// Each of the blocks counts all pairs, and places those of some experts.
// The order of an expert's rows varies from run to run. No result depends on it.
__device__ void sort(const void* ids, bool has_wide_ids, int pairs, int experts, int most_rows, int blocks,
                     Schedule& schedule, int* tokens, int* places) {
  __shared__ int cursors[MOST_EXPERTS];
  static_assert(MOST_EXPERTS <= SORT_THREADS);
  const int expert = threadIdx.x;
  cursors[expert] = 0;
  __syncthreads();
  for_each_pair(ids, has_wide_ids, pairs, experts, [&](int, int chosen) {
    if (chosen >= 0) atomicAdd(cursors + chosen, 1);
  });
  __syncthreads();
  int total, rows = cursors[expert], groups = (rows + most_rows - 1) / most_rows;
  int row = cursors[expert] = block_exclusive_sum(rows, total);
  for (Group* group = schedule.groups + block_exclusive_sum(groups, total); groups && blockIdx.x == 0; --groups) {
    const int size = min((rows + 8 * groups - 1) / (8 * groups) * 8, rows);  // Even, since a thin tile is slow.
    *group++ = {expert, row, size, 0};
    row += size, rows -= size;
  }
  if (threadIdx.x == 0 && blockIdx.x == 0) schedule.taken[0] = schedule.taken[1] = 0, schedule.count = total;
  for_each_pair(ids, has_wide_ids, pairs, experts, [&](int pair, int chosen) {
    if ((chosen & (blocks - 1)) != blockIdx.x) return;
    const int place = places[pair] = chosen < 0 ? -1 : atomicAdd(cursors + chosen, 1);
    if (chosen >= 0) tokens[place] = pair / TOP_K;
  });
}

// A thread has one word's activations for all lanes of a quad.
__device__ void permute(const Uint4* x, Uint4* permuted, long long quarter) {
  Uint4 of_lanes[4];
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) of_lanes[lane] = paired(x[quarter / 4 * 16 + lane * 4 + quarter % 4]);
#pragma unroll
  for (int j = 0; j < 4; ++j)
    permuted[quarter * 4 + j] = {of_lanes[0].pair[j], of_lanes[1].pair[j], of_lanes[2].pair[j], of_lanes[3].pair[j]};
}

// A warp rounds a row to e4m3 under one scale, and permutes it as mxfp4_e4m3.cuh has it.
template <bool IS_PAIRED>
__device__ void quantise(const Uint4* rows, Uint4* permuted, float* scales, long long row, int width) {
  const int lane = threadIdx.x % 32;
  rows += row * (width / 8), permuted += row * (width / 16);
  unsigned most = 0;
#pragma unroll 8
  for (int vector = lane; vector < width / 8; vector += 32) most = largest_magnitudes(Uint4(rows[vector]), most);
  const RowScale scale(__reduce_max_sync(ALL_LANES, largest_magnitude(most)));
  if (lane == 0) scales[row] = scale.scale;
#pragma unroll 2
  for (int quarter = lane; quarter < width / 32; quarter += 32) {
    Uint4 halves[2];
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const Uint4 values = rows[quarter / 4 * 16 + block * 4 + quarter % 4];
      const uint2 bytes = scale.rounded<IS_PAIRED>(values);
      halves[0].pair[block] = bytes.x, halves[1].pair[block] = bytes.y;
    }
    permuted[2 * quarter] = halves[0], permuted[2 * quarter + 1] = halves[1];
  }
}

#if IS_SCALED
// A block has a group. Like the second GEMM, it starts on the SMs that the first has left, and waits only for its rows.
extern "C" __global__ void __launch_bounds__(QUANTISE_THREADS)
    hal_fused_moe_quantise_sm90(const Uint4* hidden, Schedule* schedule, Uint4* permuted, float* scales, int width) {
  pdl_release();
  Group& group = schedule->groups[blockIdx.x];
  const int rows = blockIdx.x < schedule->count ? group.rows : 0, warp = threadIdx.x / 32;
  if (warp < rows) {
    if (USE_PDL) group.wait_for(stores_of_up(width));
    int done = 0;
    for (int row = warp; row < rows; row += QUANTISE_THREADS / 32, ++done)
      quantise<true>(hidden, permuted, scales, group.first_row + row, width);
    group.announce(done);
  }
  if (blockIdx.x == gridDim.x - 1 && warp == 0) pdl_wait();  // So the end of this launch implies that of the one before.
}
#endif

// The first `sorters` blocks, a power of two, sort.
// `tokens` gets the token of each sorted row, and `places` the sorted row of each pair, or -1.
extern "C" __global__ void __launch_bounds__(SORT_THREADS)
    hal_fused_moe_sort_sm90(const Uint4* x, const void* ids, Uint4* permuted, float* scales, Schedule* schedule,
                            int* tokens, int* places, int width, int pairs, int experts, int most_rows, int sorters,
                            int has_wide_ids) {
  pdl_wait_then_release();
  if (blockIdx.x < sorters) return sort(ids, has_wide_ids, pairs, experts, most_rows, sorters, *schedule, tokens, places);
  // Warps take turns among the blocks, so that a few tokens still spread over many SMs.
  const int blocks = gridDim.x - sorters, warp = threadIdx.x / 32 * blocks + blockIdx.x - sorters;
  const int warps = blocks * SORT_THREADS / 32;
  const long long rows = pairs / TOP_K;
  if (IS_SCALED)
    for (int row = warp; row < rows; row += warps) quantise<false>(x, permuted, scales, row, width);
  else
    for (long long quarter = 32 * warp + threadIdx.x % 32; quarter < rows * (width / 32); quarter += 32 * warps)
      permute(x, permuted, quarter);
}

// The GEMM before this launch releases it only after its own wait, so all but `results` may be read at once.
extern "C" __global__ void __launch_bounds__(SUM_THREADS)
    hal_fused_moe_sum_sm90(const Uint4* results, const int* places, const float* weights, const Uint4* addend, Uint4* out,
                           int row_vectors, int blocks_per_token) {
  const long long token = blockIdx.x / blocks_per_token;
  const int vector = blockIdx.x % blocks_per_token * SUM_THREADS + threadIdx.x;
  if (vector >= row_vectors) return;
  int place[TOP_K];
  float weight[TOP_K], totals[8];
#pragma unroll
  for (int slot = 0; slot < TOP_K; ++slot)
    place[slot] = places[token * TOP_K + slot], weight[slot] = weights[token * TOP_K + slot];
  const Uint4 added = addend ? addend[token * row_vectors + vector] : Uint4{};
  pdl_wait_then_release();
  Uint4 parts[TOP_K] = {};
#pragma unroll
  for (int slot = 0; slot < TOP_K; ++slot)
    if (place[slot] >= 0)
      parts[slot] = load_streaming((const Half*)(results + (long long)place[slot] * row_vectors + vector));
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    totals[i] = value_at(added, i);
#pragma unroll
    for (int slot = 0; slot < TOP_K; ++slot)
      if (place[slot] >= 0) totals[i] = fmaf(value_at(parts[slot], paired_place(i)), weight[slot], totals[i]);
  }
  out[token * row_vectors + vector] = {pack(totals[0], totals[1]), pack(totals[2], totals[3]), pack(totals[4], totals[5]),
                                       pack(totals[6], totals[7])};
}
