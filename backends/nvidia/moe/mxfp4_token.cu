// fused_moe on MXFP4 for a token or a few, in two launches and with no sort.
//
// A block has one token, and a warp for each of its TOP_K experts and each of STRIPS strips of 16 rows of weights.
// A warp streams its strip through a ring of its own. In the first launch a strip is 8 rows of the gate and 8 of up.
// In the second the block also adds the experts' results.
//
// Defined by the caller: IS_DOWN, N (the result's columns), K, TOP_K, STRIPS, STAGES, SHARED_BYTES, IS_TILED,
// PREFETCHED_QUARTERS, ROUNDS if the activations may be rounded, and IS_E4M3 if they must be as after a sort.

#include "mxfp4_int8.cuh"
#include "mxfp4_token_e4m3.cuh"

struct PairedChunk {
  Uint4 words[4][4];  // By word and then by block, as they are read.

  __device__ void store(const Uint4& values, int word, bool is_wanted) {
    if (is_wanted) words[word % 4][word / 4] = paired(values);
  }
};

// Only the MMA's first column gets the token, so only the first lane of a quad gets its rows' sums.
struct WidenedSums {
  float sums[4] = {};
  Uint4 columns[4] = {};

  __device__ void add(const PairedChunk& inputs, const Uint4 (&words)[2], const unsigned (&scales)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (threadIdx.x % 32 < 4) columns[i] = inputs.words[i][threadIdx.x % 4];
      unsigned first[4], second[4];
#pragma unroll
      for (int half = 0; half < 2; ++half) widen(first, second, half, words[half].pair[i], widen_scale(scales[half]));
      mma_m16n8k16(sums, first, columns[i].pair[0], columns[i].pair[1]);
      mma_m16n8k16(sums, second, columns[i].pair[2], columns[i].pair[3]);
    }
  }
  __device__ float total(int half) const { return sums[2 * half] * SUM_GAIN; }
};

// Each chunk of the inputs is converted on its own.
template <typename Chunk, int ROWS, int CHUNKS>
struct ChunkedInputs {
  Chunk chunks[ROWS * CHUNKS];

  __device__ void init() {}
  template <int EACH>
  __device__ void store(const Uint4 (&vectors)[EACH], int threads) {
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const unsigned at = threadIdx.x + i * threads;
      chunks[at / 16].store(vectors[i], at % 16, at < 16 * ROWS * CHUNKS);
    }
  }
};

template <typename Inner>
struct ChunkedSums {
  Inner inner;

  template <typename Chunk, int ROWS, int CHUNKS>
  __device__ void add(const ChunkedInputs<Chunk, ROWS, CHUNKS>& inputs, int row, int chunk, const Uint4 (&words)[2],
                      const unsigned (&scales)[2]) {
    inner.add(inputs.chunks[row * CHUNKS + chunk], words, scales);
  }
  template <typename Inputs>
  __device__ float total(const Inputs&, int, int half) const {
    return inner.total(half);
  }
};

// A wgmma takes whole warpgroups, which spare warps fill.
constexpr int WARPS = STRIPS * TOP_K, THREADS = IS_E4M3 ? (WARPS + 3) / 4 * 128 : 32 * WARPS;
constexpr int STRIP_COLUMNS = IS_DOWN ? 16 : 8;
constexpr int BLOCKS_PER_TOKEN = (N / STRIP_COLUMNS + STRIPS - 1) / STRIPS;
constexpr int ALL_CHUNKS = K / CHUNK, STEPS = (ALL_CHUNKS + 1) / 2;
constexpr int EXPERT_ROWS = IS_DOWN ? N : 2 * N, SECOND_HALF = IS_DOWN ? 8 : N;
constexpr int INPUT_ROWS = IS_DOWN ? TOP_K : 1, INPUT_VECTORS = INPUT_ROWS * K / 8;
constexpr int SCALES_A_COPY = K % 512 ? 4 : 16, COPIES_A_ROW = K / 32 / SCALES_A_COPY;

#if IS_E4M3
typedef E4m3Inputs<INPUT_ROWS, ALL_CHUNKS> StoredInputs;
typedef E4m3Sums Sums;
#elif ROUNDS
typedef ChunkedInputs<RoundedChunk, INPUT_ROWS, ALL_CHUNKS> StoredInputs;
typedef ChunkedSums<IntegerSums> Sums;
#else
typedef ChunkedInputs<PairedChunk, INPUT_ROWS, ALL_CHUNKS> StoredInputs;
typedef ChunkedSums<WidenedSums> Sums;
#endif

struct SharedStorage {
  Uint4 rings[WARPS][STAGES][16][8];
  StoredInputs inputs;
  unsigned char scales[WARPS][16][(COPIES_A_ROW | 1) * SCALES_A_COPY];  // Padded, so that rows lie in different banks.
  Mbarrier full_barriers[WARPS][STAGES];
  float results[STRIPS][TOP_K][16], weights[TOP_K];
  bool is_used[TOP_K];
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

// Of each half of a strip. Under the swizzle, neighbouring quads then read different banks.
__device__ int row_of_quad() { return threadIdx.x % 32 / 8 + threadIdx.x / 4 % 2 * 4; }

// A warp's share.
struct Strip {
  SharedStorage& shared;
  const TensorMap& weights;
  int warp, token, slot, first_column, expert;

  __device__ Strip(SharedStorage& shared, const TensorMap& weights) : shared(shared), weights(weights) {
    warp = uniform(threadIdx.x / 32), token = blockIdx.x / BLOCKS_PER_TOKEN, slot = warp % TOP_K;
    first_column = (blockIdx.x % BLOCKS_PER_TOKEN * STRIPS + warp / TOP_K) * STRIP_COLUMNS;
    if (THREADS > 32 * WARPS && warp >= WARPS)
      warp = slot, first_column = N;  // It multiplies whatever another's ring holds.
    else if (threadIdx.x % 32 < STAGES)
      shared.full_barriers[warp][threadIdx.x % 32].init(1);
    if (threadIdx.x == 0) prefetch_tensor_map(weights);
    __syncwarp();
    shared.inputs.init();
  }

  __device__ int pair() const { return token * TOP_K + slot; }
  __device__ bool has_work() const { return expert >= 0 && first_column < N; }
  __device__ bool multiplies() const { return IS_E4M3 || has_work(); }
  __device__ float total(const Sums& sums, int half) const { return sums.total(shared.inputs, slot % INPUT_ROWS, half); }

  __device__ void load(int stage, int step) {
    if (!elect_one()) return;
    Mbarrier& full_barrier = shared.full_barriers[warp][stage];
    full_barrier.arrive_expect_tx(sizeof(shared.rings[0][0]));
#pragma unroll
    for (int half = 0; half < 2; ++half)
      tma_load_weights<K>(shared.rings[warp][stage][8 * half], weights, IS_TILED, step * STEP_BYTES,
                          first_column + half * SECOND_HALF, expert, EVICT_FIRST, full_barrier);
  }

  __device__ void start(const void* ids, bool has_wide_ids, int experts, const unsigned char* scales) {
    expert = uniform(expert_of(ids, has_wide_ids, pair(), experts));
    if (!has_work()) return;
    load(0, 0);
    scales += ((long long)expert * EXPERT_ROWS + first_column) * (K / 32);
#pragma unroll
    for (int first = 0; first < 16 * COPIES_A_ROW; first += 32)
      if (const int at = first + threadIdx.x % 32, row = at / COPIES_A_ROW; row < 16)
        cp_async<SCALES_A_COPY>(&shared.scales[warp][row][at % COPIES_A_ROW * SCALES_A_COPY],
                                scales + at * SCALES_A_COPY + row / 8 * (SECOND_HALF - 8) * (K / 32));
#pragma unroll
    for (int step = 1; step < STAGES; ++step) load(step, step);
  }

  template <typename Then>
  __device__ Sums multiply(Then before_last_step) {
    const bool loads = !IS_E4M3 || has_work();
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
    const int row = row_of_quad(), block = threadIdx.x % 4;
    Sums sums;
    PipelineState<STAGES> pipeline;
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step, pipeline.advance()) {
      if (step == STEPS - 1 && loads) before_last_step();
      if (loads) shared.full_barriers[warp][pipeline.stage].wait(pipeline.parity);
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        if (ALL_CHUNKS % 2 && 2 * step + chunk == ALL_CHUNKS) break;
        Uint4 words[2];
        unsigned scales[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          words[half] = shared.rings[warp][pipeline.stage][8 * half + row][(4 * chunk + block) ^ row];
          scales[half] = shared.scales[warp][8 * half + row][(2 * step + chunk) * CHUNK_SCALES + block];
        }
        sums.add(shared.inputs, slot % INPUT_ROWS, 2 * step + chunk, words, scales);
      }
      __syncwarp();
      if (step + STAGES < STEPS && loads) load(pipeline.stage, step + STAGES);
    }
    return sums;
  }
};

struct Inputs {
  static constexpr int EACH = (INPUT_VECTORS + THREADS - 1) / THREADS;
  Uint4 vectors[EACH];

  __device__ void load(const Half* from) {
#pragma unroll
    for (int i = 0; i < EACH; ++i) vectors[i] = ((const Uint4*)from)[min(threadIdx.x + i * THREADS, INPUT_VECTORS - 1)];
  }
};

#if !IS_DOWN
__device__ void prefetch_bytes(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hal_fused_moe_token_up_sm90(const __grid_constant__ TensorMap w13, const Half* x, const unsigned char* w13_scale,
                                const char* w2, const unsigned char* w2_scale, const void* ids, Half* hidden, int experts,
                                int has_wide_ids, float limit) {
  extern __shared__ __align__(1024) SharedStorage memory[];
  Strip strip(memory[0], w13);
  pdl_wait_then_release();
  Inputs inputs;
  inputs.load(x + (long long)strip.token * K);
  strip.start(ids, has_wide_ids, experts, w13_scale);
  strip.shared.inputs.store(inputs.vectors, THREADS);
  __syncthreads();
  if (!strip.multiplies()) return;

  const Sums sums = strip.multiply([&] {
    // Memory stays busy with w2 while this launch ends and the next starts. Each warp fetches an equal part.
    const long long first_value = ((long long)strip.expert * N + strip.first_column) * K;
    if (PREFETCHED_QUARTERS && elect_one()) {
      prefetch_bytes(w2_scale + first_value / 32, 8 * K / 32);
      prefetch_bytes(w2 + first_value / 2, 8 * K / 2 * PREFETCHED_QUARTERS / 4);
    }
  });
  const float result = swiglu(strip.total(sums, 0), strip.total(sums, 1), limit);
  if (threadIdx.x % 4 == 0 && strip.has_work())
    hidden[(long long)strip.pair() * N + strip.first_column + row_of_quad()] = pack(result, 0);
}
#else
// The launch before this one releases it only after its own wait, so all but `hidden` may be read at once.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hal_fused_moe_token_down_sm90(const __grid_constant__ TensorMap w2, const Half* hidden, const unsigned char* w2_scale,
                                  const float* weights, const void* ids, const Half* addend, Half* out, int experts,
                                  int has_wide_ids) {
  extern __shared__ __align__(1024) SharedStorage memory[];
  SharedStorage& shared = memory[0];
  Strip strip(shared, w2);
  const int lane = threadIdx.x % 32;
  const long long at = (long long)strip.token * N + strip.first_column + lane;
  const bool writes = strip.slot == 0 && lane < 16 && strip.first_column < N;
  const float weight = __ldcg(weights + strip.pair());
  const Half added = writes && addend ? __ldcg(addend + at) : 0;
  strip.start(ids, has_wide_ids, experts, w2_scale);
  if (strip.warp < TOP_K && lane == 0)
    shared.weights[strip.slot] = weight, shared.is_used[strip.slot] = strip.expert >= 0;
  pdl_wait_then_release();
  Inputs inputs;
  inputs.load(hidden + (long long)strip.token * TOP_K * K);
  shared.inputs.store(inputs.vectors, THREADS);
  __syncthreads();

  const Sums sums = strip.multiplies() ? strip.multiply([] {}) : Sums();
  auto& results = shared.results[strip.warp / TOP_K];
  const unsigned rounded = pack(strip.total(sums, 0), strip.total(sums, 1));  // As after a sort.
  if (lane % 4 == 0 && strip.has_work())
    results[strip.slot][row_of_quad()] = low(rounded), results[strip.slot][row_of_quad() + 8] = high(rounded);
  __syncthreads();
  if (!writes) return;
  float total = low(added);
#pragma unroll
  for (int slot = 0; slot < TOP_K; ++slot)
    if (shared.is_used[slot]) total = fmaf(results[slot][lane], shared.weights[slot], total);
  out[at] = pack(total, 0);
}
#endif
