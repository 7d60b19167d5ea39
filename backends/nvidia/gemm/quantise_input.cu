// The first launch of a linear layer with many rows. It quantises the input, and may widen the weight's e8m0 scales.
//
// Defined by the caller: those of activations.cuh, GROUPS (a row has GROUPS * K values), ITEMS (the groups of 128 that
// a block takes: whole rows under a norm), WIDENS and RELEASES_AT_ONCE (for a next kernel that reads only constants
// early).

#include "activations.cuh"
#include "block_scale.cuh"

constexpr int THREADS = 256, TEAMS = THREADS / TEAM, ROW_STEPS = GROUPS * ALL_STEPS;
constexpr int IN_FLIGHT = ITEMS > TEAMS ? 2 : 1;
static_assert(!GAIN_BITS || ITEMS % ROW_STEPS == 0);

extern "C" __global__ void __launch_bounds__(THREADS)
    hal_linear_fp8_quantise_sm90(const Half* x, const void* table, const void* positions,
                                 const BlockScale<true>* weight_scales, char* values, float* scales, float* wide_scales,
                                 long long row_stride, float number, int last_position, int rows, int weight_blocks) {
  __shared__ float squares[GAIN_BITS ? ITEMS : 1];
  const Activations input = {x, table, positions, row_stride, number, last_position};
  const long long start = (long long)blockIdx.x * ITEMS;
  const unsigned first_row = start / ROW_STEPS, first_step = start % ROW_STEPS;
  const int items = min((long long)rows * ROW_STEPS - start, (long long)ITEMS);
  values += start * GROUP, scales += start;
  if (RELEASES_AT_ONCE) pdl_release();
  pdl_wait_then_release();
#pragma unroll 1
  for (int first = 0; first < items; first += IN_FLIGHT * TEAMS) {
    auto item_at = [&](int i) { return min(first + i * TEAMS + (int)threadIdx.x / TEAM, items - 1); };
    Loaded loaded[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      loaded[i] = input.load(first_row + (first_step + item_at(i)) / ROW_STEPS, (first_step + item_at(i)) % ROW_STEPS);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {  // Teams past the end write the last group's bits again.
      const int item = item_at(i);
      const Quantised group = input.quantised(loaded[i], (first_step + item) % ROW_STEPS);
#pragma unroll
      for (int half = 0; half < 2; ++half) *(uint2*)(values + Activations::column(item, half)) = group.bytes[half];
      if (threadIdx.x % TEAM == 0) {
        scales[item] = group.scale;
        if (GAIN_BITS) squares[item] = group.squares;
      }
    }
  }
  if (GAIN_BITS) {
    __syncthreads();
    for (int item = threadIdx.x; item < items; item += THREADS)
      scales[item] *= input.norm_factor(squares + item / ROW_STEPS * ROW_STEPS);
  }
  if (WIDENS)
    for (long long at = (long long)blockIdx.x * THREADS + threadIdx.x; at < weight_blocks; at += gridDim.x * THREADS)
      wide_scales[at] = weight_scales[at];
}
