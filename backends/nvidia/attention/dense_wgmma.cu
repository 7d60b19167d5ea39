// mla_decode for 576-wide keys and 512-wide values on Hopper, reading each key once for 64 query rows.
//
// A request's splits follow from its own length and are merged in order, so its bits are the same in any batch. Where
// the splits would leave most SMs idle, several blocks score each, and several mix its values, to the same bits.
//
// Defined by the caller: S, HEADS, IS_FP16, and what dense_items.cuh needs.

constexpr int QUERIES = S;
constexpr bool HAS_TAIL = true, IS_PACKED = false;
constexpr bool PREFETCHES = S * HEADS > 64;  // With fewer rows memory is the bound, and it only adds requests.

#include "dense_items.cuh"
#include "mix.cuh"

#define BATCH_TENSORS                                                                                                 \
  const char *q, const char *kv_cache, const int *page_table, const int *seq_lens, Half *partials, float2 *softmaxes, \
      Half *out
#define BATCH_SCALARS                                                                           \
  int first_request, int requests, int longest, int room, int last_page, long long table_width, \
      long long page_stride, long long token_stride
#define GIVEN_BATCH                                                                                                 \
  Batch {                                                                                                           \
    q, kv_cache, page_table, seq_lens, partials, softmaxes, out, first_request, requests, longest, room, last_page, \
        table_width, page_stride, token_stride                                                                      \
  }

__device__ inline void plan_whole_items(Planner& planner, const Batch& batch) {
  for (int base = 0, index = blockIdx.x; base < batch.requests; base += 32) {
    const Items items(batch, base);
    for (; index < items.count(); index += gridDim.x) items.share(index).add_to(planner);
    index -= items.count();
  }
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    hal_mla_decode_attend_sm90(const __grid_constant__ TensorMap query_map, BATCH_TENSORS, BATCH_SCALARS,
                               float score_scale) {
  const Batch batch = GIVEN_BATCH;
  if (threadIdx.x == 0) prefetch_l2(seq_lens + first_request);
  auto plan = [&](Planner& planner) { plan_whole_items(planner, batch); };
  run_stream(
      query_map, [&](Stream& stream) { plan_and_load(stream, query_map, plan); },
      [&](Stream& stream) { attend_to_items(stream, nullptr, score_scale); });
}

// The next two are for up to 32 requests, and have a block for each SM. Only they know the lengths, so they decide.
// `weights` has room for `stored_tiles`, and is used as [items, most tiles].
__device__ inline bool mixes_apart(const Items& items, int stored_tiles) {
  return 4 * items.count() <= gridDim.x && items.count() * items.most_tiles() <= stored_tiles;
}

__device__ inline void plan_scores(Planner& planner, const Items& items, StoredWeights* weights) {
  const int parts = gridDim.x / items.count(), index = blockIdx.x / parts;
  if (index >= items.count()) return;
  Share share = items.share(index);
  const int each = (share.count() + parts - 1) / parts, skipped = blockIdx.x % parts * each;
  share.item.out = (Half*)(weights + index * items.most_tiles() + skipped);
  share.first += skipped, share.end = min(share.first + each, share.end);
  if (share.count() > 0) share.add_to(planner);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    hal_mla_decode_score_or_attend_sm90(const __grid_constant__ TensorMap query_map, BATCH_TENSORS,
                                        StoredWeights* weights, BATCH_SCALARS, int stored_tiles, float score_scale) {
  const Batch batch = GIVEN_BATCH;
  if (threadIdx.x == 0) prefetch_l2(seq_lens + first_request);
  auto plan = [&](Planner& planner) {
    const Items items(batch, 0);
    mixes_apart(items, stored_tiles) ? plan_scores(planner, items, weights) : plan_whole_items(planner, batch);
  };
  auto use = [&](Stream& stream) {
    const bool only_scores = uniform(mixes_apart(Items(batch, 0), stored_tiles));
    only_scores ? score_tiles(stream, score_scale) : attend_to_items(stream, nullptr, score_scale);
  };
  run_stream(query_map, [&](Stream& stream) { plan_and_load(stream, query_map, plan); }, use);
}

template <int WIDTH>
__device__ void mix_item(const Items& items, const StoredWeights* weights) {
  const int index = item_to_mix<WIDTH>();
  if (index >= items.count()) return pdl_wait_then_release();
  const Share share = items.share(index);
  mix_columns<WIDTH>(share.item, share, weights + index * items.most_tiles(), nullptr);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    hal_mla_decode_mix_sm90(BATCH_TENSORS, const StoredWeights* weights, BATCH_SCALARS, int stored_tiles) {
  const Batch batch = GIVEN_BATCH;
  const Items items(batch, 0);
  if (!uniform(mixes_apart(items, stored_tiles))) return pdl_wait_then_release();
  VALUE_BOXES * items.count() <= gridDim.x ? mix_item<1>(items, weights) : mix_item<2>(items, weights);
}

// It does not release the next kernel early, as no kernel of this op does.
extern "C" __global__ void __launch_bounds__(128)
    hal_mla_decode_merge_sm90(const int* seq_lens, const Half* partials, const float2* softmaxes, Half* out,
                              int first_request, int requests, int longest, int room) {
  const int index = 2 * blockIdx.x + threadIdx.x / 64, in_group = index / ROWS;
  pdl_wait();
  if (in_group >= requests) return;
  const int splits = Splits(seq_lens[first_request + in_group], longest).count;
  const long long first = (long long)in_group * room * ROWS + index % ROWS;
  if (splits > 1)
    merge_row(partials + first * V, softmaxes + first, splits, minus_infinity(),
              out + ((long long)first_request * ROWS + index) * V);
}
