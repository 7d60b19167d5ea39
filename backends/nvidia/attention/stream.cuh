// Streams tiles of keys through shared memory, for a block of 16 warps. One plans: it knows the op, runs ahead, and
// writes down where each tile's keys are. Seven load them. The two warpgroups of attend.cuh use them.
//
// There is room for only two tiles, so each is handed over and back in halves: the first 256 columns, and the rest.
//
// Defined before it is included: BOXES (of 64 columns, in a key), IS_PACKED, and PREFETCHES (keys into L2).

#pragma once
#include "tile.cuh"
#include "token.cuh"
#include "unpack.cuh"

constexpr int PLANS = 4, ROW_BYTES = BOXES * STEP_BYTES;
constexpr int LOADERS = PACKED_GROUPS, FIRST_LOADERS = 4;  // Warps; and those of the first half.

// Up to 64 query rows, over a run of tiles.
struct Item {
  Half* out;
  float2* softmaxes;  // Null unless the result is partial.
  int request, first_row;
};

struct Plan {
  const char* tokens[TILE];                       // Null for a hole.
  unsigned char scales[IS_PACKED ? TILE : 1][8];  // They arrive later than the rest.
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
  Mbarrier planned[PLANS], has_scales[PLANS], plan_free[PLANS], full[2][2], empty[2][2], queries_full, queries_free;

  __device__ void init() {
    if (threadIdx.x < 4) {
      planned[threadIdx.x].init(1), has_scales[threadIdx.x].init(32), plan_free[threadIdx.x].init(8);
      full[threadIdx.x / 2][threadIdx.x % 2].init(threadIdx.x % 2 ? LOADERS - FIRST_LOADERS : FIRST_LOADERS);
      empty[threadIdx.x / 2][threadIdx.x % 2].init(4);
    }
    if (threadIdx.x == 32) queries_full.init(1), queries_free.init(8);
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
};
static_assert(sizeof(Stream) <= 227 * 1024);

__device__ inline void prefetch_l2(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

struct Planner {
  Stream& stream;
  const TensorMap& query_map;
  unsigned n = 0;

  // `read(tile, place)` starts to read what says where a key is, and `locate(tile, place, that)` makes a `Token` of it.
  template <typename Read, typename Locate, typename Detail>
  __device__ void add(const Item& item, const char* queries, int rows, int first, int end, Read read, Locate locate,
                      Detail detail) {
    const int lane = threadIdx.x % 32;
    decltype(read(0, 0)) entries[] = {read(first, lane), read(first, 32 + lane)};
    if (lane == 0)
      n == 0 ? stream.load_queries(query_map, item.request, item.first_row) : prefetch_l2(queries, rows * ROW_BYTES);
    __syncwarp();
#pragma unroll 1
    for (int tile = first; tile < end; ++tile, ++n) {
      const Token tokens[] = {locate(tile, lane, entries[0]), locate(tile, 32 + lane, entries[1])};
      entries[0] = read(tile + 1, lane), entries[1] = read(tile + 1, 32 + lane);
      Plan& plan = vacant();
      plan.tokens[lane] = tokens[0].values_or(nullptr), plan.tokens[32 + lane] = tokens[1].values_or(nullptr);
      const unsigned long long later_keys = __ballot_sync(ALL_LANES, tokens[1].is_key);
      plan.is_key = later_keys << 32 | __ballot_sync(ALL_LANES, tokens[0].is_key);
      plan.item = item, plan.detail = detail(tile);
      plan.exists = true, plan.is_first = tile == first, plan.is_last = tile == end - 1;
      stream.planned[n % PLANS].arrive_as_warp();
#pragma unroll
      for (int i = 0; i < 2 && IS_PACKED; ++i)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(smem_address(plan.scales[32 * i + lane])),
                     "l"(tokens[i].values_or(nullptr) + tokens[i].to_scales), "r"(tokens[i].is_key ? 8 : 0)
                     : "memory");
      if (IS_PACKED)
        asm volatile(
            "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(smem_address(&stream.has_scales[n % PLANS]))
            : "memory");
    }
  }
  __device__ void finish() {
    Plan& plan = vacant();
    plan.tokens[threadIdx.x % 32] = plan.tokens[32 + threadIdx.x % 32] = nullptr, plan.exists = false;
    stream.planned[n % PLANS].arrive_as_warp();
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
  __device__ Plan& vacant() {
    stream.plan_free[n % PLANS].wait(n / PLANS % 2 ^ 1);
    return stream.plans[n % PLANS];
  }
};

// COUNT boxes of 16-bit columns, from this offset in each token. The barrier is held until they are there.
template <int COUNT, int WARPS>
__device__ inline void copy_boxes(const Plan& plan, int offset, int warp, Box* boxes, Mbarrier& full) {
  const int vector = threadIdx.x % 8, in_four = threadIdx.x % 32 / 8;
#pragma unroll 1
  for (int first = 8 * warp; first < TILE; first += 8 * WARPS) {
    const char* tokens[] = {plan.tokens[first + in_four], plan.tokens[first + in_four + 4]};
#pragma unroll
    for (int i = 0; i < 2; ++i)
#pragma unroll
      for (int box = 0; box < COUNT; ++box)
        copy_or_clear(boxes->address(in_four + 4 * i, vector) + first * STEP_BYTES + box * BOX_BYTES, tokens[i],
                      offset + box * STEP_BYTES + 16 * vector);
  }
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(smem_address(&full)) : "memory");
}

// A warp's group of the next packed tile, as it is stored. A lane has 16 values of every eighth token.
struct PackedGroup {
  const int group;
  Uint4 stored[TILE / 8] = {};

  __device__ void fetch(const Plan& plan) {
    const char* tokens[TILE / 8];
#pragma unroll
    for (int i = 0; i < TILE / 8; ++i) tokens[i] = plan.tokens[8 * i + threadIdx.x % 32 / 4];
#pragma unroll
    for (int i = 0; i < TILE / 8; ++i)
      stored[i] = {}, load_unless_hole(stored[i], tokens[i], 64 * group + threadIdx.x % 4 * 16);
  }
  __device__ void unpack(const Plan& plan, const Box& box) const {
    const int first = threadIdx.x % 32 / 4, shift = plan.detail;
    const unsigned start = box.address(first, threadIdx.x % 4 * 2);
    auto exponent = [&](int i) { return plan.scales[8 * i + first][group] + shift; };
    int exponents[TILE / 8], largest = 0;
#pragma unroll
    for (int i = 0; i < TILE / 8; ++i) exponents[i] = exponent(i), largest = max(largest, exponents[i]);
#pragma unroll
    for (int i = 0; i < TILE / 8; ++i) store_unpacked(start, i * 8 * STEP_BYTES, stored[i], exponents[i]);
#pragma unroll 1
    for (int i = 0; i < TILE / 8 && largest > LARGEST_EXPONENT; ++i)
      settle_unpacked(start + i * 8 * STEP_BYTES, exponent(i));
  }
};

__device__ inline void load_tiles(Stream& stream, const TensorMap& query_map, int warp) {
  constexpr int LATER_LOADERS = LOADERS - FIRST_LOADERS;
  const int half = warp >= FIRST_LOADERS;
  PackedGroup packed = {warp};
  for (unsigned n = 0, items = 0;; ++n) {
    const Plan& plan = stream.await_plan(n);
    if (!uniform(plan.exists)) break;
    if constexpr (IS_PACKED) packed.fetch(plan);
    if (PREFETCHES && n > 0 && warp < 5) {
      const Plan& next = stream.await_plan(n + 1);
      const char* tokens[] = {next.tokens[threadIdx.x % 32], next.tokens[32 + threadIdx.x % 32]};
      if (tokens[0]) prefetch_l2(tokens[0] + 128 * warp);
      if (tokens[1]) prefetch_l2(tokens[1] + 128 * warp);
    }
    const bool starts_item = warp == 0 && n > 0 && uniform(plan.is_first);
    Box* boxes = stream.keys[n % 2];
    Mbarrier& full = stream.full[n % 2][half];
    if (IS_PACKED) stream.has_scales[n % PLANS].wait(n / PLANS % 2);
    stream.await_room(n, half);
    if constexpr (IS_PACKED) {
      if (half)
        copy_boxes<1, LATER_LOADERS>(plan, 64 * PACKED_GROUPS, warp - FIRST_LOADERS, boxes + PACKED_GROUPS, full);
      packed.unpack(plan, boxes[warp]);
      fence_shared_for_async();
    } else if (half) {
      copy_boxes<BOXES - 4, LATER_LOADERS>(plan, 4 * STEP_BYTES, warp - FIRST_LOADERS, boxes + 4, full);
    } else {
      copy_boxes<4, FIRST_LOADERS>(plan, 0, warp, boxes, full);
    }
    full.arrive_as_warp();
    // The plan stays, since its tile is not scored without these queries.
    if (starts_item) {
      const int request = uniform(plan.item.request), first_row = uniform(plan.item.first_row);
      if (threadIdx.x % 32 == 0)
        stream.queries_free.wait(items % 2), stream.load_queries(query_map, request, first_row);
      __syncwarp(), ++items;
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}
