// gemm_fp8_block and gemm_bf16_fp32 on Hopper for few rows, in one launch.
//
// A cluster takes ROWS by COLUMNS of the result, and splits K among its blocks. They add their sums in order,
// through DSMEM. A warpgroup's left operand is 64 tall, so with fewer rows it is the weights.
// With IS_PAIRED, K is not split: two blocks take neighbouring columns, and each copies half of the rows for both.
//
// With SEGMENTS, one block adds its sums as so many splits would, so that many rows get the bits of few.
// With GROUPS, a row of `a` has so many stretches of K, and each has its share of the N columns.
//
// Defined by the caller: N, K_BYTES, GROUPS, IS_SCALED (fp8 with block scales, else bf16 with an fp32 result),
// IS_A_E8M0, IS_B_E8M0, IS_FP16, ROWS, COLUMNS, SPLITS, SEGMENTS, IS_PAIRED, STAGES, PREFETCHED and SHARED_BYTES;
// IS_CONSTANT, if `b` may be read before the PDL wait.

#define SWAPS (ROWS < 64)
#define WGMMA_N (SWAPS ? ROWS : COLUMNS)
#include "cluster.cuh"
#include "weights.cuh"

constexpr bool IS_SMALL = ROWS * COLUMNS <= (SEGMENTS > 1 ? 4096 : 8192);
constexpr int SHARERS = 1 + IS_PAIRED, BLOCKS = SPLITS * SHARERS;
constexpr int CONSUMERS = 2 * (SWAPS ? COLUMNS : ROWS);
// Three accumulators of a large tile need the registers of a whole producer warpgroup.
constexpr bool MOVES_REGISTERS = SEGMENTS > 1 && ROWS * COLUMNS > 8192;
constexpr int THREADS = CONSUMERS + (MOVES_REGISTERS ? 128 : 32);
constexpr int ALL_STEPS = (K_BYTES + STEP_BYTES - 1) / STEP_BYTES, MOST_STEPS = (ALL_STEPS + SPLITS - 1) / SPLITS;
constexpr int EARLY_STEPS = IS_CONSTANT ? STAGES : 0;
constexpr int SLICE = (ROWS + SPLITS - 1) / SPLITS;  // The rows that a block adds up.

#if IS_SCALED
typedef Half Result;
#else
typedef float Result;
#endif
typedef float Row[COLUMNS + (SWAPS ? 4 : 8)];  // Padded, so that a warp writes to every bank.

struct __align__(1024) SharedStorage {
  union {
    struct {
      char b[STAGES][COLUMNS * STEP_BYTES], a[STAGES][ROWS * STEP_BYTES];
    };
    Row sums[ROWS];
  };
  Row received[SPLITS > 1 ? (SPLITS - 1) * SLICE : 1];
  float scales[IS_SCALED ? MOST_STEPS : 1][ROWS + 2];
  Mbarrier full_barriers[STAGES], empty_barriers[STAGES], has_received;
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
static_assert(SEGMENTS == 1 || (SPLITS == 1 && SEGMENTS <= ALL_STEPS));

struct Share {
  int first_row, rows, first_column, first_step, steps;

  __device__ int steps_before_group() const { return min(first_column / (N / GROUPS), GROUPS - 1) * ALL_STEPS; }
};

__device__ void load_b(SharedStorage& shared, const Share& share, const TensorMap& b, int stage, int step) {
  shared.full_barriers[stage].arrive_expect_tx((COLUMNS + ROWS) * STEP_BYTES);
  if (SWAPS)
    tma_load_once(shared.b[stage], b, share.first_step + step, share.first_column, shared.full_barriers[stage]);
  else
    tma_load(shared.b[stage], b, share.first_step + step, share.first_column, 0, shared.full_barriers[stage]);
}

__device__ void produce(SharedStorage& shared, const Share& share, const TensorMap& a, const TensorMap& b) {
  PipelineState<STAGES> pipeline;
#pragma unroll 1
  for (int step = 0; step < share.steps; ++step, pipeline.advance()) {
    Mbarrier& full_barrier = shared.full_barriers[pipeline.stage];
    shared.empty_barriers[pipeline.stage].wait(pipeline.parity ^ 1);
    if (step >= EARLY_STEPS) load_b(shared, share, b, pipeline.stage, step);
    const int a_step = share.steps_before_group() + share.first_step + step;
    if (const int half = blockIdx.x % 2 * (ROWS / 2); IS_PAIRED)
      tma_load_multicast(shared.a[pipeline.stage] + half * STEP_BYTES, a, a_step, share.first_row + half, full_barrier);
    else
      tma_load(shared.a[pipeline.stage], a, a_step, share.first_row, 0, full_barrier);
  }
}

__device__ void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS) : "memory"); }

__device__ void load_scales(SharedStorage& shared, const Share& share, const BlockScale<IS_A_E8M0>* a_scale,
                            const BlockScale<IS_B_E8M0>* b_scale) {
  constexpr int IN_FLIGHT = ROWS * MOST_STEPS > 4 * CONSUMERS ? 16 : 4;
  for (int first = threadIdx.x; first < share.rows * MOST_STEPS; first += IN_FLIGHT * CONSUMERS) {
    float scales[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int index = first + i * CONSUMERS, step = min(index % MOST_STEPS, share.steps - 1);
      scales[i] = a_scale[min(index / MOST_STEPS, share.rows - 1) * GROUPS * ALL_STEPS + step] * b_scale[step];
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (const int index = first + i * CONSUMERS; index < ROWS * MOST_STEPS)
        shared.scales[index % MOST_STEPS][index / MOST_STEPS] = scales[i];
  }
  sync_consumers();
}

__device__ void consume(SharedStorage& shared, const Share& share) {
  const int left = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, right = threadIdx.x % 4 * 2;
  const int side = uniform(threadIdx.x / 128) * 64 * STEP_BYTES;
  Accumulator accumulators = {}, earlier = {}, products;
  PipelineState<STAGES> pipeline;
#pragma unroll 1
  for (int step = 0, segment = 1; step < share.steps; ++step, pipeline.advance()) {
    const char *a = shared.a[pipeline.stage], *b = shared.b[pipeline.stage];
    float2 scales[SWAPS ? ROWS / 8 : 1];
#pragma unroll
    for (int i = 0; i < sizeof(scales) / sizeof(float2); ++i)
      scales[i] = !IS_SCALED ? float2{1.f, 1.f}
                  : SWAPS ? *(const float2*)&shared.scales[step][8 * i + right]
                        : float2{shared.scales[step][left], shared.scales[step][left + 8]};
    shared.full_barriers[pipeline.stage].wait(pipeline.parity);
    products.pin();
    wgmma_fence();
    products.wgmma(smem_descriptor((SWAPS ? b : a) + side), smem_descriptor(SWAPS ? a : b), false);
    wgmma_commit();
    wgmma_wait<0>();
    products.pin();
    __syncwarp();
    if (!IS_PAIRED)
      shared.empty_barriers[pipeline.stage].arrive_as_warp();
    else if (threadIdx.x % 32 < 2)
      remote_arrive(threadIdx.x % 2, &shared.empty_barriers[pipeline.stage]);
#pragma unroll
    for (int i = 0; i < WGMMA_N / 2; ++i) {
      const float2 pair = scales[SWAPS ? i / 4 : 0];
      accumulators.at[i] = fmaf(products.at[i], (SWAPS ? i : i / 2) % 2 ? pair.y : pair.x, accumulators.at[i]);
    }
    if (SEGMENTS > 1 && step + 1 == segment * ALL_STEPS / SEGMENTS) {
      ++segment;
#pragma unroll
      for (int i = 0; i < WGMMA_N / 2; ++i) earlier.at[i] += accumulators.at[i], accumulators.at[i] = 0.f;
    }
  }
  if (SEGMENTS > 1) accumulators = earlier;
  sync_consumers();
#pragma unroll
  for (int i = 0; i < WGMMA_N / 2; i += 2) {
    const int down = left + i / 2 % 2 * 8, across = right + i / 4 * 8;
    if (SWAPS)
      shared.sums[across][down] = accumulators.at[i], shared.sums[across + 1][down] = accumulators.at[i + 1];
    else
      *(float2*)&shared.sums[down][across] = {accumulators.at[i], accumulators.at[i + 1]};
  }
}

// Every block sends each of the others a slice of its rows.
__device__ void exchange(SharedStorage& shared, int rows, int split) {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  sync_consumers();
  auto bytes_for = [&](int block) { return min(max(rows - block * SLICE, 0), SLICE) * (int)sizeof(Row); };
  const int to = threadIdx.x;
  if (to == split)
    shared.has_received.arrive_expect_tx((SPLITS - 1) * bytes_for(split));
  else if (to < SPLITS && bytes_for(to))
    dsmem_bulk_copy(to, shared.received[(split - (split > to)) * SLICE], shared.sums[to * SLICE], bytes_for(to),
                    &shared.has_received);
  __syncwarp();
  shared.has_received.wait(0);
}

__device__ void add_and_store(const SharedStorage& shared, const Share& share, int split, Result* out) {
  const int column = threadIdx.x % (COLUMNS / 4) * 4, rows = min(share.rows - split * SLICE, SLICE);
  if (share.first_column + column >= N) return;
  out += (long long)(share.first_row + split * SLICE) * N + share.first_column + column;
#pragma unroll 4
  for (int row = threadIdx.x / (COLUMNS / 4); row < rows; row += CONSUMERS / (COLUMNS / 4)) {
    Float4 sums = {};
#pragma unroll
    for (int from = 0; from < SPLITS; ++from) {
      const Row* slice =
          from == split ? shared.sums + split * SLICE : shared.received + (from - (from > split)) * SLICE;
      const Float4 part = *(const Float4*)&slice[row][column];
#pragma unroll
      for (int c = 0; c < 4; ++c) sums.at[c] = SPLITS > 1 ? sums.at[c] + part.at[c] : part.at[c];
    }
    if (IS_SCALED)
      *(uint2*)(out + (long long)row * N) = {pack(sums.at[0], sums.at[1]), pack(sums.at[2], sums.at[3])};
    else
      *(Float4*)(out + (long long)row * N) = sums;
  }
}

extern "C" __global__ void __cluster_dims__(BLOCKS) __launch_bounds__(THREADS, IS_SMALL ? 2 : 1)
    hal_gemm_cluster_sm90(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                          const BlockScale<IS_A_E8M0>* a_scale, const BlockScale<IS_B_E8M0>* b_scale, Result* out,
                          int rows, int row_tiles) {
  extern __shared__ SharedStorage memory[];
  SharedStorage& shared = memory[0];
  const int split = blockIdx.x % SPLITS, tile = blockIdx.x / BLOCKS, first_row = tile % row_tiles * ROWS;
  const int first_step = split * ALL_STEPS / SPLITS;
  const int first_column = (tile / row_tiles * SHARERS + blockIdx.x % SHARERS) * COLUMNS;
  const Share share = {first_row, min(rows - first_row, ROWS), first_column, first_step,
                       (split + 1) * ALL_STEPS / SPLITS - first_step};
  a_scale += (long long)first_row * GROUPS * ALL_STEPS + share.steps_before_group() + first_step;
  b_scale += (long long)(min(first_column, N - 1) / 128) * ALL_STEPS + first_step;
  if (const int warp = uniform(threadIdx.x / 32); threadIdx.x % 32 == 0 && warp < CONSUMERS / 32) {
#pragma unroll
    for (int first = 0; first < STAGES; first += CONSUMERS / 32)  // A warp's lanes would take turns.
      if (const int stage = first + warp; stage < STAGES)
        shared.full_barriers[stage].init(1), shared.empty_barriers[stage].init(SHARERS * CONSUMERS / 32);
  } else if (threadIdx.x == CONSUMERS) {
    shared.has_received.init(1);
    prefetch_tensor_map(a), prefetch_tensor_map(b);
    if (IS_SCALED) prefetch_l2(b_scale), prefetch_l2(b_scale + share.steps - 1);
  }
  if (!IS_CONSTANT && first_row == 0 && threadIdx.x < min(PREFETCHED, share.steps))
    tma_prefetch_l2(b, first_step + threadIdx.x, first_column);
  __syncthreads();
  cluster_arrive_relaxed();
  if (threadIdx.x == CONSUMERS)
    for (int step = 0; step < min(EARLY_STEPS, share.steps); ++step) load_b(shared, share, b, step, step);
  __syncwarp();
  pdl_wait_then_release();
  if (uniform(threadIdx.x) >= CONSUMERS) {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (IS_PAIRED) cluster_wait();
    if (threadIdx.x == CONSUMERS) produce(shared, share, a, b);
    __syncwarp();
    if (!IS_PAIRED) cluster_wait();
    cluster_arrive_relaxed();
    cluster_wait();
  } else {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    if (IS_SCALED) load_scales(shared, share, a_scale, b_scale);
    consume(shared, share);
    cluster_wait();
    exchange(shared, share.rows, split);
    __syncwarp();
    cluster_arrive_relaxed();
    add_and_store(shared, share, split, out);
    __syncwarp();
    cluster_wait();  // No block may end before the others have what it sent.
  }
}
