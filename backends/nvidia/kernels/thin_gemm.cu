// gemm_fp8_block on Hopper for few rows, in one launch.
//
// A cluster takes ROWS by COLUMNS of the result, and splits K among its blocks. They add their sums in order,
// through each other's shared memory. A warpgroup's left operand is 64 tall, so with fewer rows it is the weights.
// With IS_PAIRED, K is not split: two blocks take neighbouring columns, and each copies half of the rows for both.
//
// Defined by the caller: N, K, ROWS, COLUMNS, SPLITS, IS_PAIRED, STAGES, IS_FP16 and SHARED_BYTES.

#define IS_SCALED 1
#define SWAPS (ROWS < 64)
#define SUM_COLUMNS (SWAPS ? ROWS : COLUMNS)
#include "cluster.cuh"
#include "warpgroup.cuh"

constexpr bool IS_SMALL = ROWS * COLUMNS <= 8192;
constexpr int SHARERS = 1 + IS_PAIRED, BLOCKS = SPLITS * SHARERS;
constexpr int CONSUMERS = 2 * (SWAPS ? COLUMNS : ROWS), THREADS = CONSUMERS + 32;
constexpr int ALL_STEPS = (K + STEP_BYTES - 1) / STEP_BYTES, MOST_STEPS = (ALL_STEPS + SPLITS - 1) / SPLITS;
constexpr int SLICE = (ROWS + SPLITS - 1) / SPLITS;  // The rows that a block adds up.

typedef float Row[COLUMNS + (SWAPS ? 4 : 8)];  // Padded, so that a warp writes to every bank.

struct __align__(1024) Shared {
  union {
    struct {
      char b[STAGES][COLUMNS * STEP_BYTES], a[STAGES][ROWS * STEP_BYTES];
    };
    Row sums[ROWS];
  };
  Row received[SPLITS > 1 ? (SPLITS - 1) * SLICE : 1];
  float scales[MOST_STEPS][ROWS + 2];
  Barrier filled[STAGES], emptied[STAGES], has_received;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Share {
  int first_row, rows, first_column, first_step, steps;
};

__device__ void produce(Shared& shared, const Share& share, const TensorMap& a, const TensorMap& b) {
  Ring<STAGES> ring;
#pragma unroll 1
  for (int step = share.first_step; step < share.first_step + share.steps; ++step, ring.advance()) {
    Barrier& filled = shared.filled[ring.stage];
    shared.emptied[ring.stage].await(ring.parity ^ 1);
    filled.expect((COLUMNS + ROWS) * STEP_BYTES);
    copy_box(shared.b[ring.stage], b, step, share.first_column, 0, filled);
    if (const int half = blockIdx.x % 2 * (ROWS / 2); IS_PAIRED)
      copy_box_for_both(shared.a[ring.stage] + half * STEP_BYTES, a, step, share.first_row + half, filled);
    else
      copy_box(shared.a[ring.stage], a, step, share.first_row, 0, filled);
  }
}

__device__ void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS) : "memory"); }

__device__ void load_scales(Shared& shared, const Share& share, const float* a_scale, const float* b_scale) {
  constexpr int IN_FLIGHT = ROWS * MOST_STEPS > 4 * CONSUMERS ? 16 : 4;
  for (int first = threadIdx.x; first < share.rows * MOST_STEPS; first += IN_FLIGHT * CONSUMERS) {
    float scales[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int index = first + i * CONSUMERS, step = min(index % MOST_STEPS, share.steps - 1);
      scales[i] = a_scale[min(index / MOST_STEPS, share.rows - 1) * ALL_STEPS + step] * b_scale[step];
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (const int index = first + i * CONSUMERS; index < ROWS * MOST_STEPS)
        shared.scales[index % MOST_STEPS][index / MOST_STEPS] = scales[i];
  }
  sync_consumers();
}

__device__ void consume(Shared& shared, const Share& share) {
  const int left = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, right = threadIdx.x % 4 * 2;
  const int side = uniform(threadIdx.x / 128) * 64 * STEP_BYTES;
  Sums totals = {}, products;
  Ring<STAGES> ring;
#pragma unroll 1
  for (int step = 0; step < share.steps; ++step, ring.advance()) {
    const char *a = shared.a[ring.stage], *b = shared.b[ring.stage];
    float2 scales[SWAPS ? ROWS / 8 : 1];
#pragma unroll
    for (int i = 0; i < sizeof(scales) / sizeof(float2); ++i)
      scales[i] = SWAPS ? *(const float2*)&shared.scales[step][8 * i + right]
                        : float2{shared.scales[step][left], shared.scales[step][left + 8]};
    shared.filled[ring.stage].await(ring.parity);
    products.pin();
    before_products();
    products.start(place_of((SWAPS ? b : a) + side), place_of(SWAPS ? a : b), false);
    after_products();
    await_products<0>();
    products.pin();
    __syncwarp();
    if (!IS_PAIRED)
      shared.emptied[ring.stage].arrive_as_warp();
    else if (threadIdx.x % 32 < 2)
      arrive_at(threadIdx.x % 2, &shared.emptied[ring.stage]);
#pragma unroll
    for (int i = 0; i < SUM_COLUMNS / 2; ++i) {
      const float2 pair = scales[SWAPS ? i / 4 : 0];
      totals.at[i] = fmaf(products.at[i], (SWAPS ? i : i / 2) % 2 ? pair.y : pair.x, totals.at[i]);
    }
  }
  sync_consumers();
#pragma unroll
  for (int i = 0; i < SUM_COLUMNS / 2; i += 2) {
    const int down = left + i / 2 % 2 * 8, across = right + i / 4 * 8;
    if (SWAPS)
      shared.sums[across][down] = totals.at[i], shared.sums[across + 1][down] = totals.at[i + 1];
    else
      *(float2*)&shared.sums[down][across] = {totals.at[i], totals.at[i + 1]};
  }
}

// Every block sends each of the others a slice of its rows.
__device__ void exchange(Shared& shared, int rows, int split) {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  sync_consumers();
  auto bytes_for = [&](int block) { return min(max(rows - block * SLICE, 0), SLICE) * (int)sizeof(Row); };
  const int to = threadIdx.x;
  if (to == split)
    shared.has_received.expect((SPLITS - 1) * bytes_for(split));
  else if (to < SPLITS && bytes_for(to))
    send_bytes(to, shared.received[(split - (split > to)) * SLICE], shared.sums[to * SLICE], bytes_for(to),
               &shared.has_received);
  __syncwarp();
  shared.has_received.await(0);
}

__device__ void add_and_store(const Shared& shared, const Share& share, int split, Half* out) {
  const int column = threadIdx.x % (COLUMNS / 4) * 4, rows = min(share.rows - split * SLICE, SLICE);
  if (share.first_column + column >= N) return;
  out += (long long)(share.first_row + split * SLICE) * N + share.first_column + column;
#pragma unroll 4
  for (int row = threadIdx.x / (COLUMNS / 4); row < rows; row += CONSUMERS / (COLUMNS / 4)) {
    Four sums = {};
#pragma unroll
    for (int from = 0; from < SPLITS; ++from) {
      const Row* slice =
          from == split ? shared.sums + split * SLICE : shared.received + (from - (from > split)) * SLICE;
      const Four part = *(const Four*)&slice[row][column];
#pragma unroll
      for (int c = 0; c < 4; ++c) sums.at[c] = from ? sums.at[c] + part.at[c] : part.at[c];
    }
    *(uint2*)(out + (long long)row * N) = {pack(sums.at[0], sums.at[1]), pack(sums.at[2], sums.at[3])};
  }
}

extern "C" __global__ void __cluster_dims__(BLOCKS) __launch_bounds__(THREADS, IS_SMALL ? 2 : 1)
    multiply(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const float* a_scale,
             const float* b_scale, Half* out, int rows, int row_tiles) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int split = blockIdx.x % SPLITS, tile = blockIdx.x / BLOCKS, first_row = tile % row_tiles * ROWS;
  const int first_step = split * ALL_STEPS / SPLITS;
  const int first_column = (tile / row_tiles * SHARERS + blockIdx.x % SHARERS) * COLUMNS;
  const Share share = {first_row, min(rows - first_row, ROWS), first_column, first_step,
                       (split + 1) * ALL_STEPS / SPLITS - first_step};
  a_scale += (long long)first_row * ALL_STEPS + first_step;
  b_scale += (long long)(min(first_column, N - 1) / 128) * ALL_STEPS + first_step;
  if (threadIdx.x < STAGES) {
    shared.filled[threadIdx.x].init(1);
    shared.emptied[threadIdx.x].init(SHARERS * CONSUMERS / 32);
  } else if (threadIdx.x == CONSUMERS) {
    shared.has_received.init(1);
    prefetch_map(a), prefetch_map(b), prefetch(b_scale);
  }
  __syncthreads();
  arrive_in_cluster();
  wait_then_release();
  if (uniform(threadIdx.x) == CONSUMERS) {
    if (IS_PAIRED) await_cluster();
    if (threadIdx.x == CONSUMERS) produce(shared, share, a, b);
    __syncwarp();
    if (!IS_PAIRED) await_cluster();
    arrive_in_cluster();
  } else {
    load_scales(shared, share, a_scale, b_scale);
    consume(shared, share);
    await_cluster();
    exchange(shared, share.rows, split);
    __syncwarp();
    arrive_in_cluster();
    add_and_store(shared, share, split, out);
    __syncwarp();
  }
  await_cluster();  // No block may end before the others have what it sent.
}
