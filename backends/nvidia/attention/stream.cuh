// Streams tiles of keys through shared memory, for a block of four warpgroups. One plans: it knows the op, runs ahead,
// and writes down where each tile's keys are. One loads them. The two of attend.cuh use them.
//
// There is room for only two tiles, so each is handed over and back in halves: the first 256 columns, and the rest.
//
// Defined before it is included: BOXES (of 64 columns, in a key), IS_PACKED, and PREFETCHES (keys into L2).

#pragma once
#include "tile.cuh"
#include "unpack.cuh"

constexpr int PLANS = 4, ROW_BYTES = BOXES * STEP_BYTES, STORED_BYTES = IS_PACKED ? 576 : ROW_BYTES;

// Up to 64 query rows, over a run of tiles.
struct Item {
  Half* out;
  float2* softmaxes;  // Null unless the result is partial.
  int request, first_row;
};

struct Plan {
  const char* tokens[TILE];  // Null for a hole.
  int to_scales[IS_PACKED ? TILE : 2];
  unsigned long long is_key;
  Item item;
  int detail;  // The shift of a packed tile's exponents. Where queries differ, the keys that the first one sees.
  bool exists, is_first, is_last;
};

// Tile n of a block has plan n % PLANS and stage n % 2.
struct Stream {
  Box queries[BOXES], keys[2][BOXES];
  StoredWeights handed;
  Uint4 staged[IS_PACKED ? 8 : 1][IS_PACKED ? 128 : 1];
  uint2 staged_scales[2][IS_PACKED ? 128 : 1];
  Plan plans[PLANS];
  Mbarrier planned[PLANS], plan_free[PLANS], full[2][2], empty[2][2], queries_full, queries_free;

  __device__ void init() {
    if (threadIdx.x < 4) {
      planned[threadIdx.x].init(1), plan_free[threadIdx.x].init(8);
      full[threadIdx.x / 2][threadIdx.x % 2].init(4), empty[threadIdx.x / 2][threadIdx.x % 2].init(4);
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

// Each warp goes through all of the block's items, and plans every fourth tile.
struct Planner {
  Stream& stream;
  const TensorMap& query_map;
  unsigned n = 0;

  // `fill(tile, tokens, to_scales)` gives keys `lane` and `32 + lane` of a tile, and returns the plan's `detail`.
  template <typename Fill>
  __device__ void add(const Item& item, const char* queries, int rows, int first, int end, Fill fill) {
    const int warp = threadIdx.x / 32 % PLANS, lane = threadIdx.x % 32;
    if (n == 0 && threadIdx.x % 128 == 96) stream.load_queries(query_map, item.request, item.first_row);
    if (n > 0 && warp == n % PLANS && lane == 0) prefetch_l2(queries, rows * ROW_BYTES);
    for (int tile = first + (warp - n) % PLANS; tile < end; tile += PLANS) {
      const char* tokens[2];
      int to_scales[2];
      const int detail = fill(tile, tokens, to_scales);
      const unsigned own = n + tile - first;
      Plan& plan = vacant(own);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        plan.tokens[32 * i + lane] = tokens[i];
        if (IS_PACKED) plan.to_scales[32 * i + lane] = to_scales[i];
      }
      const unsigned long long later_keys = __ballot_sync(ALL_LANES, tokens[1] != nullptr);
      plan.is_key = later_keys << 32 | __ballot_sync(ALL_LANES, tokens[0] != nullptr);
      plan.item = item, plan.detail = detail;
      plan.exists = true, plan.is_first = tile == first, plan.is_last = tile == end - 1;
      stream.planned[warp].arrive_as_warp();

#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (PREFETCHES && own > 0 && tokens[i]) {
          prefetch_l2(tokens[i], STORED_BYTES);
          if (IS_PACKED) prefetch_l2(tokens[i] + to_scales[i]);
        }
    }
    n += end - first;
  }
  __device__ void finish() {
    if (n % PLANS != threadIdx.x / 32 % PLANS) return;
    Plan& plan = vacant(n);
    plan.tokens[threadIdx.x % 32] = plan.tokens[32 + threadIdx.x % 32] = nullptr, plan.exists = false;
    stream.planned[n % PLANS].arrive_as_warp();
  }
  __device__ Plan& vacant(unsigned own) {
    stream.plan_free[own % PLANS].wait(own / PLANS % 2 ^ 1);
    return stream.plans[own % PLANS];
  }
};

// 16-bit columns. A warp has 16 tokens. The barrier is held until they are there.
template <int FIRST, int END>
__device__ inline void copy_boxes(const Plan& plan, Box* boxes, Mbarrier& full) {
  const int first_token = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 8, vector = threadIdx.x % 8;
  const char* tokens[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) tokens[i] = plan.tokens[first_token + 4 * i];
#pragma unroll
  for (int i = 0; i < 4; ++i)
#pragma unroll
    for (int box = FIRST; box < END; ++box)
      copy_or_clear(boxes->address(first_token + 4 * i, vector) + box * BOX_BYTES, tokens[i],
                    box * STEP_BYTES + 16 * vector);
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(smem_address(&full)) : "memory");
}

// The next packed tile, as it is stored. A thread has 16 values of each group, of the two tokens that `query_row`
// names. The second half waits in registers. The first waits in shared memory: to wait for one load into a register is
// to wait for all.
struct PackedTile {
  static constexpr int LATER = PACKED_GROUPS - 4;
  Stream& stream;
  Uint4 later[2][LATER + 2] = {};
  unsigned later_scales[2];

  __device__ void fetch(const Plan& plan, int half) {
    const int thread = threadIdx.x % 128, offset = thread % 4 * 16;
    const char* tokens[] = {plan.tokens[query_row(0)], plan.tokens[query_row(1)]};
    const int to_scales[] = {plan.to_scales[query_row(0)], plan.to_scales[query_row(1)]};
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (half == 0) {
        asm volatile(
            "cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(smem_address(&stream.staged_scales[i][thread])),
            "l"(tokens[i] + to_scales[i]), "r"(tokens[i] ? 8 : 0)
            : "memory");
#pragma unroll
        for (int group = 0; group < 4; ++group)
          copy_or_clear(smem_address(&stream.staged[4 * i + group][thread]), tokens[i], 64 * group + offset);
      } else {
        later[i][LATER] = later[i][LATER + 1] = {};
#pragma unroll
        for (int part = 0; part < LATER + 2; ++part)
          load_unless_hole(later[i][part], tokens[i], 64 * (4 + part) + offset);
      }
  }
  // `stored(k)` is group k % GROUPS of token k / GROUPS.
  template <int GROUPS, typename Stored>
  __device__ static void unpack(Stored stored, const unsigned (&scales)[2], int shift, const Box* boxes) {
    const unsigned start = boxes->address(query_row(0), threadIdx.x % 4 * 2);
    auto offset = [](int k) { return k / GROUPS * 8 * STEP_BYTES + k % GROUPS * BOX_BYTES; };
    auto exponent = [&](int k) {
      return (int)__byte_perm(k < GROUPS ? scales[0] : scales[1], 0, 0x4440 + k % GROUPS) + shift;
    };
    Uint4 ahead[3] = {stored(0), stored(1)};
    int largest = 0;
#pragma unroll
    for (int k = 0; k < 2 * GROUPS; ++k) {
      if (k + 2 < 2 * GROUPS) ahead[(k + 2) % 3] = stored(k + 2);
      store_unpacked(start, offset(k), ahead[k % 3], exponent(k)), largest = max(largest, exponent(k));
    }
#pragma unroll 1
    for (int k = 0; k < 2 * GROUPS && largest > LARGEST_EXPONENT; ++k) settle_unpacked(start + offset(k), exponent(k));
  }
  __device__ void unpack_first(int shift, const Box* boxes) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    unsigned scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint2 both = stream.staged_scales[i][threadIdx.x % 128];
      scales[i] = both.x, later_scales[i] = both.y;
    }
    unpack<4>([&](int k) { return stream.staged[k][threadIdx.x % 128]; }, scales, shift, boxes);
  }
  __device__ void unpack_second(int shift, const Box* boxes) const {
#pragma unroll
    for (int k = 0; k < 4; ++k)
      store_shared(boxes[PACKED_GROUPS].address(query_row(k / 2), k % 2 * 4 + threadIdx.x % 4),
                   later[k / 2][LATER + k % 2]);
    unpack<LATER>([&](int k) { return later[k / LATER][k % LATER]; }, later_scales, shift, boxes + 4);
  }
};

__device__ inline void load_tiles(Stream& stream, const TensorMap& query_map) {
  PackedTile packed = {stream};
  const Plan* plan = &stream.await_plan(0);
  if constexpr (IS_PACKED) packed.fetch(*plan, 0), packed.fetch(*plan, 1);
  for (unsigned n = 0, items = 0; plan->exists; ++n) {
    Box* boxes = stream.keys[n % 2];
    Mbarrier(&full)[2] = stream.full[n % 2];
    if (n > 0 && plan->is_first) {
      const int request = uniform(plan->item.request), first_row = uniform(plan->item.first_row);
      if (threadIdx.x % 128 == 0)
        stream.queries_free.wait(items % 2), stream.load_queries(query_map, request, first_row);
      __syncwarp(), ++items;
    }
    stream.await_room(n, 0);
    if constexpr (IS_PACKED)
      packed.unpack_first(plan->detail, boxes);
    else
      copy_boxes<0, 4>(*plan, boxes, full[0]);
    full[0].arrive_as_warp();
    const Plan& next = stream.await_plan(n + 1);
    if constexpr (IS_PACKED) packed.fetch(next, 0);

    stream.await_room(n, 1);
    if constexpr (IS_PACKED)
      packed.unpack_second(plan->detail, boxes);
    else
      copy_boxes<4, BOXES>(*plan, boxes, full[1]);
    full[1].arrive_as_warp();
    if constexpr (IS_PACKED) packed.fetch(next, 1);
    plan = &next;
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}
