// Feeds stream.cuh from packed caches. Unpacking is more than one warpgroup can keep up with, so both that do not
// attend load, and none plans: each warp finds, fetches and unpacks eight tokens of every tile. Four threads share one.
//
// While tile n is unpacked, tile n + 1 is on its way into registers, n + 2 into L2, and the slots of n + 3 are read.

#pragma once
#include "items.cuh"

__device__ inline int own_place() { return threadIdx.x % 256 / 4; }

// A thread's 16 values of each group of a token, as they are stored.
struct StoredToken {
  Uint4 vectors[PACKED_GROUPS];
  unsigned scales[2];  // A half's four bytes, or one of its two f32.

  __device__ void fetch(const Stream& stream, unsigned n, int half, unsigned zero) {
    const char* values = stream.tokens[n % 2 + zero][own_place()];
    const int to_scale =
        HAS_TAIL ? V + 8 * half + threadIdx.x % 2 * 4 : stream.to_scales[n % 2][own_place()] + 4 * half;
#pragma unroll
    for (int i = 4 * half; i < (half ? PACKED_GROUPS : 4); ++i) {
      vectors[i] = {}, load_unless_hole(vectors[i], values, 64 * i + threadIdx.x % 4 * 16);
    }
    scales[half] = 0;
    load_if(values != nullptr, scales[half], values + to_scale);
  }
  // To wait for one load into a register is to wait for all, so a half is fetched only once the other has arrived.
  // This is 0, but the compiler cannot tell, so what needs it stays behind the wait.
  __device__ unsigned zero_after(int half) const {
    unsigned word = scales[half];
#pragma unroll
    for (int i = 4 * half; i < (half ? PACKED_GROUPS : 4); ++i) word ^= vectors[i].pair[0];
    return __shfl_sync(ALL_LANES, word, threadIdx.x) ^ word;
  }
  __device__ void unpack(int half, int shift, const Box* boxes) const {
    const unsigned start = boxes->address(own_place(), threadIdx.x % 4 * 2);
    const int groups = half ? PACKED_GROUPS - 4 : 4;
    auto exponent = [&](int i) {
      const unsigned own = scales[half];
      return exponent_of(HAS_TAIL ? __shfl_sync(ALL_LANES, own, i / 2, 2) : __byte_perm(own, 0, 0x4440 + i), shift);
    };
    int largest = 0, latest;
#pragma unroll
    for (int i = 0; i < groups; ++i) {
      if (!HAS_TAIL || i % 2 == 0) latest = exponent(i), largest = max(largest, latest);
      store_unpacked(start, (4 * half + i) * BOX_BYTES, vectors[4 * half + i], latest);
    }
    if (!__any_sync(ALL_LANES, largest > LARGEST_EXPONENT)) return;
#pragma unroll 1
    for (int i = 0; i < groups; ++i) settle_unpacked(start + (4 * half + i) * BOX_BYTES, exponent(i));
  }
};

// These columns have no registers to wait in. The barrier is held until they are there.
__device__ inline void copy_rotary(const char* token, const Box* boxes, Mbarrier& full) {
  const unsigned start = boxes->address(own_place(), threadIdx.x % 4 * 2);
  const int offset = ROTARY_START + threadIdx.x % 4 * 32;
  copy_or_clear(start + PACKED_GROUPS * BOX_BYTES, token, offset);
  copy_or_clear((start ^ 16) + PACKED_GROUPS * BOX_BYTES, token, offset + 16);
  hold_for_copies(full);
}

// Where a warp is in the block's items. It is kept in shared memory, since the keys take the registers.
struct Cursor {
  Share share;
  int tile;
};
static_assert(sizeof(Cursor) == sizeof(Stream::cursors[0]));

template <typename Items>
struct Walker {
  Stream& stream;
  const Items& items;
  Slot slot;

  __device__ Cursor& cursor() const { return (Cursor&)stream.cursors[own_place() / 8]; }
  __device__ void read_slot(unsigned zero = 0) {
    slot = items.tiles(cursor().share).slot(cursor().tile + zero, own_place());
  }
  __device__ void enter(const Share& share) {
    cursor() = {share, share.first};
    const int later_row = share.row + gridDim.x / ROW_BLOCKS;
    if (!share.exists()) return;
    if (later_row < items.rows) items.lists.prefetch(later_row, threadIdx.x % 256);
    if (threadIdx.x % 256 == 32) prefetch_l2(items.queries(share), share.heads() * ROW_BYTES);
  }
  // Adds this warp's part to the plan of tile n, and moves on. Tile n - PLANS must have been released.
  __device__ void plan(unsigned n) {
    Plan& plan = stream.plans[n % PLANS];
    const auto [share, tile] = cursor();
    const RowTiles<TILE> tiles = items.tiles(share);
    const Token token = tiles.token(tile, own_place(), slot);
    const unsigned keys = __ballot_sync(ALL_LANES, __shfl_sync(ALL_LANES, token.is_key, threadIdx.x * 4));
    stream.tokens[n % 2][own_place()] = token.values_or(nullptr);
    if (!HAS_TAIL) stream.to_scales[n % 2][own_place()] = token.to_scales;
    ((unsigned char*)&plan.is_key)[own_place() / 8] = keys;
    if (own_place() / 8 == 7) {
      plan.item = items.item(share), plan.detail = tiles.shift(tile);
      plan.exists = share.exists(), plan.is_first = tile == share.first, plan.is_last = tile == share.end - 1;
    }
    stream.planned[n % PLANS].arrive_as_warp();
    if (token.is_key) {
      prefetch_l2(token.values + threadIdx.x % 4 * 128);
      prefetch_l2(token.values + (threadIdx.x % 2 ? PACKED_BYTES - 1 : 512));
      if (!HAS_TAIL) prefetch_l2(token.values + token.to_scales);
    }
    if (tile + 1 < share.end)
      cursor().tile = tile + 1;
    else if (share.exists())
      enter(items.after(share));
  }
};

template <typename Items>
__device__ inline void unpack_tiles(Stream& stream, const TensorMap& query_map, const Items& items) {
  Walker<Items> walker = {stream, items};
  const Share first = items.share(blockIdx.x);
  walker.cursor() = {first, first.first}, walker.read_slot();
  if (first.exists() && threadIdx.x % 256 == 0) stream.load_queries(query_map, first.row, first.first_head());
  __syncwarp();
  StoredToken stored;
#pragma unroll 1
  for (int n = 0; n < 2; ++n) walker.plan(n), walker.read_slot();
  stored.fetch(stream, 0, 0, 0), stored.fetch(stream, 0, 1, stored.zero_after(0));
  for (unsigned n = 0, started = 0; uniform(stream.await_plan(n).exists); ++n) {
    const Plan& plan = stream.plans[n % PLANS];
    Box* boxes = stream.keys[n % 2];
    Mbarrier(&full)[2] = stream.full[n % 2];
    if (n > 0 && own_place() < 8 && plan.is_first) stream.replace_queries(query_map, plan.item, started++);
    stream.await_room(n, 0);
    stored.unpack(0, plan.detail, boxes), full[0].arrive_as_warp();
    const char* token = stream.tokens[n % 2][own_place()];
    if (HAS_TAIL) copy_rotary(token, boxes, full[1]);  // No value lies in its box.
    walker.plan(n + 2);
    const unsigned zero = stored.zero_after(1);
    walker.read_slot(zero), stored.fetch(stream, n + 1, 0, zero);
    stream.await_room(n, 1);
    if (!HAS_TAIL) copy_rotary(token, boxes, full[1]);
    stored.unpack(1, plan.detail, boxes), full[1].arrive_as_warp();
    stored.fetch(stream, n + 1, 1, stored.zero_after(0));
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}
