// grouped_gemm and gemm_fp8_block on Hopper. Groups need no padding, and a row's bits depend on no other row.
//
// A block stays on its SM and takes tiles of 128 rows by 256 columns. One warp finds them and feeds a pipeline in
// shared memory. Two warpgroups multiply 128 columns each, by one or by both halves of the rows.
//
// Defined by the caller: N, K_BYTES, IS_SCALED (fp8 with block scales), IS_FP16, MOST_GROUPS, SHARED_BYTES,
// and STRETCHES: a row of `a` has so many of K, and each has its share of the N columns.

#define WGMMA_N 128
#include "wgmma.cuh"

constexpr int HALF_ROWS = 64, TILE_ROWS = 128, TILE_COLUMNS = 256, STAGES = 4, WARPS = 8;
constexpr int STEPS = (K_BYTES + STEP_BYTES - 1) / STEP_BYTES, SCALE_ROWS = (N + 127) / 128;
constexpr int COLUMN_TILES = (N + TILE_COLUMNS - 1) / TILE_COLUMNS;
constexpr int SCALES_AT_A_TIME = STEPS % STAGES ? 1 : STAGES;
constexpr int BAND = 16;  // Tiles of rows that go through a weight together, while it is in the L2 cache.

struct __align__(16) Tile {
  int first_row, rows, first_column, group;  // No rows: there are no more tiles.
};

struct __align__(1024) SharedStorage {
  char a[STAGES][2][HALF_ROWS * STEP_BYTES], b[STAGES][2][128 * STEP_BYTES];
  Uint4 results[WARPS][16][8];
  Float4 a_scales[2][TILE_ROWS], b_scales[2][2];  // By the pipeline's parity; one for each stage.
  Tile tiles[STAGES];
  int offsets[MOST_GROUPS + 1];
  Mbarrier full_barriers[STAGES], empty_barriers[STAGES];
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

// Blocks take turns, or draw from the counter `taken` if there is one.
template <typename Visit>
__device__ void for_each_tile_of_this_block(const int* offsets, int groups, int* taken, Visit visit) {
  auto after = [&](int index) {
    return gridDim.x + (taken ? uniform(threadIdx.x % 32 ? 0 : atomicAdd(taken, 1)) : index);
  };
  for (int first_group = 0, index = blockIdx.x, before = 0; first_group < groups; first_group += 32) {
    const int group = first_group + threadIdx.x % 32;
    const int start = offsets[min(group, groups)], size = max(offsets[min(group + 1, groups)] - start, 0);
    const int count = (size + TILE_ROWS - 1) / TILE_ROWS, end = before + warp_inclusive_sum(count);
    for (unsigned later; (later = __ballot_sync(ALL_LANES, index / COLUMN_TILES < end)); index = after(index)) {
      const int owner = __ffs(later) - 1, place = index - __shfl_sync(ALL_LANES, end - count, owner) * COLUMN_TILES;
      const int above = place / (BAND * COLUMN_TILES) * BAND, in_band = place % (BAND * COLUMN_TILES);
      const int height = min(BAND, __shfl_sync(ALL_LANES, count, owner) - above);
      const int row = (above + in_band % height) * TILE_ROWS;
      visit(Tile{__shfl_sync(ALL_LANES, start, owner) + row, min(__shfl_sync(ALL_LANES, size, owner) - row, TILE_ROWS),
                 in_band / height * TILE_COLUMNS, first_group + owner});
    }
    before = __shfl_sync(ALL_LANES, end, 31);
  }
}

__device__ bool has_scales(int stage) { return IS_SCALED && stage % SCALES_AT_A_TIME == 0; }
__device__ void copy_scales(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(smem_address(to)), "l"(from), "n"(4 * SCALES_AT_A_TIME)
               : "memory");
}
__device__ void arrive_with_scales(Mbarrier& full_barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(smem_address(&full_barrier)) : "memory");
}

__device__ void produce(SharedStorage& shared, const TensorMap& a, const TensorMap& b, const float* a_scale,
                        const float* b_scale, int groups, int* taken) {
  const int lane = threadIdx.x % 32;
  PipelineState<STAGES> pipeline;
  for_each_tile_of_this_block(shared.offsets, groups, taken, [&](const Tile& tile) {
    const int halves = tile.rows > HALF_ROWS ? 2 : 1, a_first = tile.first_column / (N / STRETCHES) * STEPS;
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step, pipeline.advance()) {
      Mbarrier& full_barrier = shared.full_barriers[pipeline.stage];
      shared.empty_barriers[pipeline.stage].wait(pipeline.parity ^ 1);
      if (lane == 0) {
        shared.tiles[pipeline.stage] = tile;
        full_barrier.arrive_expect_tx(sizeof(shared.b[0]) + halves * sizeof(shared.a[0][0]));
        tma_load(shared.b[pipeline.stage], b, step, tile.first_column, tile.group, full_barrier);
        for (int half = 0; half < halves; ++half)
          tma_load(shared.a[pipeline.stage][half], a, a_first + step, tile.first_row + half * HALF_ROWS, 0,
                   full_barrier);
      }
      if (has_scales(pipeline.stage)) {
#pragma unroll
        for (int above = 0; above < TILE_ROWS; above += 32)
          if (const int row = above + lane; row < tile.rows)
            copy_scales(shared.a_scales[pipeline.parity][row].at + pipeline.stage,
                        a_scale + ((long long)tile.first_row + row) * (STRETCHES * STEPS) + a_first + step);
        const long long block =
            (long long)tile.group * SCALE_ROWS + min(tile.first_column / 128 + lane, SCALE_ROWS - 1);
        if (lane < 2)
          copy_scales(shared.b_scales[pipeline.parity][lane].at + pipeline.stage, b_scale + block * STEPS + step);
        arrive_with_scales(full_barrier);
      }
      __syncwarp();
    }
  });
  shared.empty_barriers[pipeline.stage].wait(pipeline.parity ^ 1);
  if (lane == 0) shared.tiles[pipeline.stage] = {}, shared.full_barriers[pipeline.stage].arrive();
  if (has_scales(pipeline.stage)) shared.full_barriers[pipeline.stage].arrive();
}

// Through shared memory, so that each row leaves in runs of 128 bytes.
__device__ void store(const Accumulator& sums, Uint4 (&staged)[16][8], Half* out, int rows, int columns) {
  const int lane = threadIdx.x % 32;
  if (uniform(rows) <= 0) return;
#pragma unroll
  for (int first = 0; first < 128; first += 64) {
#pragma unroll
    for (int vector = 0; vector < 8; vector += 2) {
      const float* at = sums.at + first / 2 + 4 * vector;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                       smem_address(&staged[lane % 16][(vector + lane / 16) ^ lane % 8])),
                   "r"(pack(at[0], at[1])), "r"(pack(at[2], at[3])), "r"(pack(at[4], at[5])), "r"(pack(at[6], at[7]))
                   : "memory");
    }
    __syncwarp();
#pragma unroll
    for (int above = 0; above < 16; above += 4) {
      const int row = above + lane / 8, column = first + lane % 8 * 8;
      if (row < rows && column < columns) *(Uint4*)(out + row * N + column) = staged[row][lane % 8 ^ row % 8];
    }
    __syncwarp();
  }
}

template <int HALVES>
__device__ void multiply_plain(SharedStorage& shared, PipelineState<STAGES>& pipeline, int side,
                               Accumulator (&accumulators)[HALVES]) {
  int previous = 0;
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step, previous = pipeline.stage, pipeline.advance()) {
    const unsigned a = smem_descriptor(shared.a[pipeline.stage][0]),
                   b = smem_descriptor(shared.b[pipeline.stage][side]);
    shared.full_barriers[pipeline.stage].wait(pipeline.parity);
    wgmma_fence();
#pragma unroll
    for (int half = 0; half < HALVES; ++half) accumulators[half].wgmma(a + half * sizeof(shared.a[0][0]) / 16, b, true);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) shared.empty_barriers[previous].arrive_as_warp();
  }
  wgmma_wait<0>();
  shared.empty_barriers[previous].arrive_as_warp();
}

// Of a lane's rows, and of the warpgroup's columns.
template <int HALVES>
struct Scales {
  float rows[HALVES][2], columns;

  __device__ Scales(SharedStorage& shared, const PipelineState<STAGES>& pipeline, int side) {
    shared.full_barriers[pipeline.stage].wait(pipeline.parity);
    const Float4* first = &shared.a_scales[pipeline.parity][threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4];
#pragma unroll
    for (int i = 0; i < 2 * HALVES; ++i) rows[i / 2][i % 2] = first[i / 2 * HALF_ROWS + i % 2 * 8].at[pipeline.stage];
    columns = shared.b_scales[pipeline.parity][side].at[pipeline.stage];
  }
};

// The other warpgroup keeps the tensor cores busy while this one applies its scales.
template <int HALVES>
__device__ void multiply_scaled(SharedStorage& shared, PipelineState<STAGES>& pipeline, int side,
                                Accumulator (&accumulators)[HALVES]) {
  Accumulator products;
  Scales<HALVES> next(shared, pipeline, side);
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step) {
    const int stage = pipeline.stage;
    const Scales<HALVES> now = next;
    pipeline.advance();
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      products.pin();
      wgmma_fence();
      products.wgmma(smem_descriptor(shared.a[stage][half]), smem_descriptor(shared.b[stage][side]), false);
      wgmma_commit();
      if (half == HALVES - 1) next = Scales<HALVES>(shared, pipeline, side);  // Some stage always follows.
      const float scales[] = {now.rows[half][0] * now.columns, now.rows[half][1] * now.columns};
      wgmma_wait<0>();
      products.pin();
      if (half == HALVES - 1) shared.empty_barriers[stage].arrive_as_warp();
#pragma unroll
      for (int i = 0; i < 64; ++i)
        accumulators[half].at[i] = fmaf(products.at[i], scales[i / 2 % 2], accumulators[half].at[i]);
      accumulators[half].pin();
    }
  }
}

template <int HALVES>
__device__ void consume(SharedStorage& shared, PipelineState<STAGES>& pipeline, const Tile& tile, Half* out) {
  const int warp = threadIdx.x / 32, side = uniform(warp / 4), first_row = warp % 4 * 16;
  Accumulator accumulators[HALVES] = {};
  IS_SCALED ? multiply_scaled(shared, pipeline, side, accumulators)
            : multiply_plain(shared, pipeline, side, accumulators);
  const int first_column = tile.first_column + 128 * side;
#pragma unroll
  for (int half = 0; half < HALVES; ++half) {
    const int row = half * HALF_ROWS + first_row;
    accumulators[half].pin();
    store(accumulators[half], shared.results[warp], out + ((long long)tile.first_row + row) * N + first_column,
          tile.rows - row, N - first_column);
  }
}

__device__ void clear_rows(Half* out, long long first, long long end, int thread, int threads) {
  for (long long at = first * (N / 8) + thread; at < end * (N / 8); at += threads) ((Uint4*)out)[at] = {};
}

// Without offsets, all rows are one group.
extern "C" __global__ void __launch_bounds__(384, 1)
    hal_grouped_gemm_persistent_sm90(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                                     const float* a_scale, const float* b_scale, const void* offsets, int* taken,
                                     Half* out, int rows, int groups, int has_wide_offsets) {
  extern __shared__ SharedStorage memory[];
  SharedStorage& shared = memory[0];
  if (threadIdx.x < STAGES) {
    shared.full_barriers[threadIdx.x].init(1 + 32 * has_scales(threadIdx.x));
    shared.empty_barriers[threadIdx.x].init(WARPS);
    prefetch_tensor_map(threadIdx.x % 2 ? a : b);
  }
  pdl_wait_then_release();
  for (int index = threadIdx.x; index <= groups; index += blockDim.x) {
    long long offset = (long long)index * rows;
    if (offsets) offset = has_wide_offsets ? ((const long long*)offsets)[index] : ((const int*)offsets)[index];
    shared.offsets[index] = min(max(offset, 0ll), (long long)rows);
  }
  __syncthreads();

  if (uniform(threadIdx.x / 32) < WARPS) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    for (PipelineState<STAGES> pipeline;;) {
      shared.full_barriers[pipeline.stage].wait(pipeline.parity);
      const Tile tile = shared.tiles[pipeline.stage];
      const int height = uniform(tile.rows);
      if (height == 0) break;
      height > HALF_ROWS ? consume<2>(shared, pipeline, tile, out) : consume<1>(shared, pipeline, tile, out);
    }
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    const int spare = threadIdx.x - 32 * (WARPS + 1);
    if (spare < 0) {
      produce(shared, a, b, a_scale, b_scale, groups, taken);
    } else {
      clear_rows(out, 0, shared.offsets[0], blockIdx.x * 96 + spare, gridDim.x * 96);
      clear_rows(out, shared.offsets[groups], rows, blockIdx.x * 96 + spare, gridDim.x * 96);
    }
  }
}
