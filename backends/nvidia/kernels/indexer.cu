// indexer_logits for 128-wide keys on Hopper.
//
// A block takes every so many of a row's tiles of 64 keys. One warp feeds a ring with them, and a warpgroup scores
// them. Several blocks share a core, so that one multiplies while another sums.
//
// Defined by the caller: HEADS, SUM_COLUMNS (HEADS rounded up), PAGE_SIZE, STAGES and SHARED_BYTES.

#define IS_SCALED 1
#include "warpgroup.cuh"

constexpr int TILE = 64, TILES_IN_A_PAGE = PAGE_SIZE / TILE, CONSUMERS = 128;

struct __align__(1024) Shared {
  char keys[STAGES][TILE * STEP_BYTES], queries[SUM_COLUMNS * STEP_BYTES];
  float scales[STAGES][TILE];
  Barrier filled[STAGES], emptied[STAGES], has_queries;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The lanes look up 32 tiles' pages at a time, ahead of their use and without waiting for the row's length.
__device__ void produce(Shared& shared, const TensorMap& keys, const char* k_cache, long long page_stride,
                        const int* pages, int table_width, int tiles, int split, int splits) {
  const int lane = threadIdx.x % 32;
  auto look_up = [&](int first) {
    const int index = (first + lane * splits) / TILES_IN_A_PAGE;
    return index < table_width ? pages[index] : 0;
  };
  Ring<STAGES> ring;
  for (int tile = split, ahead = look_up(tile); tile < tiles;) {
    const int page = ahead;
    ahead = look_up(tile + 32 * splits);
    for (int turn = 0; turn < 32 && tile < tiles; ++turn, tile += splits, ring.advance()) {
      Barrier& filled = shared.filled[ring.stage];
      shared.emptied[ring.stage].await(ring.parity ^ 1);
      if (lane == turn) {
        const int place = tile % TILES_IN_A_PAGE * TILE;
        filled.expect(sizeof(shared.keys[0]) + sizeof(shared.scales[0]));
        copy_box(shared.keys[ring.stage], keys, 0, place, page, filled);
        copy_bytes(shared.scales[ring.stage], k_cache + page * page_stride + PAGE_SIZE * STEP_BYTES + 4 * place,
                   sizeof(shared.scales[0]), filled);
      }
      __syncwarp();
    }
  }
}

__device__ void consume(Shared& shared, const float* weights, float* out, int length, int split, int splits) {
  const int lane = threadIdx.x % 32, key = threadIdx.x / 32 * 16 + lane % 2 * 8 + lane / 4;
  float halved[SUM_COLUMNS / 4];  // relu(x) is (x + |x|) / 2, and an addition is quicker than a maximum.
#pragma unroll
  for (int i = 0; i < SUM_COLUMNS / 4; ++i) {
    const int head = i / 2 * 8 + lane % 4 * 2 + i % 2;
    halved[i] = head < HEADS ? 0.5f * weights[head] : 0.f;
  }
  shared.has_queries.await(0);
  Ring<STAGES> ring;
  for (int start = split * TILE; start < length; start += splits * TILE, ring.advance()) {
    shared.filled[ring.stage].await(ring.parity);
    const float scale = shared.scales[ring.stage][key];
    Sums products;
    before_products();
    products.start(place_of(shared.keys[ring.stage]), place_of(shared.queries), false);
    after_products();
    await_products<0>();
    products.pin();
    shared.emptied[ring.stage].arrive_as_warp();

    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < SUM_COLUMNS / 2; ++i)
      sums[i % 4] = fmaf(products.at[i] + fabsf(products.at[i]), halved[i / 4 * 2 + i % 2], sums[i % 4]);
    const float upper = sums[0] + sums[1], lower = sums[2] + sums[3];
    float score = (lane % 2 ? lower : upper) + __shfl_xor_sync(ALL_LANES, lane % 2 ? upper : lower, 1);
    score += __shfl_xor_sync(ALL_LANES, score, 2);
    out[start + key] = start + key < length ? score * scale : minus_infinity();  // Two lanes write the same.
  }
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + 32, 6)
    score(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap keys, const float* weights,
          const char* k_cache, const int* page_table, const int* seq_lens, float* out, long long page_stride,
          int table_width, int splits) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int split = blockIdx.x % splits, width = table_width * PAGE_SIZE;
  const long long row = blockIdx.x / splits;
  weights += row * HEADS, page_table += row * table_width, out += row * width;
  if (threadIdx.x < STAGES) {
    shared.filled[threadIdx.x].init(1);
    shared.emptied[threadIdx.x].init(CONSUMERS / 32);
  } else if (threadIdx.x == CONSUMERS) {
    shared.has_queries.init(1);
    prefetch_map(q), prefetch_map(keys), prefetch(seq_lens + row), prefetch(page_table + split / TILES_IN_A_PAGE);
  }
  __syncthreads();
  wait_then_release();
  const int length = min(max(seq_lens[row], 0), width), tiles = (length + TILE - 1) / TILE;
  if (uniform(threadIdx.x) == CONSUMERS) {
    if (threadIdx.x == CONSUMERS) {
      shared.has_queries.expect(sizeof(shared.queries));
      copy_box(shared.queries, q, 0, 0, row, shared.has_queries);
    }
    __syncwarp();
    produce(shared, keys, k_cache, page_stride, page_table, table_width, tiles, split, splits);
  } else {
    consume(shared, weights, out, length, split, splits);
    const float none = minus_infinity();
    for (int at = tiles * TILE + 4 * (CONSUMERS * split + threadIdx.x); at < width; at += 4 * CONSUMERS * splits)
      *(Four*)(out + at) = {none, none, none, none};
  }
}
