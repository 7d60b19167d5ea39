// linear_fp8 and output_projection on Hopper for few rows, in one launch.
//
// A cluster takes up to TILES tiles of 64 columns, and splits K among its blocks. A block quantises its stretch of
// every row into shared memory, while one thread fills a ring with its weights by TMA. Those are wgmma's left operand,
// and a warpgroup takes a tile at a time. The splits' sums meet through DSMEM and are added in order.
//
// Defined by the caller: those of activations.cuh; N (of all groups), GROUPS, IS_E8M0, MOST_ROWS, CLUSTERS (of a
// group), SPLITS, STAGES, DEPTH (the steps of a stage), IS_CONSTANT (the weights may be read before the PDL wait) and
// SHARED_BYTES.

#define IS_SCALED 1
#define WGMMA_N (MOST_ROWS < 8 ? 8 : MOST_ROWS)
#include "activations.cuh"
#include "cluster.cuh"
#include "weights.cuh"

constexpr int ROWS = WGMMA_N, TILE = 64, WARPGROUPS = 2, CONSUMERS = 128 * WARPGROUPS, WARPS = CONSUMERS / 32;
constexpr int GROUP_TILES = (N / GROUPS + TILE - 1) / TILE, TILES = (GROUP_TILES + CLUSTERS - 1) / CLUSTERS;
constexpr int STEPS = ALL_STEPS / SPLITS, PIECES = TILES * STEPS / DEPTH;
constexpr int ROUNDS = (TILES + WARPGROUPS - 1) / WARPGROUPS;
constexpr int OWN_STRIPS = (4 * TILES + SPLITS - 1) / SPLITS;  // A strip is one warp's 16 columns.
// Enough to saturate memory. The loads of the rows would queue behind any more.
constexpr int IN_FLIGHT = 8 / DEPTH;
static_assert(ALL_STEPS % (SPLITS * DEPTH) == 0 && TILES * STEPS <= CONSUMERS && (SPLITS == 1 || !GAIN_BITS));

struct __align__(1024) SharedStorage {
  char weights[STAGES][DEPTH][TILE * STEP_BYTES], rows[STEPS][ROWS * STEP_BYTES];
  Float4 received[SPLITS > 1 ? OWN_STRIPS : 1][SPLITS > 1 ? ROWS / 8 : 1][SPLITS][32];
  float row_scales[STEPS][ROWS], squares[GAIN_BITS ? ROWS : 1][STEPS], weight_scales[TILES][STEPS];
  Mbarrier full_barriers[PIECES], empty_barriers[PIECES], has_received;  // Each is used once, so they need no phases.
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

// The weights come in pieces of one tile by DEPTH steps: round by round, then along K, then by warpgroup.
struct Share {
  int rows, group, first_column, tiles, split;

  __device__ int tiles_in(int round) const { return min(WARPGROUPS, tiles - round * WARPGROUPS); }
  __device__ int own_strips() const { return (4 * tiles - split + SPLITS - 1) / SPLITS; }

  template <typename Visit>
  __device__ void for_each_piece(int count, Visit visit) const {
    int round = 0, step = 0, tile = 0;
#pragma unroll 1
    for (int piece = 0; piece < min(count, tiles * STEPS / DEPTH); ++piece) {
      visit(piece, split * STEPS + step, first_column + (round * WARPGROUPS + tile) * TILE);
      if (++tile == tiles_in(round)) tile = 0, step += DEPTH;
      if (step == STEPS) step = 0, ++round;
    }
  }
};

// A warp's lanes would take turns, at some 50 cycles each.
__device__ void init_barriers(SharedStorage& shared) {
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x % 32 == 0 && warp < WARPS)
#pragma unroll
    for (int first = 0; first < PIECES; first += WARPS) {
      if (first + warp < PIECES) shared.full_barriers[first + warp].init(1);
      if (first + warp < PIECES - STAGES) shared.empty_barriers[first + warp].init(4);
    }
}

__device__ void produce(SharedStorage& shared, const Share& share, const TensorMap& map) {
  if (!IS_CONSTANT) {
    share.for_each_piece(IN_FLIGHT / 2, [&](int, int step, int column) {
      for (int i = 0; i < DEPTH; ++i) tma_prefetch_l2(map, step + i, column);
    });
    pdl_wait();
  }
  share.for_each_piece(PIECES, [&](int piece, int step, int column) {
    if (piece >= IN_FLIGHT) shared.full_barriers[piece - IN_FLIGHT].wait(0);
    if (piece >= STAGES) shared.empty_barriers[piece - STAGES].wait(0);
    shared.full_barriers[piece].arrive_expect_tx(sizeof(shared.weights[0]));
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
      tma_load_once(shared.weights[piece % STAGES][i], map, step + i, column, shared.full_barriers[piece]);
  });
}

__device__ void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS) : "memory"); }

// A team takes one step of one row at a time, and writes it in TMA's 128-byte swizzle.
__device__ void quantise(SharedStorage& shared, const Share& share, const Activations& input) {
  constexpr int TEAMS = CONSUMERS / TEAM, ITEMS = MOST_ROWS * STEPS, EACH = (ITEMS + TEAMS - 1) / TEAMS;
  constexpr int MOST = IS_GATED || ROTARY || GAIN_BITS ? 4 : 8, AT_ONCE = EACH < MOST ? EACH : MOST;
  const int first_step = share.group * ALL_STEPS + share.split * STEPS;
#pragma unroll 1
  for (unsigned first = threadIdx.x / TEAM; uniform(first) < ITEMS; first += AT_ONCE * TEAMS) {
    auto item = [&](int i) {
      return ITEMS % (AT_ONCE * TEAMS) ? min(first + i * TEAMS, ITEMS - 1) : first + i * TEAMS;
    };
    Loaded loaded[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      loaded[i] = input.load(min((int)(item(i) % MOST_ROWS), share.rows - 1), first_step + item(i) / MOST_ROWS);
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const int row = item(i) % MOST_ROWS, step = item(i) / MOST_ROWS;
      const Quantised group = input.quantised(loaded[i], first_step + step);
      char* to = shared.rows[step] + row * STEP_BYTES;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        *(uint2*)(to + (Activations::column(0, half) ^ row % 8 * 16)) = group.bytes[half];
      if (threadIdx.x % TEAM == 0) {
        shared.row_scales[step][row] = group.scale;
        if (GAIN_BITS) shared.squares[row][step] = group.squares;
      }
    }
  }
  if (GAIN_BITS) {
    sync_consumers();
    for (int item = threadIdx.x; item < ITEMS; item += CONSUMERS)
      shared.row_scales[item / MOST_ROWS][item % MOST_ROWS] *= input.norm_factor(shared.squares[item % MOST_ROWS]);
  }
}

__device__ Accumulator multiply(SharedStorage& shared, const Share& share, int round, int warpgroup) {
  const int tile = round * WARPGROUPS + warpgroup;
  int piece = round * WARPGROUPS * (STEPS / DEPTH) + warpgroup;
  Accumulator sums = {}, products[DEPTH];
#pragma unroll 1
  for (int step = 0; step < STEPS; step += DEPTH, piece += share.tiles_in(round)) {
    shared.full_barriers[piece].wait(0);
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) products[i].pin();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
      products[i].wgmma(smem_descriptor(shared.weights[piece % STAGES][i]),
                        smem_descriptor(shared.rows[step + i]), false);
    wgmma_commit();
    float2 scales[DEPTH][ROWS / 8];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
#pragma unroll
      for (int eight = 0; eight < ROWS / 8; ++eight) {
        const float2 of_rows = *(const float2*)&shared.row_scales[step + i][8 * eight + threadIdx.x % 4 * 2];
        const float of_weights = shared.weight_scales[tile][step + i];
        scales[i][eight] = {of_rows.x * of_weights, of_rows.y * of_weights};
      }
    wgmma_wait<0>();
    if (piece < PIECES - STAGES && threadIdx.x % 32 == 0) shared.empty_barriers[piece].arrive();
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      products[i].pin();
#pragma unroll
      for (int j = 0; j < ROWS / 2; ++j)
        sums.at[j] = fmaf(products[i].at[j], j % 2 ? scales[i][j / 4].y : scales[i][j / 4].x, sums.at[j]);
    }
  }
  return sums;
}

// A warp's 16 columns of 8 rows, as wgmma leaves them. Each row goes out as one sector.
__device__ void store(const float* sums, Half* out, const Share& share, int eight, int strip) {
  unsigned left = pack(sums[0], sums[1]), right = pack(sums[2], sums[3]);
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(left));
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(right));
  const int lane = threadIdx.x % 32, row = 8 * eight + lane / 4;
  const int column = share.first_column + 16 * strip + lane % 2 * 8 + (lane & 2) * 2;
  const unsigned other = __shfl_xor_sync(ALL_LANES, lane % 2 ? left : right, 1);
  if (row < share.rows && column < N)
    *(uint2*)(out + (long long)row * N + column) = lane % 2 ? uint2{other, right} : uint2{left, other};
}

// To the block that adds up this strip. Only the lanes that hold a row send.
__device__ void send(SharedStorage& shared, const Share& share, const Accumulator& sums, int strip) {
  const int lane = threadIdx.x % 32, owner = strip % SPLITS;
#pragma unroll
  for (int eight = 0; eight < ROWS / 8; ++eight)
    if (const float* four = sums.at + 4 * eight; 8 * eight + lane % 4 * 2 < share.rows)
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(
                       dsmem_address(owner, &shared.received[strip / SPLITS][eight][share.split][lane])),
                   "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]),
                   "r"(dsmem_address(owner, &shared.has_received))
                   : "memory");
}

__device__ void add_and_store(SharedStorage& shared, const Share& share, Half* out) {
  shared.has_received.wait(0);
  for (int piece = uniform(threadIdx.x / 32); piece < share.own_strips() * (ROWS / 8); piece += WARPS) {
    const int strip = piece / (ROWS / 8), eight = piece % (ROWS / 8);
    Float4 sums = {};
#pragma unroll
    for (int from = 0; from < SPLITS; ++from) {
      const Float4 part = shared.received[strip][eight][from][threadIdx.x % 32];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.at[i] += part.at[i];
    }
    store(sums.at, out, share, eight, strip * SPLITS + share.split);
  }
}

__device__ void consume(SharedStorage& shared, const Share& share, Half* out) {
  const int warp = uniform(threadIdx.x / 32), warpgroup = warp / 4;
  if (SPLITS == 1) {
#pragma unroll 1
    for (int round = 0; warpgroup < share.tiles_in(round); ++round) {
      const Accumulator sums = multiply(shared, share, round, warpgroup);
#pragma unroll
      for (int eight = 0; eight < ROWS / 8; ++eight)
        store(sums.at + 4 * eight, out, share, eight, round * WARPS + warp);
    }
    return;
  }
  Accumulator sums[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round)
    if (warpgroup < share.tiles_in(round)) sums[round] = multiply(shared, share, round, warpgroup);
  cluster_wait();
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round)
    if (warpgroup < share.tiles_in(round)) send(shared, share, sums[round], round * WARPS + warp);
  add_and_store(shared, share, out);
}

extern "C" __global__ void __cluster_dims__(SPLITS) __launch_bounds__(CONSUMERS + 32, 2)
    hal_linear_fp8_fused_sm90(const __grid_constant__ TensorMap map, const Half* x, const void* table,
                              const void* positions, const BlockScale<IS_E8M0>* weight_scales, Half* out,
                              long long row_stride, float number, int last_position, int rows) {
  extern __shared__ SharedStorage memory[];
  SharedStorage& shared = memory[0];
  const int group = blockIdx.x / SPLITS / CLUSTERS, split = blockIdx.x % SPLITS;
  const long long cluster = blockIdx.x / SPLITS % CLUSTERS;
  const int first_tile = cluster * GROUP_TILES / CLUSTERS, end_tile = (cluster + 1) * GROUP_TILES / CLUSTERS;
  const Share share = {rows, group, (group * GROUP_TILES + first_tile) * TILE, end_tile - first_tile, split};
  init_barriers(shared);
  if (threadIdx.x == CONSUMERS) {
    prefetch_tensor_map(map);
    shared.has_received.init(1);
    shared.has_received.arrive_expect_tx(share.own_strips() * SPLITS * ((rows + 1) / 2) * 8 * sizeof(Float4));
  }
  __syncthreads();
  if (SPLITS > 1) cluster_arrive_relaxed();
  if (uniform(threadIdx.x) == CONSUMERS) {
    if (threadIdx.x == CONSUMERS) produce(shared, share, map);
    __syncwarp();
    if (SPLITS > 1) cluster_wait();
    return;
  }
  const int tile = min((int)threadIdx.x / STEPS, share.tiles - 1), step = threadIdx.x % STEPS;
  weight_scales += (share.first_column + tile * TILE) / 128 * ALL_STEPS + split * STEPS + step;
  BlockScale<IS_E8M0> weight_scale;
  if (IS_CONSTANT) weight_scale = *weight_scales; else prefetch_l2(weight_scales);
  if (GAIN_BITS && threadIdx.x < K * GAIN_BITS / 1024) prefetch_l2((const char*)table + 128 * threadIdx.x);
  pdl_wait_then_release();
  if (!IS_CONSTANT) weight_scale = *weight_scales;
  quantise(shared, share, {x, table, positions, row_stride, number, last_position});
  weight_scale.pin();
  shared.weight_scales[tile][step] = weight_scale;
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  sync_consumers();
  consume(shared, share, out);
}
