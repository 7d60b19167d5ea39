// The two GEMMs of fused_moe on MXFP4, over rows sorted by expert.
//
// A block stays on its SM and draws tiles: a group of at most TOKENS rows, by 256 rows of their expert's weights.
// The weights are wgmma's left operand, so a group is padded only to a multiple of 8. Four warpgroups take 64 rows each;
// while one widens its weights, the others keep the tensor cores busy. A fifth feeds the pipeline.
// In the first GEMM a tile is 128 rows of the gate and 128 of up, and gives one chunk of the second's input.
//
// Defined by the caller: IS_DOWN, N (the result's columns), K, TOKENS, CHUNKS (in a stage), STAGES, SHARED_BYTES,
// and IS_SCALED for inputs in e4m3 with a scale for each row.

#include "mxfp4_e4m3.cuh"
#include "wgmma_from_registers.cuh"

constexpr int WARPS = 16, HALF_ROWS = 128, TILE_COLUMNS = IS_DOWN ? 2 * HALF_ROWS : HALF_ROWS;
constexpr int INPUT_BYTES = IS_SCALED ? 1 : 2, PANELS = INPUT_BYTES * CHUNKS;  // Of 128 bytes, the swizzle's width.
constexpr int STEPS = K / (CHUNKS * CHUNK), SECOND_HALF = IS_DOWN ? HALF_ROWS : N;
constexpr int TILES_AHEAD = 16;
// Scales come for several steps at once, since a row has only 4 bytes for a chunk.
constexpr int SCALE_STEPS = K % 512 ? 1 : 4 / CHUNKS, SCALE_STAGES = (STAGES + 2 * SCALE_STEPS - 2) / SCALE_STEPS;
constexpr int SCALE_ROW_BYTES = SCALE_STEPS * CHUNKS * CHUNK_SCALES, INPUT_SCALE_STAGES = STAGES / STEPS + 1;
// The second GEMM then waits for each group's rows, not for the whole of the first.
constexpr bool OVERLAPS = USE_PDL;

struct __align__(16) Tile {
  short expert, rows;  // No rows: there are no more tiles.
  int group, first_row, first_column;
};

struct __align__(1024) SharedStorage {
  Uint4 inputs[STAGES][PANELS][TOKENS][8];
  Uint4 weights[STAGES][2 * HALF_ROWS][CHUNKS * 4];  // Swizzled if a row has 128 bytes.
  unsigned char scales[SCALE_STAGES][2 * HALF_ROWS + 32][SCALE_ROW_BYTES];
  float input_scales[INPUT_SCALE_STAGES][TOKENS];
  int sources[TOKENS];
  Tile tiles[TILES_AHEAD];
  Mbarrier full_barriers[STAGES], empty_barriers[STAGES];
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES && STAGES + 1 < TILES_AHEAD);

struct Problem {
  const char* inputs;
  const float* input_scales;
  const int* tokens;
  const unsigned char* scales;
  Schedule* schedule;
  Half* out;
  float limit;
  bool is_tiled;
};

// So that the scales of a warp's rows lie in different banks.
__device__ constexpr int with_gaps(int row) { return row + row / (IS_DOWN ? 8 : 32); }

struct Pipeline : PipelineState<STAGES> {
  unsigned scale_step = 0;

  __device__ void advance() {
    PipelineState::advance();
    if (++scale_step == SCALE_STAGES * SCALE_STEPS) scale_step = 0;
  }
  __device__ unsigned char* scales(SharedStorage& shared, int row) const {
    return shared.scales[scale_step / SCALE_STEPS][with_gaps(row)] + scale_step % SCALE_STEPS * CHUNKS * CHUNK_SCALES;
  }
};

// Calls `load` with each stage of the tile once it is empty, and the step.
template <typename Load>
__device__ void for_each_stage(SharedStorage& shared, Pipeline& pipeline, Load load) {
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step, pipeline.advance()) {
    shared.empty_barriers[pipeline.stage].wait(pipeline.parity ^ 1);
    load(pipeline.stage, step);
    __syncwarp();
  }
}

__device__ void arrive_with_copies(Mbarrier& full_barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(smem_address(&full_barrier)) : "memory");
}

// A tile is drawn in steps, so that nobody waits for memory in between.
struct Draw {
  static constexpr int COLUMN_TILES = (N + TILE_COLUMNS - 1) / TILE_COLUMNS;
  Schedule& schedule;
  int groups, taken;
  Group group;

  __device__ unsigned index() const { return gridDim.x + taken; }
  __device__ void take() {
    asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff;" : "=r"(taken) : "l"(schedule.taken + IS_DOWN));
  }
  __device__ void look_up() {
    if (index() / COLUMN_TILES < groups) group = schedule.groups[index() / COLUMN_TILES];
  }
  __device__ Tile tile() const {
    if (index() / COLUMN_TILES >= groups) return {};
    return {(short)group.expert, (short)group.rows, int(index() / COLUMN_TILES), group.first_row,
            int(index() % COLUMN_TILES * TILE_COLUMNS)};
  }
};

__device__ void load_weights(SharedStorage& shared, Pipeline& pipeline, const Problem& problem, const Tile& tile,
                             const TensorMap& weights, Tile& next) {
  Draw draw = {*problem.schedule, problem.schedule->count};
  for_each_stage(shared, pipeline, [&](int stage, int step) {
    if (threadIdx.x % 32) return;
    if (step == max(STEPS - 5, 0)) draw.take();
    if (step == max(STEPS - 3, 0)) draw.look_up();
    shared.full_barriers[stage].arrive_expect_tx(sizeof(shared.weights[0]));
#pragma unroll
    for (int half = 0; half < 2; ++half)
      tma_load_weights<K>(shared.weights[stage][half * HALF_ROWS], weights, problem.is_tiled, step * CHUNKS * CHUNK_BYTES,
                          tile.first_column + half * SECOND_HALF, tile.expert, EVICT_NORMAL, shared.full_barriers[stage]);
  });
  if (threadIdx.x % 32 == 0) next = draw.tile();
}

__device__ void load_scales(SharedStorage& shared, Pipeline& pipeline, const Problem& problem, const Tile& tile) {
  const int lane = threadIdx.x % 32, row_bytes = K / 32;
  const long long first_row = (long long)tile.expert * N * (IS_DOWN ? 1 : 2) + tile.first_column + lane;
  const int second_half = IS_DOWN && tile.first_column + HALF_ROWS == N ? 0 : SECOND_HALF;
  for_each_stage(shared, pipeline, [&](int stage, int step) {
#pragma unroll 1
    for (int half = 0; half < (step % SCALE_STEPS ? 0 : 2); ++half) {
      const unsigned char* from = problem.scales + (first_row + half * second_half) * row_bytes + step * CHUNKS * CHUNK_SCALES;
#pragma unroll
      for (int row = 0; row < HALF_ROWS; row += 32)
        cp_async<SCALE_ROW_BYTES>(pipeline.scales(shared, half * HALF_ROWS + row + lane), from + row * row_bytes);
    }
    arrive_with_copies(shared.full_barriers[stage]);
  });
}

// Two warps take 8 rows at a time. Rows past the group keep what they held, which no result depends on.
__device__ void load_inputs(SharedStorage& shared, Pipeline& pipeline, const Problem& problem, const Tile& tile,
                            unsigned turn) {
  const int first = threadIdx.x % 64 / 8, vector = threadIdx.x % 8;
  auto source = [&](int row) { return IS_DOWN ? tile.first_row + row : shared.sources[row]; };
  if (IS_DOWN && OVERLAPS) {
    problem.schedule->groups[tile.group].wait_for(stores_of_up(K) + (IS_SCALED ? tile.rows : 0));
  } else if (IS_DOWN) {
    pdl_wait();
  } else {
    for (int row = first + 8 * vector; row < tile.rows; row += 64)
      shared.sources[row] = problem.tokens[tile.first_row + row];
    __syncwarp();
  }
  for_each_stage(shared, pipeline, [&](int stage, int step) {
    const char* columns = problem.inputs + step * PANELS * 128 + vector * 16;
    const unsigned to = smem_address(&shared.inputs[stage][0][0][vector ^ first]);
#pragma unroll 2
    for (int row = first; row < tile.rows; row += 8) {
      const char* from = columns + (long long)source(row) * (K * INPUT_BYTES);
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel)
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to + (panel * TOKENS + row) * 128),
                     "l"(from + panel * 128));
    }
    if (IS_SCALED && step == STEPS - 1)
      for (int row = first + 8 * vector; row < tile.rows; row += 64)
        cp_async<4>(&shared.input_scales[turn % INPUT_SCALE_STAGES][row], problem.input_scales + source(row));
    arrive_with_copies(shared.full_barriers[stage]);
  });
}

// The first GEMM releases the second only after its own wait, so that one loads weights while the first still runs.
__device__ void produce(SharedStorage& shared, const Problem& problem, const TensorMap& weights) {
  const int warp = uniform(threadIdx.x / 32 % 4);
  if (!IS_DOWN) pdl_wait();
  if (threadIdx.x % 128 == 0) {
    Draw first = {*problem.schedule, problem.schedule->count, int(blockIdx.x - gridDim.x)};
    first.look_up();
    shared.tiles[0] = first.tile();
  }
  Pipeline pipeline;
#pragma unroll 1
  for (unsigned turn = 0;; ++turn) {
    __syncwarp();
    asm volatile("bar.sync 1, 128;" ::: "memory");
    const Tile tile = shared.tiles[turn % TILES_AHEAD];
    if (tile.rows == 0) break;
    if (warp == 0)
      load_weights(shared, pipeline, problem, tile, weights, shared.tiles[(turn + 1) % TILES_AHEAD]);
    else if (warp == 1)
      load_scales(shared, pipeline, problem, tile);
    else
      load_inputs(shared, pipeline, problem, tile, turn);
  }
  shared.empty_barriers[pipeline.stage].wait(pipeline.parity ^ 1);
  if (warp > 0 || threadIdx.x % 32 == 0) shared.full_barriers[pipeline.stage].arrive();
}

// The first of a lane's two rows of weights. Neighbouring quads are 4 rows apart, and so read different banks.
// `store` then writes each 8 results paired. For a second GEMM in bf16, it writes them in the whole permuted order.
constexpr int SECOND_ROW = IS_DOWN ? 1 : HALF_ROWS;
__device__ int first_row_of_lane() {
  const int warp = threadIdx.x / 32, pair = threadIdx.x % 32 / 8, row = threadIdx.x / 4 % 2 * 4;
  if (IS_DOWN) return row + 16 * warp + pair / 2 * 8 + pair % 2 * 2;
  return row + (IS_SCALED ? 8 * warp + pair : 32 * pair + warp / 4 * 8 + warp % 4);
}

// A word of each of a lane's rows gives the left operand of one MMA in e4m3, and of two in bf16.
#if IS_SCALED
typedef E4m3Widener Widener;
#else
struct Widener {
  unsigned factors[2];

  template <int COLUMNS>
  __device__ void set_scales(const int (&scales)[2], float*) {
    factors[0] = widen_scale(scales[0]), factors[1] = widen_scale(scales[1]);
  }
  __device__ void widen(unsigned (*left)[4], int half, const Uint4& words, int word) const {
    ::widen(left[0], left[1], half, words.pair[word], factors[half]);
  }
  __device__ float gain(int) const { return SUM_GAIN; }
};
#endif

// The tensor cores give the same bits by either instruction, and for so few columns mma.sync is the faster.
template <int COLUMNS>
__device__ void multiply_by_warps(Accumulator& sums, const Widener& widener, const Uint4 (&words)[2],
                                  const Uint4 (*panels)[TOKENS][8]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    unsigned left[2][4], right[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) widener.widen(left, half, words[half], word);
#pragma unroll
    for (int first = 0; first < COLUMNS; first += 8) {
      ldmatrix_x4(right, &panels[word / 2][first + lane % 8][(word % 2 * 4 + lane / 8) ^ lane % 8]);
      mma_m16n8k16((float(&)[4])sums.at[first / 2], left[0], right[0], right[1]);
      mma_m16n8k16((float(&)[4])sums.at[first / 2], left[1], right[2], right[3]);
    }
  }
}

template <int COLUMNS>
__device__ void multiply_by_warpgroups(Accumulator& sums, const Widener& widener, Uint4 (&words)[2], unsigned inputs) {
#pragma unroll 1  // Or the compiler widens ahead, runs out of registers, and waits after each wgmma.
  for (int panel = 0; panel < INPUT_BYTES; ++panel) {
    unsigned left[4][4];
#pragma unroll
    for (int i = 0; i < 8 / INPUT_BYTES; ++i) widener.widen(left + i / 2 * INPUT_BYTES, i % 2, words[i % 2], i / 2);
#pragma unroll
    for (auto& operand : left) asm volatile("" : "+r"(operand[0]), "+r"(operand[1]), "+r"(operand[2]), "+r"(operand[3]));
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) wgmma_from_registers<COLUMNS>(sums, left[i], inputs + panel * TOKENS * 8 + 2 * i);
    wgmma_commit();
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i / 2].pair[i % 2] = words[i / 2].pair[i % 2 + 2];
    wgmma_wait<0>();
  }
}

// Where a lane's first row lies within a stage, in bytes.
struct Places {
  unsigned words, scales;

  __device__ Places() {
    const int row = first_row_of_lane(), lane = threadIdx.x % 32, block = lane % 4;
    // A shuffle with itself keeps the compiler from working them out again in each step.
    words = __shfl_sync(ALL_LANES, row * CHUNKS * CHUNK_BYTES + 16 * (block ^ (CHUNKS == 2 ? row % 8 : 0)), lane);
    scales = __shfl_sync(ALL_LANES, with_gaps(row) * SCALE_ROW_BYTES + block, lane);
  }
  __device__ Uint4 words_in(const void* stage, int half, int chunk) const {
    const int swizzle = CHUNKS == 2 ? chunk * CHUNK_BYTES ^ half * SECOND_ROW % 8 * 16 : 0;
    return *(const Uint4*)((const char*)stage + (words ^ swizzle) + half * SECOND_ROW * CHUNKS * CHUNK_BYTES);
  }
  __device__ int scale_in(const unsigned char* step, int half, int chunk) const {
    return (step + scales)[with_gaps(half * SECOND_ROW) * SCALE_ROW_BYTES + chunk * CHUNK_SCALES];
  }
};

template <int COLUMNS>
__device__ void multiply(SharedStorage& shared, Pipeline& pipeline, Accumulator& sums, Widener& widener,
                         const Places& places) {
  constexpr int AT_ONCE = COLUMNS > 64 ? 1 : CHUNKS;  // Chunks in registers.
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step, pipeline.advance()) {
    const int stage = pipeline.stage;
    const unsigned inputs = smem_descriptor((const char*)shared.inputs) + stage * (sizeof(shared.inputs[0]) / 16);
    shared.full_barriers[stage].wait(pipeline.parity);
#pragma unroll
    for (int first = 0; first < CHUNKS; first += AT_ONCE) {
      Uint4 words[AT_ONCE][2];
      int scales[AT_ONCE][2];
#pragma unroll
      for (int i = 0; i < 2 * AT_ONCE; ++i) {
        scales[i / 2][i % 2] = places.scale_in(pipeline.scales(shared, 0), i % 2, first + i / 2);
        words[i / 2][i % 2] = places.words_in(shared.weights[stage], i % 2, first + i / 2);
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const int panel = (first + i) * INPUT_BYTES;
        widener.set_scales<COLUMNS>(scales[i], sums.at);
        if constexpr (!IS_SCALED && COLUMNS <= 16)
          multiply_by_warps<COLUMNS>(sums, widener, words[i], shared.inputs[stage] + panel);
        else
          multiply_by_warpgroups<COLUMNS>(sums, widener, words[i], inputs + panel * TOKENS * 8);
      }
    }
    __syncwarp();
    if (elect_one()) shared.empty_barriers[stage].arrive();
  }
  if (TOKENS > 32)
#pragma unroll
    for (int i = COLUMNS / 2; i < 64; ++i) sums.at[i] = 0;  // So the loop has their registers.
}

template <int COLUMNS = 8>
__device__ void multiply_rows(SharedStorage& shared, Pipeline& pipeline, Accumulator& sums, Widener& widener,
                              const Places& places, int rows) {
  if constexpr (COLUMNS < TOKENS)
    if (rows > COLUMNS) return multiply_rows<COLUMNS + 8>(shared, pipeline, sums, widener, places, rows);
  multiply<COLUMNS>(shared, pipeline, sums, widener, places);
}

// From two tokens of a quad's row, to two rows for the quad's token.
__device__ unsigned transposed(float first, float second) {
  unsigned pair = pack(first, second);
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

__device__ void store(const Accumulator& sums, const float (&gains)[2], const float* input_scales, const Problem& problem,
                      const Tile& tile) {
  const int token = threadIdx.x % 32 / 4;
  const int column = tile.first_column + (threadIdx.x / 32 * 4 + threadIdx.x % 4) * (IS_DOWN ? 4 : 2);
  Half* out = problem.out + ((long long)tile.first_row + token) * N + column;
  const int rows = column < N ? tile.rows - token : 0, of_warp = uniform(tile.rows);
#pragma unroll
  for (int first = 0; first < TOKENS; first += 8, out += 8 * N) {
    if (first >= of_warp) break;
    const float2 scales = IS_SCALED ? ((const float2*)input_scales)[first / 2 + threadIdx.x % 4] : float2{1, 1};
    float at[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] = sums.at[first / 2 + i] * gains[i / 2] * (i % 2 ? scales.y : scales.x);
    if (IS_DOWN) {
      const uint2 four = {transposed(at[0], at[1]), transposed(at[2], at[3])};
      if (first < rows) *(uint2*)out = four;
    } else {
      const unsigned two = transposed(swiglu(at[0], at[2], problem.limit), swiglu(at[1], at[3], problem.limit));
      if (first < rows) *(unsigned*)out = two;
    }
  }
}

__device__ void consume(SharedStorage& shared, const Problem& problem) {
  if (!(IS_DOWN && OVERLAPS)) pdl_wait_then_release();
  const Places places;
  Pipeline pipeline;
#pragma unroll 1
  for (unsigned turn = 0;; ++turn) {
    shared.full_barriers[pipeline.stage].wait(pipeline.parity);
    const int rows = uniform(shared.tiles[turn % TILES_AHEAD].rows);
    if (rows == 0) break;
    Accumulator sums = {};
    Widener widener;
    multiply_rows(shared, pipeline, sums, widener, places, rows);
    sums.pin();
    const float gains[2] = {widener.gain(0), widener.gain(1)};
    const Tile& tile = shared.tiles[turn % TILES_AHEAD];
    store(sums, gains, shared.input_scales[turn % INPUT_SCALE_STAGES], problem, tile);
    if (!IS_DOWN && OVERLAPS) problem.schedule->groups[tile.group].announce(1);
  }
  if (IS_DOWN && OVERLAPS) pdl_wait_then_release();
}

#if IS_DOWN  // So that a profiler tells them apart.
#define hal_fused_moe_up_sm90 hal_fused_moe_down_sm90
#endif

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    hal_fused_moe_up_sm90(const __grid_constant__ TensorMap weights, const char* inputs, const float* input_scales,
                          const int* tokens, const unsigned char* scales, Schedule* schedule, Half* out,
                          float limit, int is_tiled) {
  extern __shared__ SharedStorage memory[];
  SharedStorage& shared = memory[0];
  const Problem problem = {inputs, input_scales, tokens, scales, schedule, out, limit, is_tiled != 0};
  if (threadIdx.x < STAGES) {
    shared.full_barriers[threadIdx.x].init(1 + 3 * 32);
    shared.empty_barriers[threadIdx.x].init(WARPS);
    prefetch_tensor_map(weights);
  }
  __syncthreads();
  if (uniform(threadIdx.x / 32) < WARPS) {
    if (TOKENS > 32) asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
    consume(shared, problem);
  } else {
    if (TOKENS > 32) asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    produce(shared, problem, weights);
  }
}
