// Streams tiles of keys through shared memory, for a block of four warpgroups. One plans: it knows the op, runs ahead,
// and writes down where each tile's keys are. One loads them. The two of attend.cuh use them. For packed keys,
// packed_stream.cuh takes the place of the first two.
//
// There is room for only two tiles, so each is handed over and back in halves: the first 256 columns, and the rest.
//
// Defined before it is included: what unpack.cuh needs, and PREFETCHES (keys into L2).

#pragma once
#include "tile.cuh"
#include "unpack.cuh"

constexpr int VALUE_BOXES = V / 64, BOXES = VALUE_BOXES + HAS_TAIL, ROW_BYTES = BOXES * STEP_BYTES;
constexpr int PLANS = IS_PACKED ? 8 : 4, LOADING_WARPS = IS_PACKED ? 8 : 4;

// Up to 64 query rows, over a run of tiles.
struct Item {
  Half* out;
  float2* softmaxes;  // Null unless the result is partial.
  int request, first_row;
};

struct Plan {
  unsigned long long is_key;
  Item item;
  int detail;  // The shift of a packed tile's exponents. Where queries differ, the keys that the first one sees.
  bool exists, is_first, is_last;
};

// Tile n of a block has plan n % PLANS and stage n % 2.
struct Stream {
  Box queries[BOXES], keys[2][BOXES];
  StoredWeights handed;
  Plan plans[PLANS];
  const char* tokens[IS_PACKED ? 2 : PLANS][TILE];  // Null for a hole.
  int to_scales[2][IS_PACKED ? TILE : 1];
  Uint4 cursors[LOADING_WARPS][3];  // These two are for packed_stream.cuh.
  Mbarrier planned[PLANS], plan_free[PLANS], full[2][2], empty[2][2], queries_full, queries_free;

  __device__ void init() {
    const int warp = threadIdx.x / 32;
    if (threadIdx.x % 32 == 0) {
      if (warp < PLANS) planned[warp].init(IS_PACKED ? LOADING_WARPS : 1), plan_free[warp].init(8);
      if (warp >= 12) full[warp / 2 % 2][warp % 2].init(LOADING_WARPS), empty[warp / 2 % 2][warp % 2].init(4);
      if (warp == 8) queries_full.init(1), queries_free.init(8);
    }
    __syncthreads();
  }
  __device__ const Plan& await_plan(unsigned n) {
    planned[n % PLANS].wait(n / PLANS % 2);
    return plans[n % PLANS];
  }
  __device__ void await_room(unsigned n, int half) { empty[n % 2][half].wait(n / 2 % 2 ^ 1); }
  __device__ void load_queries(const TensorMap& map, int request, int first_row) {
    queries_full.arrive_expect_tx(BOXES * BOX_BYTES);
#pragma unroll
    for (int box = 0; box < BOXES; ++box) tma_load(queries + box, map, box, first_row, request, queries_full);
  }
  // For a warp, once the block's item number `earlier` has been scored.
  __device__ void replace_queries(const TensorMap& map, const Item& item, unsigned earlier) {
    const int request = uniform(item.request), first_row = uniform(item.first_row);
    if (threadIdx.x % 32 == 0) queries_free.wait(earlier % 2), load_queries(map, request, first_row);
    __syncwarp();
  }
};
static_assert(sizeof(Stream) <= 227 * 1024);

__device__ inline void prefetch_l2(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// Each warp goes through all of the block's items, and plans every fourth tile.
struct Planner {
  Stream& stream;
  const TensorMap& query_map;
  unsigned n = 0;

  // `fill(tile, tokens)` gives keys `lane` and `32 + lane` of a tile, and returns the plan's `detail`.
  template <typename Fill>
  __device__ void add(const Item& item, const char* queries, int rows, int first, int end, Fill fill) {
    const int warp = threadIdx.x / 32 % PLANS, lane = threadIdx.x % 32;
    if (n == 0 && threadIdx.x % 128 == 96) stream.load_queries(query_map, item.request, item.first_row);
    if (n > 0 && warp == n % PLANS && lane == 0) prefetch_l2(queries, rows * ROW_BYTES);
    for (int tile = first + (warp - n) % PLANS; tile < end; tile += PLANS) {
      const char* tokens[2];
      const int detail = fill(tile, tokens);
      const unsigned own = n + tile - first;
      Plan& plan = vacant(own);
#pragma unroll
      for (int i = 0; i < 2; ++i) stream.tokens[warp][32 * i + lane] = tokens[i];
      const unsigned long long later_keys = __ballot_sync(ALL_LANES, tokens[1] != nullptr);
      plan.is_key = later_keys << 32 | __ballot_sync(ALL_LANES, tokens[0] != nullptr);
      plan.item = item, plan.detail = detail;
      plan.exists = true, plan.is_first = tile == first, plan.is_last = tile == end - 1;
      stream.planned[warp].arrive_as_warp();

#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (PREFETCHES && own > 0 && tokens[i]) prefetch_l2(tokens[i], ROW_BYTES);
    }
    n += end - first;
  }
  __device__ void finish() {
    if (n % PLANS != threadIdx.x / 32 % PLANS) return;
    vacant(n).exists = false;
    stream.planned[n % PLANS].arrive_as_warp();
  }
  __device__ Plan& vacant(unsigned own) {
    stream.plan_free[own % PLANS].wait(own / PLANS % 2 ^ 1);
    return stream.plans[own % PLANS];
  }
};

// Until this thread's `cp.async` have arrived.
__device__ inline void hold_for_copies(Mbarrier& full) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(smem_address(&full)) : "memory");
}

// A warp has 16 tokens.
template <int FIRST, int END>
__device__ inline void copy_boxes(const char* const* listed, Box* boxes, Mbarrier& full) {
  const int first_token = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 8, vector = threadIdx.x % 8;
  const char* tokens[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) tokens[i] = listed[first_token + 4 * i];
#pragma unroll
  for (int i = 0; i < 4; ++i)
#pragma unroll
    for (int box = FIRST; box < END; ++box)
      copy_or_clear(boxes->address(first_token + 4 * i, vector) + box * BOX_BYTES, tokens[i],
                    box * STEP_BYTES + 16 * vector);
  hold_for_copies(full), full.arrive_as_warp();
}

__device__ inline void load_tiles(Stream& stream, const TensorMap& query_map) {
  for (unsigned n = 0, started = 0; stream.await_plan(n).exists; ++n) {
    const Plan& plan = stream.plans[n % PLANS];
    if (n > 0 && threadIdx.x % 128 < 32 && plan.is_first) stream.replace_queries(query_map, plan.item, started++);
    stream.await_room(n, 0), copy_boxes<0, 4>(stream.tokens[n % PLANS], stream.keys[n % 2], stream.full[n % 2][0]);
    stream.await_room(n, 1), copy_boxes<4, BOXES>(stream.tokens[n % PLANS], stream.keys[n % 2], stream.full[n % 2][1]);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}
