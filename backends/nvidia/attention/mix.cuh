// Attention in two launches, with the bits of attend.cuh: one stores each tile's weights, and one mixes the values.
//
// A block mixes WIDTH boxes of an item's columns, in one or two warpgroups. Each of the other warps fills one box after
// another in a ring of tiles, so that many are on their way at once.

#pragma once
#include "attend.cuh"
#include "tokens.cuh"

// A block has one item, whose `out` is the weights, so each warpgroup keeps to one stage.
__device__ inline void score_tiles(Stream& stream, float score_scale) {
  for (unsigned n = 0; uniform(stream.await_plan(n).exists); ++n) {
    if (n % 2 == uniform(threadIdx.x / 128)) {
      const Weights scored = score(stream, n, 0, score_scale);
      stream.empty[n % 2][0].arrive_as_warp(), stream.empty[n % 2][1].arrive_as_warp();
      ((StoredWeights*)stream.plans[n % PLANS].item.out)[n].put(scored);
    }
    stream.plan_free[n % PLANS].arrive_as_warp();
  }
}

template <int WIDTH>
struct Ring {
  static constexpr int STAGES = WIDTH == 1 ? 12 : 16 / WIDTH, MIXERS = WIDTH == 1 ? 1 : 2;
  static constexpr int LOADERS = BLOCK_THREADS / 32 - 4 * MIXERS;
  static_assert(LOADERS / WIDTH <= STAGES, "or a warp could mistake the phase of a barrier");
  Box values[STAGES][WIDTH];
  StoredWeights weights[STAGES];
  Mbarrier full[STAGES], empty[STAGES];
};

// A lane knows tokens `lane` and `32 + lane`, and four share a token. `await_room` is called once the loads are issued.
template <typename AwaitRoom>
__device__ inline void load_box(const Box& to, const Token (&own)[2], int box, int shift, AwaitRoom await_room) {
  const int lane = threadIdx.x % 32, quarter = lane % 4;
  const unsigned start = to.address(lane / 4, 2 * quarter);
  auto of_token = [&](int i, auto value) { return __shfl_sync(ALL_LANES, value, i % 4 * 8 + lane / 4); };
  auto token = [&](int i) { return (const char*)of_token(i, (long long)own[i / 4].values_or(nullptr)); };
  constexpr int STEP = 8 * STEP_BYTES;
  if (!IS_PACKED || box == PACKED_GROUPS) {
    const int offset = box * (IS_PACKED ? 64 : STEP_BYTES) + 32 * quarter;
    await_room();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const char* from = token(i);
      copy_or_clear(start + i * STEP, from, offset), copy_or_clear((start ^ 16) + i * STEP, from, offset + 16);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    return;
  }
  Uint4 stored[8] = {};
  unsigned scales[2] = {};
#pragma unroll
  for (int j = 0; j < 2; ++j)
    load_if(own[j].is_key, scales[j], own[j].values + own[j].to_scales + box / (HAS_TAIL ? 2 : 4) * 4);
#pragma unroll
  for (int i = 0; i < 8; ++i) load_unless_hole(stored[i], token(i), 64 * box + 16 * quarter);
  await_room();
  int exponents[2];
#pragma unroll
  for (int j = 0; j < 2; ++j) exponents[j] = exponent_of(HAS_TAIL ? scales[j] : scales[j] >> box % 4 * 8 & 255, shift);
#pragma unroll
  for (int i = 0; i < 8; ++i) store_unpacked(start, i * STEP, stored[i], of_token(i, exponents[i / 4]));
  if (!__any_sync(ALL_LANES, max(exponents[0], exponents[1]) > LARGEST_EXPONENT)) return;
#pragma unroll 1
  for (int i = 0; i < 8; ++i) settle_unpacked(start + i * STEP, of_token(i, i < 4 ? exponents[0] : exponents[1]));
}

template <int WIDTH, typename Tiles>
__device__ inline void fill_ring(Ring<WIDTH>& ring, const Tiles& tiles, const StoredWeights* weights, int first_box) {
  constexpr int STAGES = Ring<WIDTH>::STAGES, STEP = Ring<WIDTH>::LOADERS / WIDTH;
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32) - 4 * Ring<WIDTH>::MIXERS, box = warp % WIDTH;
  Slot slots[] = {tiles.slot(warp / WIDTH, lane), tiles.slot(warp / WIDTH, 32 + lane)};
#pragma unroll 1
  for (int tile = warp / WIDTH; tile < tiles.count(); tile += STEP) {
    const int stage = tile % STAGES;
    const Token own[] = {tiles.token(tile, lane, slots[0]), tiles.token(tile, 32 + lane, slots[1])};
    slots[0] = tiles.slot(tile + STEP, lane), slots[1] = tiles.slot(tile + STEP, 32 + lane);
    auto load_weights = [&] {
      if (box == 0 && lane == 0) {
        ring.full[stage].arrive_expect_tx(sizeof(StoredWeights));
        tma_load_1d(ring.weights + stage, weights + tile, sizeof(StoredWeights), ring.full[stage]);
      }
      __syncwarp();
    };
    load_box(ring.values[stage][box], own, first_box + box, tiles.shift(tile), [&] {
      if (tile >= STEP) ring.empty[stage].wait(tile / STAGES % 2 ^ 1), load_weights();
    });
    fence_shared_for_async(), ring.full[stage].arrive_as_warp();
    if (tile < STEP) pdl_wait_then_release(), load_weights();
  }
}

// Blocks go by item, then columns.
template <int WIDTH>
__device__ inline int item_to_mix() {
  return blockIdx.x / (VALUE_BOXES / WIDTH);
}

// The kernel that scores releases this one only after its own wait, so the `tiles` and their cache are final from the
// start, and only the `weights` are waited for.
template <int WIDTH, typename Tiles>
__device__ inline void mix_columns(const Item& item, const Tiles& tiles, const StoredWeights* weights,
                                   const float* sinks) {
  constexpr int STAGES = Ring<WIDTH>::STAGES, MIXERS = Ring<WIDTH>::MIXERS, OWN_BOXES = WIDTH / MIXERS;
  static_assert(sizeof(Ring<WIDTH>) <= 227 * 1024);
  extern __shared__ Box boxes[];
  Ring<WIDTH>& ring = *(Ring<WIDTH>*)boxes;
  const int first_box = blockIdx.x * WIDTH % VALUE_BOXES, warpgroup = uniform(threadIdx.x / 128);
  if (threadIdx.x < STAGES) ring.full[threadIdx.x].init(WIDTH + 1), ring.empty[threadIdx.x].init(4 * MIXERS);
  __syncthreads();
  if (warpgroup >= MIXERS) return fill_ring(ring, tiles, weights, first_box);

  float row_sinks[2], inverses[2];
#pragma unroll
  for (int r = 0; r < 2; ++r)
    row_sinks[r] = sinks ? __ldcg(sinks + min(item.first_row + query_row(r), ROWS - 1)) : minus_infinity();
  Softmax softmax;
  Sums<64 * OWN_BOXES> sums;
  const int count = uniform(tiles.count());
  auto weights_of_tile = [&](int tile) {
    ring.full[tile % STAGES].wait(tile / STAGES % 2);
    return ring.weights[tile % STAGES].get();
  };
  pdl_wait_then_release();
  Weights next = {};
  if (count > 0) next = weights_of_tile(0);
#pragma unroll 1
  for (int tile = 0; tile < count; ++tile) {
    Weights current = next;
    const float2 decays = softmax.admit(current);
    sums.start_adding(current, decays, ring.values[tile % STAGES] + warpgroup * OWN_BOXES);
    next = weights_of_tile(min(tile + 1, count - 1));
    softmax.count(current, decays);
    sums.finish_adding(current);
    ring.empty[tile % STAGES].arrive_as_warp();
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float sum = softmax.total(r);
    inverses[r] = inverse_of_sum(softmax.levels[r], sum, row_sinks[r]);
    if (item.softmaxes && first_box + warpgroup + threadIdx.x % 4 == 0 && item.first_row + query_row(r) < ROWS)
      item.softmaxes[query_row(r)] = {softmax.levels[r], sum};
  }
  Half* out = item.out + 64 * (first_box + warpgroup * OWN_BOXES) + threadIdx.x % 4 * 2;
#pragma unroll
  for (int p = 0; p < 16 * OWN_BOXES; ++p)
    if (item.first_row + query_row(p % 2) < ROWS)
      *(unsigned*)(out + query_row(p % 2) * V + p / 2 * 8) = sums.pair(p, inverses);
}
