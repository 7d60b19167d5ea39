// `compress_kv` for the packed attention cache (D = 512) and the indexer's (D = 128).
//
// A team takes `span` rows: it keeps their tokens, and pools each window that they end. With one chunk of tokens the
// team is a block, with a warp for each slice of channels. With more it is a cluster, with a block for each slice and a
// warp for each chunk, so that several SMs read a long window. The span has no say in any sum.
//
// Macros: D, W, RATIO, R, CHUNKS, HAS_ONE_ROW (the span is 1), HADAMARD, STATE_PAGE_SIZE, PAGE_SIZE, POSITION_BYTES,
// STATE_SLOT_BYTES, SLOT_BYTES, WEIGHT_BYTES, WEIGHT_IS_FP16.

#include "cluster.cuh"
#include "compress_entry.cuh"
#include "compress_window.cuh"
#include "pipeline.cuh"

constexpr bool IS_CLUSTER = CHUNKS > 1;
constexpr int SLICES = D / 128, BLOCKS = IS_CLUSTER ? SLICES : 1, WARPS = IS_CLUSTER ? CHUNKS : SLICES;
// On an SM. With a single block on each, clusters of four would leave SMs empty and need a second wave.
constexpr int RESIDENT_WARPS = IS_CLUSTER ? (HAS_ONE_ROW ? 16 : 24) : HAS_ONE_ROW ? 12 : 16;
constexpr int MOST_PREFETCHED_WINDOWS = 8;  // Of the long ones. More are bound by bandwidth, and slower for it.

__shared__ Pool pools[CHUNKS][32];
__shared__ float squares[SLICES];
__shared__ Mbarrier has_squares;

__device__ inline int phase_of(long long position) { return position & (RATIO - 1); }

__device__ inline bool ends_a_window(long long position) { return position >= 0 && phase_of(position) == RATIO - 1; }

// A lane's share of a token on its way into the state.
struct NewToken {
  Float4 values[HALVES], scores[HALVES], biases[HALVES];

  __device__ void load(const Tokens& t, const float* ape, int row, int phase, int column) {
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      values[half] = *(const Float4*)(t.kv + row * t.kv_stride + half * D + column);
      scores[half] = *(const Float4*)(t.score + row * t.score_stride + half * D + column);
      biases[half] = *(const Float4*)(ape + phase * W + half * D + column);
    }
  }

  __device__ void store(const Tokens& t, float* state, unsigned long long slot, int column) {
    float* const to = state + slot / STATE_PAGE_SIZE * t.page_stride + slot % STATE_PAGE_SIZE * t.row_stride + column;
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
#pragma unroll
      for (int c = 0; c < 4; ++c) scores[half].at[c] += biases[half].at[c];
      *(Float4*)(to + half * D) = values[half];
      *(Float4*)(to + W + half * D) = scores[half];
    }
  }
};

// Joins the block's chunks in the first warp.
__device__ inline void join_chunks(Pool& pool, int chunk) {
  pools[chunk][threadIdx.x % 32] = pool;
  __syncthreads();
  if (chunk > 0) return;
  pool = empty_pool();
#pragma unroll
  for (int first = 0; first < CHUNKS; first += 4) {
    Pool parts[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) parts[i] = pools[(first + i) % CHUNKS][threadIdx.x % 32];
    add_to(pool, parts);
  }
}

// Over the whole entry. `windows` is how many the team has pooled before.
__device__ inline float sum_of_squares(const float (&entry)[4], int slice, int windows) {
  const int lane = threadIdx.x % 32;
  float sum = 0;
#pragma unroll
  for (int c = 0; c < 4; ++c) sum = fmaf(entry[c], entry[c], sum);
#pragma unroll
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  if (SLICES == 1) return sum;
  if (IS_CLUSTER) {  // A store that the receiver's mbarrier counts spares the fence of a cluster barrier.
    if (lane == 0) has_squares.arrive_expect_tx(sizeof(squares));
    if (lane < BLOCKS)
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                       dsmem_address(lane, squares + slice)),
                   "f"(sum), "r"(dsmem_address(lane, &has_squares))
                   : "memory");
    has_squares.wait(windows % 2);
  } else {
    if (windows > 0) __syncthreads();
    if (lane == 0) squares[slice] = sum;
    __syncthreads();
  }
  sum = squares[0];
#pragma unroll
  for (int i = 1; i < SLICES; ++i) sum += squares[i];
  return sum;
}

// What turns a pool into an entry of the cache.
struct Epilogue {
  Gains gains;
  Rotation rotation;

  __device__ void load(const Gains* norm_weight, const float* cos_sin, int position, int column) {
    gains = norm_weight[column / 4], rotation.load(cos_sin + (long long)position * R, column);
  }

  __device__ void store(Pool pool, float eps, char* page, int place, int column, int windows) const {
    float entry[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) entry[c] = __fmul_rn(pool.sum.at[c], reciprocal(pool.total.at[c]));
    const float factor = rsqrtf(fmaf(sum_of_squares(entry, column / 128, windows), 1.f / D, eps));
#pragma unroll
    for (int c = 0; c < 4; ++c) entry[c] = __fmul_rn(entry[c] * factor, gains[c]);
    rotation.apply(entry, column);
    if (D == 512)
      store_packed(page, place, column, entry);
    else
      store_for_indexer(page, place, column, entry);
  }
};

extern "C" __global__ void
#if CHUNKS > 1
    __cluster_dims__(BLOCKS)
#endif
    __launch_bounds__(32 * WARPS, RESIDENT_WARPS / WARPS)
    hal_compress_kv_sm90(const float* kv, const float* score, const float* ape, const Gains* norm_weight,
                         const void* positions, const float* cos_sin, float* state, const void* state_slots,
                         const int* state_table, const int* requests, char* cache, const void* slots,
                         long long kv_stride, long long score_stride, long long page_stride, long long row_stride,
                         long long request_stride, long long column_stride, long long cache_stride, long long capacity,
                         int last_request, int last_column, int last_page, int last_position, int rows, int span,
                         float eps) {
  if (HAS_ONE_ROW) span = 1;
  const Tokens t = {kv, score, positions, state, state_table, requests, kv_stride, score_stride, page_stride,
                    row_stride, request_stride, column_stride, last_request, last_column, last_page};
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32, first_row = blockIdx.x / BLOCKS * span;
  const int slice = IS_CLUSTER ? blockIdx.x % BLOCKS : warp, chunk = IS_CLUSTER ? warp : 0;
  const int column = 128 * slice + 4 * lane, index = chunk * TOKENS + lane % TOKENS;
  const unsigned long long state_capacity = (last_page + 1ll) * STATE_PAGE_SIZE;
  auto first_position = [&](long long position) { return clamped(position + 1 - RATIO, last_position); };
  auto stores_an_entry = [&](long long position, long long slot) {
    return ends_a_window(position) && slot >= 0 && slot < capacity;
  };
  NewToken token;
  Epilogue epilogue;
  auto compress = [&](Source source, long long position, long long slot, int windows) {
    if (IS_CLUSTER) cluster_arrive_relaxed();  // The block has started, and has done with the last window.
    if (!IS_CLUSTER) epilogue.load(norm_weight, cos_sin, first_position(position), column);
    Pool pool = pool_chunk(source, ape, chunk, column);
    if (IS_CLUSTER) {
      if (chunk == 0) epilogue.load(norm_weight, cos_sin, first_position(position), column);
      cluster_wait();
      join_chunks(pool, chunk);
    }
    if (chunk == 0)
      epilogue.store(pool, eps, cache + slot / PAGE_SIZE * cache_stride, slot % PAGE_SIZE, column, windows);
  };

  if (IS_CLUSTER && threadIdx.x == 0) has_squares.init(1);
  if (const int row = first_row + threadIdx.x; threadIdx.x < span && row < rows) {
    prefetch_l2((const char*)slots + (long long)row * SLOT_BYTES);
    prefetch_l2((const char*)state_slots + (long long)row * STATE_SLOT_BYTES);
    if (!HAS_ONE_ROW)
      prefetch_l2((const char*)positions + (long long)row * POSITION_BYTES), prefetch_l2(requests + row);
  }
#if HAS_ONE_ROW
  // Decoding is a chain of three loads: the position, the page, the token. So the first two are guessed while the
  // kernel before this one runs.
  const int row = first_row;
  long long position = load_index<POSITION_BYTES>(positions, row);
  int request = load_index<4>(requests, row);
  if (chunk == 0 && lane < 4 * HALVES) {
    const int line = lane / 4 * D + 128 * slice + lane % 4 * 32;
    prefetch_l2(kv + row * kv_stride + line), prefetch_l2(score + row * score_stride + line);
    prefetch_l2(ape + phase_of(position) * W + line);
  }
  Lookup lookup = {};
  Source source = {};
  if (ends_a_window(position)) {
    lookup = look_up(t, row, position, request, index);
    prefetch_l2(norm_weight + column / 4);
    prefetch_l2(cos_sin + (long long)first_position(position) * R + 4 * lane % R);
    source = source_of(t, row, position, request, index, lookup);
    if (!IS_CLUSTER || rows <= MOST_PREFETCHED_WINDOWS) prefetch_tokens(source, slice, 0, TOKENS);
  }
#endif
  pdl_wait_then_release();

#if HAS_ONE_ROW && CHUNKS == 1
  // A short window is pooled from the guesses, which are checked while its tokens are on their way.
  long long state_slot, slot;
  Pool pool;
  while (true) {
    const long long true_position = load_index<POSITION_BYTES>(positions, row);
    const int true_request = load_index<4>(requests, row);
    state_slot = load_index<STATE_SLOT_BYTES>(state_slots, row), slot = load_index<SLOT_BYTES>(slots, row);
    token.load(t, ape, row, phase_of(position), column);
    Lookup true_lookup = lookup;
    if (ends_a_window(position)) {
      true_lookup = look_up(t, row, position, request, index);
      epilogue.load(norm_weight, cos_sin, first_position(position), column);
      pool = pool_chunk(source, ape, chunk, column);
    }
    if (__all_sync(ALL_LANES, position == true_position && request == true_request && lookup == true_lookup)) break;
    position = true_position, request = true_request;
    lookup = look_up(t, row, position, request, index);
    source = source_of(t, row, position, request, index, lookup);
  }
  if (state_slot < state_capacity) token.store(t, state, state_slot, column);
  if (stores_an_entry(position, slot))
    epilogue.store(pool, eps, cache + slot / PAGE_SIZE * cache_stride, slot % PAGE_SIZE, column, 0);
#elif HAS_ONE_ROW
  // A long one needs the registers, so its guesses are checked first.
  const long long true_position = load_index<POSITION_BYTES>(positions, row);
  const int true_request = load_index<4>(requests, row);
  const long long state_slot = load_index<STATE_SLOT_BYTES>(state_slots, row);
  const long long slot = load_index<SLOT_BYTES>(slots, row);
  if (ends_a_window(position)) lookup = look_up(t, row, position, request, index);
  if (stores_an_entry(true_position, slot)) {
    if (position != true_position || request != true_request)
      lookup = look_up(t, row, true_position, true_request, index);
    compress(source_of(t, row, true_position, true_request, index, lookup), true_position, slot, 0);
  }
  if (chunk == CHUNKS - 1 && state_slot < state_capacity) {
    token.load(t, ape, row, phase_of(true_position), column);
    token.store(t, state, state_slot, column);
  }
#else
  const int end = min(first_row + span, rows);
  int windows = 0;
#pragma unroll 1
  for (int first = first_row; first < end; first += 32) {  // A lane reads one row's indices.
    const int my_row = min(first + lane, end - 1), my_request = load_index<4>(requests, my_row);
    const long long my_position = load_index<POSITION_BYTES>(positions, my_row);
    const long long my_state_slot = load_index<STATE_SLOT_BYTES>(state_slots, my_row);
    const long long my_slot = load_index<SLOT_BYTES>(slots, my_row);
    const bool is_row = first + lane < end, is_mine = is_row && lane % CHUNKS == CHUNKS - 1 - chunk;
    unsigned kept = __ballot_sync(ALL_LANES, is_mine && my_state_slot < state_capacity);
    unsigned ending = __ballot_sync(ALL_LANES, is_row && stores_an_entry(my_position, my_slot));

    for (; ending; ending &= ending - 1, ++windows) {
      const int owner = __ffs(ending) - 1, request = __shfl_sync(ALL_LANES, my_request, owner), row = first + owner;
      const long long position = __shfl_sync(ALL_LANES, my_position, owner);
      const Source source = source_of(t, row, position, request, index, look_up(t, row, position, request, index));
      compress(source, position, __shfl_sync(ALL_LANES, my_slot, owner), windows);
    }
    for (; kept; kept &= kept - 1) {
      const int owner = __ffs(kept) - 1;
      token.load(t, ape, first + owner, __shfl_sync(ALL_LANES, phase_of(my_position), owner), column);
      token.store(t, state, __shfl_sync(ALL_LANES, my_state_slot, owner), column);
    }
  }
#endif
}
