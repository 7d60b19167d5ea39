// mla_decode for 576-wide keys and 512-wide values on Hopper, reading each key once for 64 query rows.
//
// A request's splits follow from its own length and are merged in order, so its bits are the same in any batch.
//
// Defined by the caller: S, HEADS, PAGE_SIZE, IS_FP16, CHUNK and MOST_SPLITS.

constexpr int QUERIES = S;
constexpr bool HAS_TAIL = true, IS_PACKED = false;
constexpr bool PREFETCHES = S * HEADS > 64;  // With fewer rows memory is the bound, and it only adds requests.

#include "attend.cuh"

// In whole pairs of tiles. A request without tokens has one tile, of holes.
struct Splits {
  int length, tiles, each, count;

  __device__ Splits(int given, int longest) : length(min(max(given, 0), longest)) {
    tiles = max((length + TILE - 1) / TILE, 1);
    each = max(CHUNK / TILE, (tiles + 2 * MOST_SPLITS - 1) / (2 * MOST_SPLITS) * 2);
    count = (tiles + each - 1) / each;
  }
};

// The partial results are [requests, room, ROWS, V]. A request of one split goes straight to `out`.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    hal_mla_decode_attend_sm90(const __grid_constant__ TensorMap query_map, const char* q, const char* kv_cache,
                               const int* page_table, const int* seq_lens, Half* partials, float2* softmaxes, Half* out,
                               int first_request, int requests, int longest, int room, int last_page,
                               long long table_width, long long page_stride, long long token_stride,
                               float score_scale) {
  auto plan_split = [&](Planner& planner, int in_group, const Splits& splits, int split, int first_row) {
    const int request = first_request + in_group, first = split * splits.each;
    const long long own_row = (long long)request * ROWS + first_row,
                    partial_row = (in_group * room + split) * ROWS + first_row;
    const Item item = splits.count == 1 ? Item{out + own_row * V, nullptr, request, first_row}
                                        : Item{partials + partial_row * V, softmaxes + partial_row, request, first_row};
    planner.add(item, q + own_row * ROW_BYTES, min(TILE, ROWS - first_row), first,
                min(first + splits.each, splits.tiles), [&](int tile, const char*(&tokens)[2]) {
#pragma unroll
                  for (int i = 0; i < 2; ++i) {
                    const unsigned token = tile * TILE + 32 * i + threadIdx.x % 32;
                    const bool is_key = token < splits.length;
                    const unsigned listed = is_key ? page_table[request * table_width + token / PAGE_SIZE] : 0;
                    const unsigned page = min(listed, (unsigned)last_page);  // Whatever the table holds.
                    tokens[i] = is_key ? kv_cache + page * page_stride + token % PAGE_SIZE * token_stride : nullptr;
                  }
                  return splits.length - (S - 1) - tile * TILE;
                });
  };
  // Items go by request, then split, then block of rows. A lane counts the splits of one request in 32.
  auto plan = [&](Planner& planner) {
    for (int base = 0, index = blockIdx.x; base < requests; base += 32) {
      const bool is_request = base + threadIdx.x % 32 < requests;
      const int length = is_request ? seq_lens[first_request + base + threadIdx.x % 32] : 0;
      const int end = warp_inclusive_sum(is_request ? Splits(length, longest).count * ROW_BLOCKS : 0);
      for (; index < __shfl_sync(ALL_LANES, end, 31); index += gridDim.x) {
        const int owner = __popc(__ballot_sync(ALL_LANES, end <= index));
        const Splits splits(__shfl_sync(ALL_LANES, length, owner), longest);
        const unsigned own = index - __shfl_sync(ALL_LANES, end, owner) + splits.count * ROW_BLOCKS;
        plan_split(planner, base + owner, splits, own / ROW_BLOCKS, own % ROW_BLOCKS * TILE);
      }
      index -= __shfl_sync(ALL_LANES, end, 31);
    }
  };
  if (threadIdx.x == 0) prefetch_l2(seq_lens + first_request);
  auto feed = [&](Stream& stream) { plan_and_load(stream, query_map, plan); };
  run_stream(query_map, feed, [&](Stream& stream) { attend_to_items(stream, nullptr, score_scale); });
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
