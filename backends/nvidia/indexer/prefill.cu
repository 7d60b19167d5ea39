// The indexer's scores for many rows on Hopper, from paged or from gathered keys of 128 values.
//
// Neighbouring rows of a prefill read the same keys, and a load for each row would be bound by the L2 cache. So a
// persistent block takes eight rows at a time, two to each warpgroup. It loads a tile of 64 keys once for all the rows
// whose page, or whose first key, is the same. Of the fifth warpgroup, one warp loads keys, one loads the next rows'
// queries, and two write the -inf past the rows' ends.
//
// Defined by the caller: HEADS, WGMMA_N (twice HEADS, rounded up), PAGE_SIZE (0 for gathered keys), STAGES and
// SHARED_BYTES.

#include "scores.cuh"

constexpr int ROWS = 8, COLUMNS = WGMMA_N / 2, CONSUMERS = ROWS / 2 * 128, FILLERS = 64;
constexpr bool IS_PAGED = PAGE_SIZE > 0;
constexpr int TILES_IN_A_PAGE = IS_PAGED ? PAGE_SIZE / TILE : 1;

struct __align__(1024) SharedStorage {
  char keys[STAGES][TILE * STEP_BYTES], queries[2][ROWS][COLUMNS * STEP_BYTES];
  float scales[STAGES][TILE], weights[2][ROWS][COLUMNS];
  int2 tiles[STAGES];  // The first column, and a bit for each row that has these keys there. No bit ends the rows.
  int lengths[2][ROWS];
  Mbarrier full_barriers[STAGES], empty_barriers[STAGES], full_queries[2], empty_queries[2];
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

struct Problem {
  const float* weights;
  const char* scales;  // The cache, if paged.
  const int* firsts;   // The page table, or each row's first key.
  const int* ends;
  float* out;
  long long page_stride;
  int rows, width, count, splits;  // `count` is of pages, or of keys.

  __device__ int first_key(int row) const { return row < rows ? min(max(firsts[row], 0), count) : count; }
  __device__ int length(int row) const {
    if (row >= rows) return 0;
    if (IS_PAGED) return min(max(ends[row], 0), width);
    const int first = first_key(row);
    return min(min(max(ends[row], first), count) - first, width);
  }

  // Calls `serve(first row, split)`. The last rows, which a prefill has longest, go first, and the blocks take turns
  // to and fro, which evens out lengths that fall steadily.
  template <class Serve>
  __device__ void for_each_part(Serve serve) const {
    const int parts = (rows + ROWS - 1) / ROWS * splits;
    for (int left = parts - 1, place = blockIdx.x; left >= place; left -= gridDim.x, place = gridDim.x - 1 - place)
      serve((left - place) / splits * ROWS, (left - place) % splits);
  }
};

// Gathered scales may start at any word, which TMA cannot. Each lane's copies count as an arrival.
__device__ inline void copy_scales(float* to, const Problem& problem, int first, Mbarrier& full_barrier) {
#pragma unroll
  for (int key = threadIdx.x % 32; key < TILE; key += 32)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(smem_address(to + key)),
                 "l"(problem.scales + 4ll * min(first + key, problem.count - 1))
                 : "memory");
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(smem_address(&full_barrier)) : "memory");
}

// A lane has one row of one of the next four tiles. The first of those that agree loads for them all.
__device__ void load_keys(SharedStorage& shared, const Problem& problem, const TensorMap& keys) {
  const int lane = threadIdx.x % 32, first_lane = lane / ROWS * ROWS, step = 32 / ROWS * problem.splits;
  PipelineState<STAGES> pipeline;
  problem.for_each_part([&](int first_row, int split) {
    const int row = first_row + lane % ROWS, tiles = (problem.length(row) + TILE - 1) / TILE;
    const int first_key = IS_PAGED ? 0 : problem.first_key(row);
    auto look_up = [&](int tile) -> int {
      if (tile >= tiles) return -1;
      if (!IS_PAGED) return first_key + tile * TILE;
      const long long table_width = problem.width / (TILES_IN_A_PAGE * TILE);
      return min((unsigned)problem.firsts[row * table_width + tile / TILES_IN_A_PAGE], problem.count - 1u);
    };
    int tile = split + lane / ROWS * problem.splits;
    for (int ahead = look_up(tile); __any_sync(ALL_LANES, ahead >= 0); tile += step) {
      const int source = ahead;
      ahead = look_up(tile + step);
      const unsigned sharers = __match_any_sync(ALL_LANES, source) >> first_lane & (1 << ROWS) - 1;
      unsigned loaders = __ballot_sync(ALL_LANES, source >= 0 && __ffs(sharers) - 1 == lane % ROWS);
      for (; loaders; loaders &= loaders - 1, pipeline.advance()) {
        const int loader = __ffs(loaders) - 1, stage = pipeline.stage;
        Mbarrier& full_barrier = shared.full_barriers[stage];
        shared.empty_barriers[stage].wait(pipeline.parity ^ 1);
        if (!IS_PAGED) copy_scales(shared.scales[stage], problem, __shfl_sync(ALL_LANES, source, loader), full_barrier);
        if (lane == loader) {
          const int place = tile % TILES_IN_A_PAGE * TILE;
          shared.tiles[stage] = {tile * TILE, (int)sharers};
          full_barrier.arrive_expect_tx(sizeof(shared.keys[0]) + IS_PAGED * sizeof(shared.scales[0]));
          tma_load(shared.keys[stage], keys, 0, IS_PAGED ? place : source, IS_PAGED ? source : 0, full_barrier);
          const char* scales = problem.scales + source * problem.page_stride + PAGE_SIZE * STEP_BYTES + 4 * place;
          if (IS_PAGED) tma_load_1d(shared.scales[stage], scales, sizeof(shared.scales[0]), full_barrier);
        }
        __syncwarp();
      }
    }
    shared.empty_barriers[pipeline.stage].wait(pipeline.parity ^ 1);
    if (lane == 0) shared.tiles[pipeline.stage] = {};
    if (!IS_PAGED) shared.full_barriers[pipeline.stage].arrive();
    shared.full_barriers[pipeline.stage].arrive_as_warp();
    pipeline.advance();
  });
}

__device__ void load_queries(SharedStorage& shared, const Problem& problem, const TensorMap& q) {
  const int lane = threadIdx.x % 32;
  PipelineState<2> buffers;
  problem.for_each_part([&](int first_row, int) {
    const int rows = min(problem.rows - first_row, ROWS), buffer = buffers.stage;
    Mbarrier& full_barrier = shared.full_queries[buffer];
    shared.empty_queries[buffer].wait(buffers.parity ^ 1);
    if (lane < ROWS) {  // A row past the last comes as zeros.
      full_barrier.arrive_expect_tx(sizeof(shared.queries[0][0]));
      tma_load(shared.queries[buffer][lane], q, 0, 0, first_row + lane, full_barrier);
      shared.lengths[buffer][lane] = problem.length(first_row + lane);
    }
    const float* weights = problem.weights + (long long)first_row * HEADS;
#pragma unroll 8
    for (int i = lane; i < ROWS * HEADS; i += 32)
      shared.weights[buffer][i / HEADS][i % HEADS] = i < rows * HEADS ? weights[i] : 0.f;
    full_barrier.arrive_as_warp();
    buffers.advance();
  });
}

__device__ void fill_tails(const Problem& problem) {
  constexpr int VECTOR = IS_PAGED ? 4 : 1;
  const float none = minus_infinity();
  problem.for_each_part([&](int first_row, int split) {
    const int scored = (problem.length(first_row + threadIdx.x % ROWS) + TILE - 1) / TILE * TILE;
    for (int row = 0; row < min(problem.rows - first_row, ROWS); ++row) {
      float* out = problem.out + (long long)(first_row + row) * problem.width;
      int at = __shfl_sync(ALL_LANES, scored, row) + VECTOR * (FILLERS * split + threadIdx.x % FILLERS);
      for (; at < problem.width; at += VECTOR * FILLERS * problem.splits)
        if (IS_PAGED)
          *(Float4*)(out + at) = {none, none, none, none};
        else
          out[at] = none;
    }
  });
}

__device__ void score(SharedStorage& shared, const Problem& problem) {
  const int pair = uniform(threadIdx.x / 128) * 2, own_row = pair + threadIdx.x / 2 % 2, key = own_key();
  PipelineState<STAGES> pipeline;
  PipelineState<2> buffers;
  problem.for_each_part([&](int first_row, int) {
    shared.full_queries[buffers.stage].wait(buffers.parity);
    HeadWeights<COLUMNS> even, odd;
    even.load(shared.weights[buffers.stage][pair]), odd.load(shared.weights[buffers.stage][pair + 1]);
    const int last = shared.lengths[buffers.stage][own_row] - key;
    float* out = problem.out + (long long)(first_row + own_row) * problem.width + key;
    for (int rows = 1; rows; pipeline.advance()) {
      shared.full_barriers[pipeline.stage].wait(pipeline.parity);
      const int2 tile = shared.tiles[pipeline.stage];
      rows = uniform(tile.y);
      if ((rows >> pair & 3) == 0) {
        shared.empty_barriers[pipeline.stage].arrive_as_warp();
        continue;
      }
      Accumulator products;
      wgmma_fence();
      products.wgmma(smem_descriptor(shared.keys[pipeline.stage]), smem_descriptor(shared.queries[buffers.stage][pair]),
                     false);
      wgmma_commit();
      const float scale = shared.scales[pipeline.stage][key];
      wgmma_wait<0>();
      products.pin();
      shared.empty_barriers[pipeline.stage].arrive_as_warp();

      const float halves[] = {even.half_sum(products.at), odd.half_sum(products.at + COLUMNS / 2)};
      const bool is_odd = threadIdx.x & 2;
      const float sum = (is_odd ? halves[1] : halves[0]) + __shfl_xor_sync(ALL_LANES, is_odd ? halves[0] : halves[1], 2);
      if (rows >> own_row & 1 && (IS_PAGED || tile.x + key < problem.width))
        out[tile.x] = tile.x < last ? sum * scale : minus_infinity();
    }
    shared.empty_queries[buffers.stage].arrive_as_warp();
    buffers.advance();
  });
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + 128, 1)
    hal_indexer_logits_prefill_sm90(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap keys,
                                    const float* weights, const char* scales, const int* firsts, const int* ends,
                                    float* out, long long page_stride, int rows, int width, int count, int splits) {
  extern __shared__ SharedStorage memory[];
  SharedStorage& shared = memory[0];
  const Problem problem = {weights, scales, firsts, ends, out, page_stride, rows, width, count, splits};
  if (threadIdx.x < STAGES) {
    shared.full_barriers[threadIdx.x].init(IS_PAGED ? 1 : 33);
    shared.empty_barriers[threadIdx.x].init(CONSUMERS / 32);
  } else if (threadIdx.x / 2 == CONSUMERS / 2) {
    shared.full_queries[threadIdx.x % 2].init(ROWS + 1);
    shared.empty_queries[threadIdx.x % 2].init(CONSUMERS / 32);
    prefetch_tensor_map(q), prefetch_tensor_map(keys);
  }
  __syncthreads();
  pdl_wait_then_release();
  const int warp = uniform(threadIdx.x / 32) - CONSUMERS / 32;
  if (warp < 0) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
    score(shared, problem);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (warp == 0)
      load_keys(shared, problem, keys);
    else if (warp == 1)
      load_queries(shared, problem, q);
    else
      fill_tails(problem);
  }
}
