// sparse_mla_decode for 512-wide values on Hopper, reading and unpacking each key once for 64 heads.
//
// With many rows, a block attends to one row after another. Few rows would leave the GPU idle, so they take two
// launches: one that scores, split by keys, and one that mixes the values, split by columns. Both ways give the same
// bits. In between it is faster to split the whole by keys and merge, which gives others.
//
// Defined by the caller: HEADS, HAS_TAIL, IS_PACKED and IS_FP16.

constexpr int QUERIES = 1;
constexpr bool MAY_BE_WIDE = true, WINDOW_MAY_END = true, PREFETCHES = true;

#include "attend.cuh"
#include "mix.cuh"
#include "packed_stream.cuh"

template <bool ONLY_SCORES, typename Place>
__device__ void feed_rows(Stream& stream, const TensorMap& query_map, const Lists& lists, const char* q, int rows,
                          int splits, Place place) {
  const Items<ONLY_SCORES, Place> items = {lists, q, rows, splits, place};
  if constexpr (IS_PACKED) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 64;");
    unpack_tiles(stream, query_map, items);
  } else {
    plan_and_load(stream, query_map, [&](Planner& planner) {
      for (Share share = items.share(blockIdx.x); share.exists(); share = items.after(share))
        planner.add(items.item(share), items.queries(share), share.heads(), share.first, share.end,
                    [&](int tile, const char*(&tokens)[2]) {
                      find_tokens(items.tiles(share), tile, tokens);
                      return 0;
                    });
    });
  }
}

// With `softmaxes`, `out` is the partial results [rows, splits, HEADS, V].
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    hal_sparse_mla_decode_attend_sm90(const __grid_constant__ TensorMap query_map, const char* q, LIST_TENSORS,
                                      Half* out, float2* softmaxes, LIST_SCALARS, int rows, int splits,
                                      float score_scale) {
  const Lists lists = GIVEN_LISTS;
  lists.prefetch(blockIdx.x / ROW_BLOCKS / splits);
  auto place = [&](Item& item, long long part, int) {
    item.out = out + (part * HEADS + item.first_row) * V;
    if (softmaxes) item.softmaxes = softmaxes + part * HEADS + item.first_row;
  };
  run_stream(
      query_map, [&](Stream& stream) { feed_rows<false>(stream, query_map, lists, q, rows, splits, place); },
      [&](Stream& stream) { attend_to_items(stream, sinks, score_scale); });
}

extern "C" __global__ void __launch_bounds__(128)
    hal_sparse_mla_decode_merge_sm90(const Half* partials, const float2* softmaxes, const float* sinks, Half* out,
                                     int query_rows, int splits) {
  const int query_row = 2 * blockIdx.x + threadIdx.x / 64, head = query_row % HEADS;
  const long long first = (long long)(query_row - head) * splits + head;
  if (sinks) prefetch_l2(sinks + head);
  pdl_wait_then_release();
  if (query_row >= query_rows) return;
  const float sink = sinks ? sinks[head] : minus_infinity();
  merge_row(partials + first * V, softmaxes + first, splits, sink, out + (long long)query_row * V);
}

// Fills `weights` [rows, ROW_BLOCKS, most_tiles].
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    hal_sparse_mla_decode_score_sm90(const __grid_constant__ TensorMap query_map, const char* q, LIST_TENSORS,
                                     StoredWeights* weights, LIST_SCALARS, int rows, int splits, int most_tiles,
                                     float score_scale) {
  const Lists lists = GIVEN_LISTS;
  lists.prefetch(blockIdx.x / ROW_BLOCKS / splits);
  auto place = [&](Item& item, long long, int first) {
    item.out = (Half*)(weights + ((long long)item.request * ROW_BLOCKS + item.first_row / TILE) * most_tiles + first);
  };
  run_stream(
      query_map, [&](Stream& stream) { feed_rows<true>(stream, query_map, lists, q, rows, splits, place); },
      [&](Stream& stream) { score_tiles(stream, score_scale); });
}

template <int WIDTH>
__device__ void mix_row(const Lists& lists, const float* sinks, const StoredWeights* weights, Half* out,
                        int most_tiles) {
  const int index = item_to_mix<WIDTH>(), row = index / ROW_BLOCKS, first_head = index % ROW_BLOCKS * TILE;
  const Item item = {out + ((long long)row * HEADS + first_head) * V, nullptr, row, first_head};
  mix_columns<WIDTH>(item, RowTiles<TILE>(lists, row), weights + (long long)index * most_tiles, sinks);
}

#define MIX_KERNEL(COLUMNS)                                                                                 \
  extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1) hal_sparse_mla_decode_mix##COLUMNS##_sm90( \
      LIST_TENSORS, const StoredWeights* weights, Half* out, LIST_SCALARS, int most_tiles) {                \
    mix_row<COLUMNS / 64>(GIVEN_LISTS, sinks, weights, out, most_tiles);                                    \
  }
MIX_KERNEL(64)
MIX_KERNEL(128)

// For a list that comes without lengths: past each row's last slot that is no hole. It is the window's if `is_window`.
extern "C" __global__ void __launch_bounds__(256)
    hal_sparse_mla_decode_lengths_sm90(LIST_TENSORS, int* found, LIST_SCALARS, int is_window) {
  const Lists lists = GIVEN_LISTS;
  pdl_wait_then_release();
  found[blockIdx.x] = is_window ? lists.window.end(blockIdx.x) : lists.compressed.end(blockIdx.x);
}
