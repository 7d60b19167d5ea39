// linear_fp8 and output_projection on Hopper for few rows, in one launch.
//
// A cluster takes TILES tiles of 64 columns, and splits K among its blocks. A block quantises its stretch of every row
// into shared memory, while TMA fills a ring with its weights. Those are wgmma's left operand, and a warpgroup takes a
// tile at a time. The splits' sums meet through DSMEM and are added in order.
//
// Defined by the caller: those of activations.cuh; N (of all groups), GROUPS, IS_E8M0, MOST_ROWS, SPLITS, TILES,
// WARPGROUPS, STAGES, PREFETCHED (boxes that go to the L2 cache before the PDL wait), IS_CONSTANT (the ring may be
// filled before it too), REUSES_RING (for the sums that arrive) and SHARED_BYTES.

#define IS_SCALED 1
#define WGMMA_N (MOST_ROWS < 8 ? 8 : MOST_ROWS)
#include "activations.cuh"
#include "cluster.cuh"
#include "weights.cuh"

constexpr int ROWS = WGMMA_N, TILE = 64, THREADS = 128 * WARPGROUPS, WARPS = THREADS / 32;
constexpr int STEPS = ALL_STEPS / SPLITS, BOXES = TILES * STEPS, ROUNDS = (TILES + WARPGROUPS - 1) / WARPGROUPS;
constexpr int TOGETHER = STEPS % 2 == 0 && ROWS * WARPGROUPS <= 64 ? 2 : 1;  // Steps between two waits for wgmma.
constexpr int STRIPS = 4 * TILES, OWN_STRIPS = (STRIPS + SPLITS - 1) / SPLITS;  // A strip is one warp's 16 columns.
static_assert(ALL_STEPS % SPLITS == 0 && BOXES <= THREADS && (STAGES > WARPGROUPS || STAGES == BOXES));
static_assert(SPLITS == 1 || !GAIN_BITS);

typedef Float4 Received[OWN_STRIPS][ROWS / 8][SPLITS][32];

struct __align__(1024) SharedStorage {
  char weights[STAGES][TILE * STEP_BYTES], rows[STEPS][ROWS * STEP_BYTES];
  Float4 spare[SPLITS > 1 && !REUSES_RING ? sizeof(Received) / sizeof(Float4) : 1];
  float row_scales[STEPS][ROWS], squares[GAIN_BITS ? ROWS : 1][STEPS], weight_scales[TILES][STEPS];
  Mbarrier full_barriers[BOXES], has_received;  // Each is used once, so no warpgroup can mistake a phase.

  __device__ Received& received() { return *(Received*)(REUSES_RING ? (void*)weights : spare); }
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
static_assert(!REUSES_RING || sizeof(Received) <= (STAGES * TILE + STEPS * ROWS) * STEP_BYTES);

// The weights come in boxes of one tile by one step: round by round, then step by step, then by warpgroup.
__device__ int tiles_in(int round) { return TILES % WARPGROUPS ? min(WARPGROUPS, TILES - round * WARPGROUPS) : WARPGROUPS; }

struct Weights {
  const TensorMap& map;
  int first_column, first_step;

  __device__ int2 corner(int box) const {
    const int round = box / (WARPGROUPS * STEPS), place = box % (WARPGROUPS * STEPS), tiles = tiles_in(round);
    return {(first_step + place / tiles) * STEP_BYTES, first_column + (round * WARPGROUPS + place % tiles) * TILE};
  }
  __device__ void prefetch(int box) const { tma_prefetch_l2(map, corner(box).x / STEP_BYTES, corner(box).y); }
  // Each is read once, so its lines are the first to leave the L2 cache.
  __device__ void load(SharedStorage& shared, int box) const {
    const int2 at = corner(box);
    shared.full_barriers[box].arrive_expect_tx(TILE * STEP_BYTES);
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        " cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, 0}], [%4], policy; }" ::"r"(smem_address(shared.weights[box % STAGES])),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(smem_address(&shared.full_barriers[box]))
        : "memory");
  }
};

// A warp takes one step of four rows at a time, and writes it in TMA's 128-byte swizzle.
__device__ void quantise(SharedStorage& shared, const Activations& input, int rows, int first_step) {
  constexpr int QUADS = MOST_ROWS / 4, ITEMS = QUADS * STEPS, EACH = (ITEMS + WARPS - 1) / WARPS;
  constexpr int MOST_IN_FLIGHT = (WARPGROUPS > 2 ? 4 : 8) / (1 + IS_GATED);
  constexpr int IN_FLIGHT = EACH < MOST_IN_FLIGHT ? EACH : MOST_IN_FLIGHT;
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (unsigned first = uniform(threadIdx.x / 32); first < ITEMS; first += IN_FLIGHT * WARPS) {
    auto item_at = [&](int i) { return ITEMS % (IN_FLIGHT * WARPS) ? min(first + i * WARPS, ITEMS - 1) : first + i * WARPS; };
    Loaded loaded[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      loaded[i] = input.load(min((int)(item_at(i) % QUADS * 4) + lane / TEAM, rows - 1), first_step + item_at(i) / QUADS);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int row = item_at(i) % QUADS * 4 + lane / TEAM, step = item_at(i) / QUADS;
      const Quantised group = input.quantised(loaded[i], first_step + step);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        *(uint2*)&shared.rows[step][row * STEP_BYTES + (Activations::column(0, half) ^ row % 8 * 16)] = group.bytes[half];
      if (lane % TEAM == 0) {
        shared.row_scales[step][row] = group.scale;
        if (GAIN_BITS) shared.squares[row][step] = group.squares;
      }
    }
  }
  if (GAIN_BITS) {
    __syncthreads();
    for (int item = threadIdx.x; item < STEPS * MOST_ROWS; item += THREADS)
      shared.row_scales[item / MOST_ROWS][item % MOST_ROWS] *= input.norm_factor(shared.squares[item % MOST_ROWS]);
  }
}

__device__ Accumulator multiply(SharedStorage& shared, const Weights& weights, int round, int warpgroup) {
  const int tile = round * WARPGROUPS + warpgroup, stride = tiles_in(round);
  Accumulator sums = {}, products[TOGETHER];
#pragma unroll 1
  for (int first = 0, box = round * WARPGROUPS * STEPS + warpgroup; first < STEPS; first += TOGETHER, box += TOGETHER * stride) {
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) shared.full_barriers[box + i * stride].wait(0), products[i].pin();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i)
      products[i].wgmma(smem_descriptor(shared.weights[(box + i * stride) % STAGES]), smem_descriptor(shared.rows[first + i]), false);
    wgmma_commit();
    float2 scales[TOGETHER][ROWS / 8];
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i)
#pragma unroll
      for (int eight = 0; eight < ROWS / 8; ++eight) {
        const float2 of_rows = *(const float2*)&shared.row_scales[first + i][8 * eight + threadIdx.x % 4 * 2];
        const float of_weights = shared.weight_scales[tile][first + i];
        scales[i][eight] = {of_rows.x * of_weights, of_rows.y * of_weights};
      }
    wgmma_wait<0>();
    if (box + STAGES < BOXES) {
      asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");
      const int next = box + threadIdx.x % 128 / 32 * stride + STAGES;
      if (threadIdx.x % 32 == 0 && threadIdx.x % 128 < 32 * TOGETHER && next < BOXES) weights.load(shared, next);
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) {
      products[i].pin();
#pragma unroll
      for (int j = 0; j < ROWS / 2; ++j)
        sums.at[j] = fmaf(products[i].at[j], j % 2 ? scales[i][j / 4].y : scales[i][j / 4].x, sums.at[j]);
    }
  }
  return sums;
}

// A warp's 16 columns of 8 rows, as wgmma leaves them. Each row goes out as one sector.
__device__ void store(const float* sums, Half* out, int first_row, int rows, int first_column) {
  unsigned left = pack(sums[0], sums[1]), right = pack(sums[2], sums[3]);
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(left));
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(right));
  const int lane = threadIdx.x % 32, row = first_row + lane / 4, column = first_column + lane % 2 * 8 + (lane & 2) * 2;
  const unsigned other = __shfl_xor_sync(ALL_LANES, lane % 2 ? left : right, 1);
  if (row < rows && column < N) *(uint2*)(out + (long long)row * N + column) = lane % 2 ? uint2{other, right} : uint2{left, other};
}

// To the block that adds up this strip. Only the lanes that hold a row send.
__device__ void send(SharedStorage& shared, const Accumulator& sums, int strip, int split, int rows) {
  const int lane = threadIdx.x % 32, owner = strip % SPLITS;
#pragma unroll
  for (int eight = 0; eight < ROWS / 8; ++eight)
    if (const float* four = sums.at + 4 * eight; 8 * eight + lane % 4 * 2 < rows)
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(
                       dsmem_address(owner, &shared.received()[strip / SPLITS][eight][split][lane])),
                   "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(dsmem_address(owner, &shared.has_received))
                   : "memory");
}

__device__ void add_and_store(SharedStorage& shared, Half* out, int rows, int first_column, int split, int strips) {
  shared.has_received.wait(0);
  for (int piece = uniform(threadIdx.x / 32); piece < strips * (ROWS / 8); piece += WARPS) {
    const int strip = piece / (ROWS / 8), eight = piece % (ROWS / 8);
    Float4 sums = {};
#pragma unroll
    for (int from = 0; from < SPLITS; ++from) {
      const Float4 part = shared.received()[strip][eight][from][threadIdx.x % 32];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.at[i] += part.at[i];
    }
    store(sums.at, out, 8 * eight, rows, first_column + (strip * SPLITS + split) * 16);
  }
}

extern "C" __global__ void __cluster_dims__(SPLITS) __launch_bounds__(THREADS, 2)
    hal_linear_fp8_fused_sm90(const __grid_constant__ TensorMap map, const Half* x, const void* table,
                              const void* positions, const BlockScale<IS_E8M0>* weight_scales, Half* out,
                              long long row_stride, float number, int last_position, int rows) {
  extern __shared__ SharedStorage memory[];
  SharedStorage& shared = memory[0];
  const int split = blockIdx.x % SPLITS, first_column = blockIdx.x / SPLITS * (TILES * TILE), box = threadIdx.x;
  const int own_strips = (STRIPS - split + SPLITS - 1) / SPLITS;
  const Weights weights = {map, first_column, split * STEPS};
  weight_scales += min(first_column + box / STEPS * TILE, N - 1) / 128 * ALL_STEPS + split * STEPS + box % STEPS;
  BlockScale<IS_E8M0> weight_scale;
  if (box < BOXES) {
    shared.full_barriers[box].init(1);
    if (IS_CONSTANT) weight_scale = *weight_scales; else prefetch_l2(weight_scales);
    if (IS_CONSTANT && box < STAGES) weights.load(shared, box);
    if (box >= IS_CONSTANT * STAGES && box < IS_CONSTANT * STAGES + PREFETCHED) weights.prefetch(box);
  }
  if (GAIN_BITS && threadIdx.x < K * GAIN_BITS / 1024) prefetch_l2((const char*)table + 128 * threadIdx.x);
  if (SPLITS > 1 && threadIdx.x == THREADS - 1) {
    shared.has_received.init(1);
    shared.has_received.arrive_expect_tx(own_strips * SPLITS * ((rows + 1) / 2) * 8 * sizeof(Float4));
  }
  __syncwarp();
  if (SPLITS > 1 && !REUSES_RING) cluster_arrive_relaxed();
  pdl_wait_then_release();
  if (!IS_CONSTANT && box < BOXES) weight_scale = *weight_scales;
  if (!IS_CONSTANT && box < STAGES) weights.load(shared, box);
  __syncwarp();
  const int first_step = first_column / (N / GROUPS) * ALL_STEPS + split * STEPS;
  quantise(shared, {x, table, positions, row_stride, number, last_position}, rows, first_step);
  if (box < BOXES) shared.weight_scales[box / STEPS][box % STEPS] = weight_scale;
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();

  const int warp = uniform(threadIdx.x / 32), warpgroup = warp / 4;
  if (SPLITS == 1) {
#pragma unroll 1
    for (int round = 0; round * WARPGROUPS + warpgroup < TILES; ++round) {
      const Accumulator sums = multiply(shared, weights, round, warpgroup);
#pragma unroll
      for (int eight = 0; eight < ROWS / 8; ++eight)
        store(sums.at + 4 * eight, out, 8 * eight, rows, first_column + (round * WARPS + warp) * 16);
    }
  } else {
    Accumulator sums[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
      if (round * WARPGROUPS + warpgroup < TILES) sums[round] = multiply(shared, weights, round, warpgroup);
    if (REUSES_RING) cluster_arrive_relaxed();
    cluster_wait();
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
      if (round * WARPGROUPS + warpgroup < TILES) send(shared, sums[round], round * WARPS + warp, split, rows);
    add_and_store(shared, out, rows, first_column, split, own_strips);
  }
}
