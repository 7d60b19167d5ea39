// The two warpgroups that attend to the tiles of stream.cuh, and the block that they are part of.
//
// Each keeps 256 of the 512 columns of the sums. Of a pair of tiles, each scores one and hands its weights to the
// other. So the tensor cores have one warpgroup's work while the other does its softmax.
//
// Defined before it is included: what stream.cuh needs, HEADS, and QUERIES of a request, each seeing one more key.

#pragma once
#include "stream.cuh"

constexpr int ROWS = QUERIES * HEADS, ROW_BLOCKS = (ROWS + TILE - 1) / TILE, BLOCK_THREADS = 512;

__device__ inline Weights score(Stream& stream, unsigned n, unsigned items, float score_scale) {
  Accumulator scores;
  const unsigned queries = smem_descriptor(stream.queries->bytes), keys = smem_descriptor(stream.keys[n % 2]->bytes);
  stream.queries_full.wait(items % 2);
#pragma unroll
  for (int box = 0; box < BOXES; ++box) {
    if (box == 0 || box == 4) stream.full[n % 2][box / 4].wait(n / 2 % 2), fence_shared_for_async(), wgmma_fence();
    scores.wgmma(queries + box * BOX_BYTES / 16, keys + box * BOX_BYTES / 16, box > 0);
  }
  wgmma_commit();
  const Plan& plan = stream.plans[n % PLANS];
  unsigned long long seen[2] = {plan.is_key, plan.is_key};
#pragma unroll
  for (int r = 0; r < 2 && QUERIES > 1; ++r) {
    const int visible = plan.detail + (plan.item.first_row + query_row(r)) / HEADS;
    if (visible < TILE) seen[r] &= (1ull << max(visible, 0)) - 1;
  }
  wgmma_wait<0>();
  scores.pin();
  return weights_of(scores, seen, score_scale);
}

// Named barriers: two for each pair of warps that have the same rows, and one for each warpgroup.
__device__ inline int pair_barrier(int which) { return 1 + 4 * which + threadIdx.x / 32 % 4; }
__device__ inline void tell_partner(int which) {
  asm volatile("bar.arrive %0, 64;" ::"r"(pair_barrier(which)) : "memory");
}
__device__ inline void await_partner(int which) {
  asm volatile("bar.sync %0, 64;" ::"r"(pair_barrier(which)) : "memory");
}

struct Attender {
  Stream& stream;
  const int half;
  Softmax softmax;
  Sums<V / 2> sums;

  __device__ void fold(Weights& weights, unsigned n) {
    const float2 decays = softmax.admit(weights);
    sums.start_adding(weights, decays, stream.keys[n % 2] + 4 * half);
    softmax.count(weights, decays);
    sums.finish_adding(weights);
  }
  __device__ void release(unsigned n) {
    stream.empty[n % 2][half].arrive_as_warp();
    if (threadIdx.x % 32 == 0) stream.plan_free[n % PLANS].arrive();
  }

  // Returns the item's last tile, which it has not released.
  __device__ unsigned attend(unsigned n, unsigned items, float score_scale) {
    for (;; n += 2) {
      const bool is_pair = uniform(!stream.await_plan(n).is_last);
      const bool is_last = !is_pair || uniform(stream.await_plan(n + 1).is_last);
      Weights weights = {};
      if (half == 0 || is_pair) weights = score(stream, n + half, items, score_scale);
      if (is_last) stream.queries_free.arrive_as_warp();
      if (half == 0) {
        stream.handed.put(weights), tell_partner(0);
      } else {
        await_partner(0);
        const Weights first = stream.handed.get();
        __syncwarp();
        stream.handed.put(weights), tell_partner(1);
        weights = first;
      }
      fold(weights, n);
      // The second warpgroup reads its own weights back. They stay until it releases the tile that the next ones need.
      if (half == 0 && is_pair) release(n);
      if (half == 0) await_partner(1);
      if (!is_pair) return n;
      weights = stream.handed.get();
      if (half == 1) release(n);
      fold(weights, n + 1);
      if (is_last) return n + 1;
      release(n + 1);
    }
  }

  // A warp turns its 16 rows in a box of the last tile, so that it can write whole lines.
  __device__ void store(unsigned n, const float* sinks) {
    const Item item = stream.plans[n % PLANS].item;
    const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    float inverses[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = item.first_row + query_row(r);
      const float sum = softmax.total(r), sink = sinks && !item.softmaxes && row < ROWS ? sinks[row] : minus_infinity();
      inverses[r] = inverse_of_sum(softmax.levels[r], sum, sink);
      if (item.softmaxes && half == 0 && lane % 4 == 0 && row < ROWS)
        item.softmaxes[query_row(r)] = {softmax.levels[r], sum};
    }
    asm volatile("bar.sync %0, 128;" ::"r"(9 + half) : "memory");
    char* box = stream.keys[n % 2][4 * half + warp].bytes;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                       smem_address(box) + lane % 16 * V + ((2 * i + lane / 16) ^ lane % 8) * 16),
                   "r"(sums.pair(4 * i, inverses)), "r"(sums.pair(4 * i + 1, inverses)),
                   "r"(sums.pair(4 * i + 2, inverses)), "r"(sums.pair(4 * i + 3, inverses))
                   : "memory");
    __syncwarp();
    Uint4 vectors[16];
#pragma unroll
    for (int row = 0; row < 16; ++row) vectors[row] = *(const Uint4*)(box + row * V + (lane ^ row % 8) * 16);
    release(n);
    Uint4* to = (Uint4*)(item.out + 16 * warp * V + half * V / 2) + lane;
#pragma unroll
    for (int row = 0; row < 16; ++row)
      if (ROWS % TILE == 0 || item.first_row + 16 * warp + row < ROWS)
        __stwb((uint4*)(to + row * V / 8), (uint4&)vectors[row]);
  }
};

__device__ inline void attend_to_items(Stream& stream, const float* sinks, float score_scale) {
  for (unsigned n = 0, items = 0; uniform(stream.await_plan(n).exists); ++n, ++items) {
    Attender attender = {stream, uniform(threadIdx.x / 128)};
    n = attender.attend(n, items, score_scale);
    attender.store(n, sinks);
  }
}

// The other two warpgroups, for keys that are not packed. `plan` gets a `Planner`.
template <typename PlanItems>
__device__ inline void plan_and_load(Stream& stream, const TensorMap& query_map, PlanItems plan) {
  if (uniform(threadIdx.x / 128) == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    load_tiles(stream, query_map);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    Planner planner = {stream, query_map};
    plan(planner);
    planner.finish();
  }
}

// The whole block. The two warpgroups that `feed` the `Stream` must give up all but 128 registers between them.
template <typename FeedTiles, typename UseTiles>
__device__ inline void run_stream(const TensorMap& query_map, FeedTiles feed, UseTiles use) {
  extern __shared__ Stream streams[];
  Stream& stream = streams[0];
  if (threadIdx.x == 64) prefetch_tensor_map(query_map);
  stream.init();
  pdl_wait_then_release();
  if (uniform(threadIdx.x / 128) < 2) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 192;");
    use(stream);
  } else {
    feed(stream);
  }
}

// 64 threads merge one query row's partial results, in order. Those of one split are ROWS rows.
__device__ inline void merge_row(const Half* partials, const float2* softmaxes, int splits, float sink, Half* out) {
  constexpr int IN_FLIGHT = 4;
  float level = LOWEST_SCORE, sum = 0.f, sums[8] = {};
  for (int first = 0; first < splits; first += IN_FLIGHT) {
    float2 added[IN_FLIGHT];
    Uint4 vectors[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const long long row = (long long)min(first + i, splits - 1) * ROWS;
      added[i] = softmaxes[row], vectors[i] = load_streaming(partials + row * V + threadIdx.x % 64 * 8);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const float new_level = fmaxf(level, added[i].x), decay = exp2_approx(level - new_level);
      const float share = first + i < splits ? added[i].y * exp2_approx(added[i].x - new_level) : 0.f;
      level = new_level, sum = sum * decay + share;
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const float2 two = widened(vectors[i].pair[p]);
        sums[2 * p] = sums[2 * p] * decay + share * two.x, sums[2 * p + 1] = sums[2 * p + 1] * decay + share * two.y;
      }
    }
  }
  const float inverse = inverse_of_sum(level, sum, sink);
  Uint4 result;
#pragma unroll
  for (int p = 0; p < 4; ++p) result.pair[p] = pack(sums[2 * p] * inverse, sums[2 * p + 1] * inverse);
  ((Uint4*)out)[threadIdx.x % 64] = result;
}
