// sparse_mla_decode for 512-wide rows on Hopper, reading and unpacking each key once for 64 heads.
//
// With many rows, a block attends to one row after another. Few rows would leave the GPU idle, so they take two
// launches: one that scores, split by keys, and one that mixes the values, split by columns. Both ways give the same
// bits. In between it is faster to split the whole by keys and merge, which gives others.
//
// Defined by the caller: HEADS, IS_PACKED and IS_FP16.

constexpr int BOXES = 8, QUERIES = 1;
constexpr bool MAY_BE_WIDE = true, WINDOW_MAY_END = true, PREFETCHES = true;

#include "attend.cuh"
#include "lists.cuh"

// Items go by row, then split, then block of heads. `place(item, row, split, first tile)` says where the result goes.
template <bool SKIPS_EMPTY, typename Place>
__device__ void plan_rows(Planner& planner, const Lists& lists, const char* q, int rows, int splits, Place place) {
  for (unsigned index = blockIdx.x; index < rows * splits * ROW_BLOCKS; index += gridDim.x) {
    const int row = index / ROW_BLOCKS / splits, split = index / ROW_BLOCKS % splits;
    const RowTiles<TILE> tiles(lists, row);
    const int each = (tiles.count() + splits - 1) / splits, first = split * each,
              end = min(first + each, tiles.count());
    if (SKIPS_EMPTY && end <= first) continue;
    Item item = {nullptr, nullptr, row, (int)(index % ROW_BLOCKS * TILE)};
    place(item, index / ROW_BLOCKS, first);
    const char* queries = q + ((long long)row * HEADS + item.first_row) * ROW_BYTES;
    planner.add(item, queries, min(TILE, HEADS - item.first_row), first, max(end, first + 1),
                [&](int tile, const char*(&tokens)[2], int (&to_scales)[2]) {
                  const Slot slots[] = {tiles.slot(tile, threadIdx.x % 32), tiles.slot(tile, 32 + threadIdx.x % 32)};
#pragma unroll
                  for (int i = 0; i < 2; ++i) {
                    const Token token = tiles.token(tile, 32 * i + threadIdx.x % 32, slots[i]);
                    tokens[i] = token.values_or(nullptr), to_scales[i] = token.to_scales;
                  }
                  return tiles.shift(tile);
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
      query_map, [&](Planner& planner) { plan_rows<false>(planner, lists, q, rows, splits, place); },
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

// Fills `weights` [rows, ROW_BLOCKS, most_tiles]. A block has one item, so each warpgroup keeps to one stage.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    hal_sparse_mla_decode_score_sm90(const __grid_constant__ TensorMap query_map, const char* q, LIST_TENSORS,
                                     StoredWeights* weights, LIST_SCALARS, int rows, int splits, int most_tiles,
                                     float score_scale) {
  const Lists lists = GIVEN_LISTS;
  lists.prefetch(blockIdx.x / ROW_BLOCKS / splits);
  auto place = [&](Item& item, long long, int first) {
    item.out = (Half*)(weights + ((long long)item.request * ROW_BLOCKS + item.first_row / TILE) * most_tiles + first);
  };
  auto score_tiles = [&](Stream& stream) {
    for (unsigned n = 0; uniform(stream.await_plan(n).exists); ++n) {
      if (n % 2 == uniform(threadIdx.x / 128)) {
        const Weights scored = score(stream, n, 0, score_scale);
        stream.empty[n % 2][0].arrive_as_warp(), stream.empty[n % 2][1].arrive_as_warp();
        ((StoredWeights*)stream.plans[n % PLANS].item.out)[n].put(scored);
      }
      stream.plan_free[n % PLANS].arrive_as_warp();
    }
  };
  run_stream(
      query_map, [&](Planner& planner) { plan_rows<true>(planner, lists, q, rows, splits, place); }, score_tiles);
}

constexpr int ROUND = 12;

struct Round {
  Box values[ROUND];
  StoredWeights weights[ROUND];
  Mbarrier full[ROUND];
};
static_assert(sizeof(Round) <= 227 * 1024);

// One box of each of a round's tiles. Four threads share a token.
__device__ void load_values(Round& round, const RowTiles<TILE>& tiles, int first, int box) {
  const int place = threadIdx.x / 4, quarter = threadIdx.x % 4, count = tiles.count() - first;
  const unsigned start = round.values->address(place, 2 * quarter);
  Slot slots[ROUND];
#pragma unroll
  for (int i = 0; i < ROUND; ++i) slots[i] = tiles.slot(first + i, place);
  if (!IS_PACKED || box == PACKED_GROUPS) {
#pragma unroll
    for (int i = 0; i < ROUND; ++i) {
      const char* token = tiles.token(first + i, place, slots[i]).values_or(nullptr);
      const int offset = box * (IS_PACKED ? 64 : STEP_BYTES) + 32 * quarter;
      copy_or_clear(start + i * BOX_BYTES, token, offset),
          copy_or_clear((start ^ 16) + i * BOX_BYTES, token, offset + 16);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    return;
  }
  Uint4 stored[ROUND] = {};
  int scales[ROUND];
#pragma unroll
  for (int i = 0; i < ROUND; ++i) {
    const Token token = tiles.token(first + i, place, slots[i]);
    load_unless_hole(stored[i], token.values_or(nullptr), 64 * box + 16 * quarter);
    scales[i] = token.is_key ? __ldcg((const unsigned char*)token.values + token.to_scales + box) : 0;
  }
#pragma unroll
  for (int i = 0; i < ROUND; ++i) {
    const int exponent = scales[i] + tiles.shift(first + i);
    if (i < count) store_unpacked(start, i * BOX_BYTES, stored[i], exponent);
    if (exponent > LARGEST_EXPONENT) settle_unpacked(start + i * BOX_BYTES, exponent);
  }
}

// A block has 64 columns of 64 heads. The kernel that scores releases this one only after its own wait, so the lists
// and caches are final from the start, and only the weights are waited for.
extern "C" __global__ void __launch_bounds__(256, 1)
    hal_sparse_mla_decode_mix_sm90(LIST_TENSORS, const StoredWeights* weights, Half* out, LIST_SCALARS,
                                   int most_tiles) {
  extern __shared__ Round rounds[];
  Round& round = rounds[0];
  const Lists lists = GIVEN_LISTS;
  const int box = blockIdx.x % BOXES, first_head = blockIdx.x / BOXES % ROW_BLOCKS * TILE;
  const RowTiles<TILE> tiles(lists, blockIdx.x / BOXES / ROW_BLOCKS);
  const bool mixes = uniform(threadIdx.x < 128);
  weights += (long long)(blockIdx.x / BOXES) * most_tiles;
  if (threadIdx.x < ROUND) round.full[threadIdx.x].init(1);
  float row_sinks[2], inverses[2];
#pragma unroll
  for (int r = 0; r < 2; ++r)
    row_sinks[r] = sinks ? __ldcg(sinks + min(first_head + query_row(r), HEADS - 1)) : minus_infinity();

  Softmax softmax;
  Sums<TILE> sums;
  for (int first = 0, parity = 0; first == 0 || first < tiles.count(); first += ROUND, parity ^= 1) {
    const int count = uniform(min(tiles.count() - first, ROUND));
    auto load_weights = [&] {
      for (int i = 0; i < count && threadIdx.x == 128; ++i) {
        round.full[i].arrive_expect_tx(sizeof(StoredWeights));
        tma_load_1d(round.weights + i, weights + first + i, sizeof(StoredWeights), round.full[i]);
      }
      __syncwarp();
    };
    if (first > 0) __syncthreads(), load_weights();
    load_values(round, tiles, first, box);
    fence_shared_for_async();
    __syncthreads();
    if (first == 0) pdl_wait_then_release(), load_weights();
    if (!mixes || count == 0) continue;

    round.full[0].wait(parity);
    Weights next = round.weights[0].get();
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      Weights current = next;
      const float2 decays = softmax.admit(current);
      sums.start_adding(current, decays, round.values + i);
      const int following = min(i + 1, count - 1);
      round.full[following].wait(parity);
      next = round.weights[following].get();
      softmax.count(current, decays);
      sums.finish_adding(current);
    }
  }
  if (!mixes) return;
#pragma unroll
  for (int r = 0; r < 2; ++r) inverses[r] = inverse_of_sum(softmax.levels[r], softmax.total(r), row_sinks[r]);
  out += (tiles.row * HEADS + first_head) * V + TILE * box + threadIdx.x % 4 * 2;
#pragma unroll
  for (int p = 0; p < 16; ++p)
    if (first_head + query_row(p % 2) < HEADS)
      *(unsigned*)(out + query_row(p % 2) * V + p / 2 * 8) = sums.pair(p, inverses);
}

// For a list that comes without lengths: past each row's last slot that is no hole. It is the window's if `is_window`.
extern "C" __global__ void __launch_bounds__(256)
    hal_sparse_mla_decode_lengths_sm90(LIST_TENSORS, int* found, LIST_SCALARS, int is_window) {
  const Lists lists = GIVEN_LISTS;
  pdl_wait_then_release();
  found[blockIdx.x] = is_window ? lists.window.end(blockIdx.x) : lists.compressed.end(blockIdx.x);
}
