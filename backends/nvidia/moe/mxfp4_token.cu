// fused_moe on MXFP4 for a token or a few, in two launches and with no sort.
//
// A block has one token, and a warp for each of its TOP_K experts and each of STRIPS strips of 16 rows of weights.
// A warp streams its strip through a ring of its own. In the first launch a strip is 8 rows of the gate and 8 of up.
// In the second the block also adds the experts' results.
//
// Defined by the caller: IS_DOWN, N (the result's columns), K, TOP_K, STRIPS, STAGES and SHARED_BYTES.

#include "mxfp4.cuh"

constexpr int WARPS = STRIPS * TOP_K, THREADS = 32 * WARPS, STRIP_COLUMNS = IS_DOWN ? 16 : 8;
constexpr int BLOCKS_PER_TOKEN = (N / STRIP_COLUMNS + STRIPS - 1) / STRIPS;
constexpr int ALL_CHUNKS = K / CHUNK, STEPS = (ALL_CHUNKS + 1) / 2;
constexpr int EXPERT_ROWS = IS_DOWN ? N : 2 * N, SECOND_HALF = IS_DOWN ? 8 : N;
constexpr int INPUT_VECTORS = (IS_DOWN ? TOP_K : 1) * K / 8;
constexpr int SCALES_A_COPY = K % 512 ? 4 : 16, COPIES_A_ROW = K / 32 / SCALES_A_COPY;

struct SharedStorage {
  Uint4 rings[WARPS][STAGES][16][8];
  Uint4 inputs[INPUT_VECTORS];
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
    if (threadIdx.x % 32 < STAGES) shared.full_barriers[warp][threadIdx.x % 32].init(1);
    if (threadIdx.x == 0) prefetch_tensor_map(weights);
    __syncwarp();
  }

  __device__ int pair() const { return token * TOP_K + slot; }
  __device__ bool has_work() const { return expert >= 0 && first_column < N; }

  __device__ void load(int stage, int step) {
    if (ABLATE == 1 || !elect_one()) return;
    Mbarrier& full_barrier = shared.full_barriers[warp][stage];
    full_barrier.arrive_expect_tx(sizeof(shared.rings[0][0]));
#pragma unroll
    for (int half = 0; half < 2; ++half)
      tma_load_once(shared.rings[warp][stage][8 * half], weights, step * STEP_BYTES, first_column + half * SECOND_HALF,
                    expert, full_barrier);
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

  // Only the MMA's first column gets the token. The first lane of a quad then holds its two rows' sums, at 0 and 2.
  __device__ void multiply_chunk(float (&sums)[4], const Uint4* inputs, int stage, int step, int chunk) {
    const int row = row_of_quad(), block = threadIdx.x % 4, index = 2 * step + chunk;
    Uint4 words[2];
    unsigned scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      words[half] = shared.rings[warp][stage][8 * half + row][(4 * chunk + block) ^ row];
      scales[half] = widen_scale(shared.scales[warp][8 * half + row][index * CHUNK_SCALES + block]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Uint4& input = held[i];
      if (BROADCASTS || threadIdx.x % 32 < 4) input = inputs[(index * 4 + i) * 4 + block];
      unsigned first[4], second[4];
#pragma unroll
      for (int half = 0; half < 2; ++half) widen(first, second, half, words[half].pair[i], scales[half]);
      mma_m16n8k16(sums, first, input.pair[0], input.pair[1]);
      mma_m16n8k16(sums, second, input.pair[2], input.pair[3]);
    }
  }
  Uint4 held[4] = {};

  template <typename Then>
  __device__ void multiply(float (&sums)[4], const Uint4* inputs, Then after_last_load) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
    PipelineState<STAGES> pipeline;
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step, pipeline.advance()) {
      if (step == min(STEPS - STAGES + LAG, STEPS - 1)) after_last_load();
      if (ABLATE != 1) shared.full_barriers[warp][pipeline.stage].wait(pipeline.parity);
      if (ABLATE != 2) multiply_chunk(sums, inputs, pipeline.stage, step, 0);
      if (ABLATE != 2 && (ALL_CHUNKS % 2 == 0 || step < STEPS - 1)) multiply_chunk(sums, inputs, pipeline.stage, step, 1);
      __syncwarp();
      if (step + STAGES < STEPS) load(pipeline.stage, step + STAGES);
    }
  }
};

struct Inputs {
  static constexpr int EACH = (INPUT_VECTORS + THREADS - 1) / THREADS;
  Uint4 vectors[EACH];

  __device__ void load(const Half* from) {
#pragma unroll
    for (int i = 0; i < EACH; ++i) vectors[i] = ((const Uint4*)from)[min(threadIdx.x + i * THREADS, INPUT_VECTORS - 1)];
  }
  // Within a chunk by word and then by lane, as they are read.
  __device__ void store(Uint4* to) {
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      if (const int at = threadIdx.x + i * THREADS; at < INPUT_VECTORS)
        to[at / 16 * 16 + at % 4 * 4 + at / 4 % 4] = paired(vectors[i]);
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
  inputs.store(strip.shared.inputs);
  __syncthreads();
  if (!strip.has_work()) return;

  float sums[4] = {};
  strip.multiply(sums, strip.shared.inputs, [&] {
    // Memory stays busy with w2 while this launch ends and the next starts. Each warp fetches an equal part.
    const long long first_value = ((long long)strip.expert * N + strip.first_column) * K;
    if (PREFETCHES && elect_one()) {
      prefetch_bytes(w2_scale + first_value / 32, 8 * K / 32);
      prefetch_bytes(w2 + first_value / 2, 8 * K / 2 * PREFETCHES / 4);
    }
  });
  if (threadIdx.x % 4 == 0)
    hidden[(long long)strip.pair() * N + strip.first_column + row_of_quad()] = pack(swiglu(sums[0] * SUM_GAIN, sums[2] * SUM_GAIN, limit), 0);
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
  if (strip.warp < TOP_K && lane == 0) shared.weights[strip.slot] = weight, shared.is_used[strip.slot] = strip.expert >= 0;
  pdl_wait_then_release();
  Inputs inputs;
  inputs.load(hidden + (long long)strip.token * TOP_K * K);
  inputs.store(shared.inputs);
  __syncthreads();

  float sums[4] = {};
  if (strip.has_work()) strip.multiply(sums, shared.inputs + strip.slot * (K / 8), [] {});
  auto& results = shared.results[strip.warp / TOP_K];
  if (const unsigned rounded = pack(sums[0] * SUM_GAIN, sums[2] * SUM_GAIN); lane % 4 == 0)  // As after a sort.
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
