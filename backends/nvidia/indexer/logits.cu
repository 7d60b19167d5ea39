// indexer_logits for 128-wide keys on Hopper.
//
// A block takes every so many of a row's tiles of 64 keys. One warp feeds a pipeline with them, and a warpgroup scores
// them. Several blocks share an SM, so that one multiplies while another sums.
//
// Defined by the caller: HEADS, WGMMA_N (HEADS rounded up), PAGE_SIZE, STAGES and SHARED_BYTES.

#include "scores.cuh"

constexpr int TILES_IN_A_PAGE = PAGE_SIZE / TILE, CONSUMERS = 128;

struct __align__(1024) SharedStorage {
  char keys[STAGES][TILE * STEP_BYTES], queries[WGMMA_N * STEP_BYTES];
  float scales[STAGES][TILE];
  Mbarrier full_barriers[STAGES], empty_barriers[STAGES], has_queries;
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

// The lanes look up 32 tiles' pages at a time, ahead of their use and without waiting for the row's length.
__device__ void produce(SharedStorage& shared, const TensorMap& keys, const char* k_cache, long long page_stride,
                        const int* pages, int table_width, unsigned last_page, int tiles, int split, int splits) {
  const int lane = threadIdx.x % 32;
  auto look_up = [&](int first) {
    const int index = (first + lane * splits) / TILES_IN_A_PAGE;
    return index < table_width ? pages[index] : 0;
  };
  PipelineState<STAGES> pipeline;
  for (int tile = split, ahead = look_up(tile); tile < tiles;) {
    const int page = min((unsigned)ahead, last_page);  // Whatever the table holds.
    ahead = look_up(tile + 32 * splits);
    for (int turn = 0; turn < 32 && tile < tiles; ++turn, tile += splits, pipeline.advance()) {
      Mbarrier& full_barrier = shared.full_barriers[pipeline.stage];
      shared.empty_barriers[pipeline.stage].wait(pipeline.parity ^ 1);
      if (lane == turn) {
        const int place = tile % TILES_IN_A_PAGE * TILE;
        full_barrier.arrive_expect_tx(sizeof(shared.keys[0]) + sizeof(shared.scales[0]));
        tma_load(shared.keys[pipeline.stage], keys, 0, place, page, full_barrier);
        tma_load_1d(shared.scales[pipeline.stage], k_cache + page * page_stride + PAGE_SIZE * STEP_BYTES + 4 * place,
                    sizeof(shared.scales[0]), full_barrier);
      }
      __syncwarp();
    }
  }
}

// For before the PDL wait. The length and the page may still change then, which costs only the time that this saves.
__device__ void prefetch_tile(const char* k_cache, long long page_stride, const volatile int* pages, unsigned last_page,
                              const volatile int* length, int tile) {
  const char* page = k_cache + min((unsigned)pages[tile / TILES_IN_A_PAGE], last_page) * page_stride;
  const int place = tile % TILES_IN_A_PAGE * TILE;
  auto prefetch = [](const char* first, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
  };
  if (tile * TILE >= *length) return;
  prefetch(page + place * STEP_BYTES, TILE * STEP_BYTES);
  prefetch(page + PAGE_SIZE * STEP_BYTES + 4 * place, 4 * TILE);
}

__device__ void consume(SharedStorage& shared, const float* weights, float* out, int length, int split, int splits) {
  const int key = own_key();
  HeadWeights<WGMMA_N> head_weights;
  head_weights.load(weights);
  shared.has_queries.wait(0);
  PipelineState<STAGES> pipeline;
  for (int start = split * TILE; start < length; start += splits * TILE, pipeline.advance()) {
    shared.full_barriers[pipeline.stage].wait(pipeline.parity);
    const float scale = shared.scales[pipeline.stage][key];
    Accumulator products;
    wgmma_fence();
    products.wgmma(smem_descriptor(shared.keys[pipeline.stage]), smem_descriptor(shared.queries), false);
    wgmma_commit();
    wgmma_wait<0>();
    products.pin();
    shared.empty_barriers[pipeline.stage].arrive_as_warp();

    float score = head_weights.half_sum(products.at);
    score += __shfl_xor_sync(ALL_LANES, score, 2);
    out[start + key] = start + key < length ? score * scale : minus_infinity();  // Two lanes write the same.
  }
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + 32, 6)
    hal_indexer_logits_paged_sm90(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap keys,
                                  const float* weights, const char* k_cache, const int* page_table, const int* seq_lens,
                                  float* out, long long page_stride, int table_width, int last_page, int splits) {
  extern __shared__ SharedStorage memory[];
  SharedStorage& shared = memory[0];
  const int split = blockIdx.x % splits, width = table_width * PAGE_SIZE;
  const long long row = blockIdx.x / splits;
  weights += row * HEADS, page_table += row * table_width, out += row * width;
  if (threadIdx.x < STAGES) {
    shared.full_barriers[threadIdx.x].init(1);
    shared.empty_barriers[threadIdx.x].init(CONSUMERS / 32);
  } else if (threadIdx.x == CONSUMERS) {
    shared.has_queries.init(1);
    prefetch_tensor_map(q), prefetch_tensor_map(keys), prefetch_l2(seq_lens + row),
        prefetch_l2(page_table + split / TILES_IN_A_PAGE);
  }
  __syncthreads();
  if (const int tile = split + threadIdx.x * splits; USE_PDL && threadIdx.x < STAGES && tile < width / TILE)
    prefetch_tile(k_cache, page_stride, page_table, last_page, seq_lens + row, tile);
  pdl_wait_then_release();
  const int length = min(max(seq_lens[row], 0), width), tiles = (length + TILE - 1) / TILE;
  if (uniform(threadIdx.x) == CONSUMERS) {
    if (threadIdx.x == CONSUMERS) {
      shared.has_queries.arrive_expect_tx(sizeof(shared.queries));
      tma_load(shared.queries, q, 0, 0, row, shared.has_queries);
    }
    __syncwarp();
    produce(shared, keys, k_cache, page_stride, page_table, table_width, last_page, tiles, split, splits);
  } else {
    consume(shared, weights, out, length, split, splits);
    const float none = minus_infinity();
    for (int at = tiles * TILE + 4 * (CONSUMERS * split + threadIdx.x); at < width; at += 4 * CONSUMERS * splits)
      *(Float4*)(out + at) = {none, none, none, none};
  }
}
