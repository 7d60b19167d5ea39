// mhc_pre, mhc_post_pre, their delayed forms and hc_head for 4 bf16 streams on Hopper, in two dependent launches.
// A token's arithmetic depends only on H and WARPS, never on the other tokens.
//
// Defined by the caller: H, MIXES (24, or 4 for the head), HAS_POST, WARPS, STAGES (tiles in flight),
// FINISH_THREADS, NORM_BYTES (of a norm weight, or 0; with one, a block of `finish` covers H), and
// STAYS_IN_L2: whether the new streams can wait there for `finish`, provided that the inputs make room.
// IS_DELAYED: the streams are combined by the caller's `pre`, and this projection's is a result.
// IS_EARLY: it is `project` that combines them, by `pre` if STAGES_PRE and else by taking the first. They are then
// read only once, and `finish` has just the gates and any norm to do.

#include "common.cuh"

constexpr int STREAMS = 4;
constexpr int TILE = 8;  // Tokens in one MMA.
constexpr int SPLITS = (H + 32 * WARPS - 1) / (32 * WARPS);
constexpr int MIX_TILES = (MIXES + 7) / 8;
constexpr int VECTORS = 4;

// A row of partial sums. What the combine needs lies in its first 32 bytes.
constexpr int WIDTH = 32, SQUARES = 4, COMBINED_SQUARES = 5, POST = 8, COMB = 16;
constexpr bool NORMS_IN_PLACE = IS_EARLY && NORM_BYTES;
__device__ constexpr int column_of(int mix) { return mix < 4 ? mix : mix < 8 ? mix - 4 + POST : mix - 8 + COMB; }

__device__ float sigmoid(float z) { return reciprocal(1.f + __expf(-z)); }

// One thread's share of a token: eight neighbouring values of each stream.
struct Share {
  Uint4 streams[STREAMS], x;
  Float4 post, pre, comb[STREAMS];
};

// One tile's inputs on their way in. A warp reads back only what it copied itself, so they need no barrier.
struct Stage {
  Uint4 streams[STREAMS][32 * WARPS], x[32 * WARPS];
  Float4 post_and_pre[1 + STAGES_PRE][WARPS][TILE], comb[WARPS][TILE][STREAMS];
};
static_assert(sizeof(Stage) == (3200 + 128 * STAGES_PRE) * WARPS);  // The caller counts on it.

template <bool IS_LAST_USE>
__device__ void copy_16_bytes(void* to, const void* from) {
  if (IS_LAST_USE)
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
        "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, policy; }" ::"r"(smem_address(to)),
        "l"(from)
        : "memory");
  else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(smem_address(to)), "l"(from) : "memory");
}

// A warp owns 32 values of H and keeps their weights in registers while tiles of tokens pass by. The order of
// a sum's terms is free, so each thread feeds the tensor core the 16 bytes that it loaded, with no shuffle
// and no shared memory. An fp32 weight goes in as two bf16, one above the other in the 16-row operand.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 8 / WARPS)
    hal_mhc_pre_project_sm90(const Half* x, const Half* residual, const float* post, const float* comb,
                             const float* pre, const float* weight, Half* new_residual, Half* layer_input,
                             float* partials, int tokens) {
  const int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const int split = blockIdx.x % SPLITS;
  const int h = (split * WARPS + warp) * 32 + quarter * 8;
  const bool is_inside = H % (32 * WARPS) == 0 || h < H;
  const int first = blockIdx.x / SPLITS * TILE, step = gridDim.x / SPLITS * TILE;

  // Lanes past the edges read the last token or vector again: that spares every load a branch.
  const int h_read = is_inside ? h : H - 8;
  extern __shared__ Stage stages[];
  auto request = [&](int start, Stage& stage) {
    const long long token = min(start + row, tokens - 1);
    if (start < tokens) {
#pragma unroll
      for (int i = 0; i < STREAMS; ++i)
        copy_16_bytes<STAYS_IN_L2>(&stage.streams[i][threadIdx.x], residual + (token * STREAMS + i) * H + h_read);
      if (HAS_POST) {
        copy_16_bytes<STAYS_IN_L2>(&stage.x[threadIdx.x], x + token * H + h_read);
        copy_16_bytes<false>(&stage.comb[warp][row][quarter], comb + (token * STREAMS + quarter) * STREAMS);
        if (quarter == 0) copy_16_bytes<false>(&stage.post_and_pre[0][warp][row], post + token * STREAMS);
      }
      if (STAGES_PRE && quarter == 1)
        copy_16_bytes<false>(&stage.post_and_pre[STAGES_PRE][warp][row], pre + token * STREAMS);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  auto receive = [&](const Stage& stage) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
    __syncwarp();
    Share share;
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) {
      share.streams[i] = stage.streams[i][threadIdx.x];
      if (HAS_POST) share.comb[i] = stage.comb[warp][row][i];
    }
    if (HAS_POST) share.x = stage.x[threadIdx.x], share.post = stage.post_and_pre[0][warp][row];
    if (STAGES_PRE) share.pre = stage.post_and_pre[STAGES_PRE][warp][row];
    return share;
  };
  auto prefetch_share = [&](int start) {
    const long long token = min(start + row, tokens - 1);
    prefetch_l2(residual + (token * STREAMS + quarter) * H + h_read);
    if (HAS_POST && quarter == 0) prefetch_l2(x + token * H + h_read);
    if (HAS_POST && warp == 0 && quarter > 0)
      prefetch_l2(quarter == 1 ? post + token * 4 : comb + token * 16 + quarter % 2 * 8);
    if (STAGES_PRE && warp == 1 && quarter == 1) prefetch_l2(pre + token * STREAMS);
  };
  auto weights_of = [&](int tile, int stream) {
    return weight + (min(tile * 8 + row, MIXES - 1) * STREAMS + stream) * H + h_read;
  };

#pragma unroll
  for (int tile = 0; tile < MIX_TILES; ++tile) prefetch_l2(weights_of(tile, quarter));
  prefetch_share(first);
  pdl_wait_then_release();

#pragma unroll
  for (int stage = 0; stage < STAGES - 1; ++stage) request(first + stage * step, stages[stage]);
  unsigned weights[MIX_TILES][STREAMS][2][4];
#pragma unroll
  for (int tile = 0; tile < MIX_TILES; ++tile)
#pragma unroll
    for (int j = 0; j < STREAMS; ++j)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Float4 four = is_inside ? ((const Float4*)weights_of(tile, j))[half] : Float4{};
#pragma unroll
        for (int p = 0; p < 2; ++p) {
          const unsigned coarse = weights[tile][j][half][2 * p] = pack(four.at[2 * p], four.at[2 * p + 1]);
          weights[tile][j][half][2 * p + 1] = pack(four.at[2 * p] - low(coarse), four.at[2 * p + 1] - high(coarse));
        }
      }

  __shared__ float by_warp[2][WARPS][TILE][WIDTH + 4];  // Two, so that one barrier a tile is enough.
  for (int start = first, turn = 0, stage = 0; start < tokens; start += step, turn ^= 1, stage = (stage + 1) % STAGES) {
    request(start + (STAGES - 1) * step, stages[(stage + STAGES - 1) % STAGES]);
    const Share share = receive(stages[stage]);

    float sums[MIX_TILES][4] = {}, squares = 0.f, combined[8] = {};
    const bool is_stored = is_inside && start + row < tokens;
#pragma unroll
    for (int j = 0; j < STREAMS; ++j) {
      Uint4 stream = share.streams[j];
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        float even = low(stream.pair[p]), odd = high(stream.pair[p]);
        if (HAS_POST) {
          even = share.post.at[j] * low(share.x.pair[p]), odd = share.post.at[j] * high(share.x.pair[p]);
#pragma unroll
          for (int i = 0; i < STREAMS; ++i) {
            even = fmaf(share.comb[i].at[j], low(share.streams[i].pair[p]), even);
            odd = fmaf(share.comb[i].at[j], high(share.streams[i].pair[p]), odd);
          }
          stream.pair[p] = pack(even, odd);
        }
        squares = fmaf(odd, odd, fmaf(even, even, squares));
        if (STAGES_PRE || (IS_EARLY && j == 0)) {
          const float gate = STAGES_PRE ? share.pre.at[j] : 1.f;
          combined[2 * p] = fmaf(gate, low(stream.pair[p]), combined[2 * p]);
          combined[2 * p + 1] = fmaf(gate, high(stream.pair[p]), combined[2 * p + 1]);
        }
      }
      if (HAS_POST && is_stored) *(Uint4*)(new_residual + ((long long)(start + row) * STREAMS + j) * H + h) = stream;
#pragma unroll
      for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int tile = 0; tile < MIX_TILES; ++tile)
          mma_m16n8k16(sums[tile], weights[tile][j][half], stream.pair[2 * half], stream.pair[2 * half + 1]);
    }

    auto hand_over = [&](float sum, int column) {
      sum = is_inside ? sum : 0.f;
      sum += __shfl_xor_sync(ALL_LANES, sum, 1);
      sum += __shfl_xor_sync(ALL_LANES, sum, 2);
      if (quarter == 0) by_warp[turn][warp][row][column] = sum;
    };
    hand_over(squares, SQUARES);
    if (IS_EARLY) {
      Uint4 packed;
      float combined_squares = 0.f;
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const float even = combined[2 * p], odd = combined[2 * p + 1];
        packed.pair[p] = pack(even, odd);
        combined_squares = fmaf(odd, odd, fmaf(even, even, combined_squares));
      }
      if (is_stored) *(Uint4*)(layer_input + (long long)(start + row) * H + h) = packed;
      if (NORMS_IN_PLACE) hand_over(combined_squares, COMBINED_SQUARES);
    }
#pragma unroll
    for (int tile = 0; tile < MIX_TILES; ++tile)
#pragma unroll
      for (int t = 0; t < 2; ++t)
        by_warp[turn][warp][2 * quarter + t][column_of(tile * 8 + row)] = sums[tile][t] + sums[tile][2 + t];
    __syncthreads();
    const int column = threadIdx.x % WIDTH;
    const bool is_used = column <= (NORMS_IN_PLACE ? COMBINED_SQUARES : SQUARES) ||
                         (MIXES > 4 && (column >= COMB || column / 4 == POST / 4));
    for (int token = warp; token < TILE; token += WARPS) {
      float sum = 0.f;
#pragma unroll
      for (int w = 0; w < WARPS; ++w) sum += is_used ? by_warp[turn][w][token][column] : 0.f;
      if (start + token < tokens) partials[((long long)(start + token) * SPLITS + split) * WIDTH + column] = sum;
    }
  }
}

// Over the four lanes that differ by multiples of `step`. The shuffles do not wait for each other.
__device__ float sum_of_four(float value, int step, float extra) {
  const float a = __shfl_xor_sync(ALL_LANES, value, step), b = __shfl_xor_sync(ALL_LANES, value, 2 * step);
  return ((value + extra) + a) + (b + __shfl_xor_sync(ALL_LANES, value, 3 * step));
}

// One warp makes a token's post, comb and any pre, with a lane for each column of the partial sums.
__device__ void make_gates(const float* partials, const float* scale, const float* base, float* post, float* comb,
                           float* pre, float rms_eps, float hc_eps, int sinkhorn_iters) {
  const int lane = threadIdx.x % 32;
  const bool is_comb = lane >= COMB, is_pre = IS_DELAYED && lane < STREAMS;
  const int part = is_comb ? 2 : is_pre ? 0 : 1;
  const float factor = scale[part], offset = base[is_comb ? lane - COMB + 8 : 4 * part + lane % 4];
  float sums[4] = {};
#pragma unroll 64
  for (int split = 0; split < SPLITS; split += 4)
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += split + i < SPLITS ? partials[(split + i) * WIDTH + lane] : 0.f;
  const float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  const float norm = rsqrtf(__shfl_sync(ALL_LANES, sum, SQUARES) * (1.f / (STREAMS * H)) + rms_eps);
  const float z = sum * norm * factor + offset;
  if (lane / 4 == POST / 4 || is_pre)
    (is_pre ? pre : post)[lane % 4] = is_pre ? sigmoid(z) + hc_eps : 2.f * sigmoid(z);

  float row_max = fmaxf(z, __shfl_xor_sync(ALL_LANES, z, 1));
  row_max = fmaxf(row_max, __shfl_xor_sync(ALL_LANES, row_max, 2));
  float cell = __expf(z - row_max);
  cell = cell * reciprocal(sum_of_four(cell, 1, 0.f)) + hc_eps;
  cell *= reciprocal(sum_of_four(cell, 4, hc_eps));
  for (int iteration = 1; iteration < sinkhorn_iters; ++iteration) {
    cell *= reciprocal(sum_of_four(cell, 1, hc_eps));
    cell *= reciprocal(sum_of_four(cell, 4, hc_eps));
  }
  if (is_comb) comb[lane - COMB] = cell;
}

// Each warp of a combine adds up the splits for itself: eight columns by four splits at a time.
__device__ Float4 make_pre(const float* partials, const float* scale, const float* base, float rms_eps, float hc_eps) {
  const int lane = threadIdx.x % 32;
  const float factor = scale[0], offset = base[lane % 4];
  float sum = 0.f;
#pragma unroll 16
  for (int split = 0; split < SPLITS; split += 4)
    sum += split + lane / 8 < SPLITS ? partials[(split + lane / 8) * WIDTH + lane % 8] : 0.f;
  sum = sum_of_four(sum, 8, 0.f);
  const float norm = rsqrtf(__shfl_sync(ALL_LANES, sum, SQUARES) * (1.f / (STREAMS * H)) + rms_eps);
  const float gate = sigmoid(sum * norm * factor + offset) + hc_eps;
  Float4 pre;
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) pre.at[i] = __shfl_sync(ALL_LANES, gate, i);
  return pre;
}

// Eight norm weights.
struct Gains {
  Uint4 bits[NORM_BYTES == 4 ? 2 : 1];
  __device__ float at(int i) const {
    if (NORM_BYTES == 4) return __uint_as_float(bits[i / 4].pair[i % 4]);
    return i % 2 ? high(bits[0].pair[i / 2]) : low(bits[0].pair[i / 2]);
  }
};

__device__ float sum_over_warp(float value) {
  value = sum_of_four(sum_of_four(value, 1, 0.f), 4, 0.f);
  return value + __shfl_xor_sync(ALL_LANES, value, 16);
}

__device__ float sum_over_block(float value) {
  __shared__ float by_warp[FINISH_THREADS / 32];
  value = sum_over_warp(value);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  float sum = 0.f;
#pragma unroll
  for (int warp = 0; warp < FINISH_THREADS / 32; ++warp) sum += by_warp[warp];
  return sum;
}

// One block scales a token's layer_input where it lies.
__device__ void norm_in_place(const float* partials, const Gains* norm_weight, Half* layer_input, float rms_eps) {
  Uint4 values[VECTORS];
  Gains gains[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
    if (const int at = threadIdx.x + v * FINISH_THREADS; at < H / 8)
      values[v] = ((const Uint4*)layer_input)[at], gains[v] = norm_weight[at];
  float squares = 0.f;
#pragma unroll
  for (int first = 0; first < SPLITS; first += 32)
    if (const int split = first + threadIdx.x % 32; split < SPLITS)
      squares += partials[split * WIDTH + COMBINED_SQUARES];
  const float inverse_rms = rsqrtf(sum_over_warp(squares) * (1.f / H) + rms_eps);
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
    if (const int at = threadIdx.x + v * FINISH_THREADS; at < H / 8) {
#pragma unroll
      for (int p = 0; p < 4; ++p)
        values[v].pair[p] = pack(low(values[v].pair[p]) * inverse_rms * gains[v].at(2 * p),
                                 high(values[v].pair[p]) * inverse_rms * gains[v].at(2 * p + 1));
      ((Uint4*)layer_input)[at] = values[v];
    }
}

// A group of tokens gets its blocks for the gates, which take longest, then one for each piece of its combines.
// The last tokens go first, since those are the ones that `project` left in the L2 cache.
extern "C" __global__ void __launch_bounds__(FINISH_THREADS, (NORM_BYTES ? 512 : 768) / FINISH_THREADS)
    hal_mhc_pre_finish_sm90(const float* partials, const Half* residual, const Float4* given_pre, const float* scale,
                            const float* base, const Gains* norm_weight, Half* layer_input, float* post, float* comb,
                            float* new_pre, int tokens, int group_size, int sinkhorn_iters, float rms_eps,
                            float hc_eps) {
  constexpr int GATE_TOKENS = FINISH_THREADS / 32, PIECE = FINISH_THREADS * 8 * VECTORS;
  constexpr int PIECES = (H + PIECE - 1) / PIECE;
  const unsigned gate_blocks = MIXES > 4 ? group_size / GATE_TOKENS : 0,
                 group_blocks = gate_blocks + (IS_EARLY && !NORM_BYTES ? 0 : group_size * PIECES);
  const int place = blockIdx.x % group_blocks, block = place - gate_blocks;
  const int in_group = block < 0 ? place * GATE_TOKENS + threadIdx.x / 32 : block / PIECES;
  const long long token = tokens - 1 - (long long)(blockIdx.x / group_blocks) * group_size - in_group;
  if (threadIdx.x < 2) prefetch_l2(threadIdx.x ? scale : base);
  pdl_wait_then_release();
  if (token < 0) return;
  if (block < 0) {
    make_gates(partials + token * SPLITS * WIDTH, scale, base, post + token * STREAMS, comb + token * STREAMS * STREAMS,
               new_pre + token * STREAMS, rms_eps, hc_eps, sinkhorn_iters);
    return;
  }
  if (NORMS_IN_PLACE) norm_in_place(partials + token * SPLITS * WIDTH, norm_weight, layer_input + token * H, rms_eps);
  if (IS_EARLY) return;

  const int first_h = block % PIECES * PIECE + threadIdx.x * 8;
  Uint4 streams[VECTORS][STREAMS];
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
#pragma unroll
    for (int i = 0; i < STREAMS; ++i)
      streams[v][i] =
          load_streaming(residual + (token * STREAMS + i) * H + min(first_h + v * FINISH_THREADS * 8, H - 8));

  Gains gains[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
    if (NORM_BYTES) gains[v] = norm_weight[min(first_h / 8 + v * FINISH_THREADS, H / 8 - 1)];

  const Float4 pre =
      IS_DELAYED ? given_pre[token] : make_pre(partials + token * SPLITS * WIDTH, scale, base, rms_eps, hc_eps);
  float combined[VECTORS][8] = {}, squares = 0.f;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
#pragma unroll
    for (int c = 0; c < 8; ++c) {
#pragma unroll
      for (int i = 0; i < STREAMS; ++i)
        combined[v][c] = fmaf(pre.at[i], (c % 2 ? high : low)(streams[v][i].pair[c / 2]), combined[v][c]);
      if (first_h + v * FINISH_THREADS * 8 < H) squares = fmaf(combined[v][c], combined[v][c], squares);
    }
  const float inverse_rms = NORM_BYTES ? rsqrtf(sum_over_block(squares) * (1.f / H) + rms_eps) : 1.f;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    auto value = [&](int c) { return NORM_BYTES ? combined[v][c] * inverse_rms * gains[v].at(c) : combined[v][c]; };
    Uint4 packed;
#pragma unroll
    for (int p = 0; p < 4; ++p) packed.pair[p] = pack(value(2 * p), value(2 * p + 1));
    const int h = first_h + v * FINISH_THREADS * 8;
    if (h < H) *(Uint4*)(layer_input + token * H + h) = packed;
  }
}
