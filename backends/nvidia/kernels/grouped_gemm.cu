// grouped_gemm and gemm_fp8_block on Hopper. Groups need no padding, and a row's bits depend on no other row.
//
// A block stays on its core and takes tiles of 128 rows by 256 columns. One warp finds them and feeds a ring in
// shared memory. Two warpgroups multiply 128 columns each, by one or by both halves of the rows.
//
// Defined by the caller: N, K_BYTES, IS_SCALED (fp8 with block scales), IS_FP16, MOST_GROUPS and SHARED_BYTES.

#include "common.cuh"
#include "ring.cuh"

constexpr int HALF_ROWS = 64, TILE_ROWS = 128, TILE_COLUMNS = 256, STEP_BYTES = 128, STAGES = 4, WARPS = 8;
constexpr int STEPS = (K_BYTES + STEP_BYTES - 1) / STEP_BYTES, SCALE_ROWS = (N + 127) / 128;
constexpr int COLUMN_TILES = (N + TILE_COLUMNS - 1) / TILE_COLUMNS;
constexpr int BAND = 16;  // Tiles of rows that go through a weight together, while it is in the L2 cache.

struct __align__(64) TensorMap {
  char opaque[128];
};
struct __align__(16) Tile {
  int first_row, rows, first_column, group;  // No rows: there are no more tiles.
};

struct __align__(1024) Shared {
  char a[STAGES][2][HALF_ROWS * STEP_BYTES], b[STAGES][2][128 * STEP_BYTES];
  Eight results[WARPS][16][8];
  float a_scales[STAGES][TILE_ROWS], b_scales[STAGES][2];
  Tile tiles[STAGES];
  int offsets[MOST_GROUPS + 1];
  Barrier filled[STAGES], emptied[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

template <typename Visit>
__device__ void for_each_tile_of_this_block(const int* offsets, int groups, Visit visit) {
  for (int first_group = 0, index = blockIdx.x, before = 0; first_group < groups; first_group += 32) {
    const int group = first_group + threadIdx.x % 32;
    const int start = offsets[min(group, groups)], size = max(offsets[min(group + 1, groups)] - start, 0);
    const int count = (size + TILE_ROWS - 1) / TILE_ROWS, end = before + running_sum(count);
    for (unsigned later; (later = __ballot_sync(ALL_LANES, index / COLUMN_TILES < end)); index += gridDim.x) {
      const int owner = __ffs(later) - 1, place = index - __shfl_sync(ALL_LANES, end - count, owner) * COLUMN_TILES;
      const int above = place / (BAND * COLUMN_TILES) * BAND, in_band = place % (BAND * COLUMN_TILES);
      const int height = min(BAND, __shfl_sync(ALL_LANES, count, owner) - above);
      const int row = (above + in_band % height) * TILE_ROWS;
      visit(Tile{__shfl_sync(ALL_LANES, start, owner) + row, min(__shfl_sync(ALL_LANES, size, owner) - row, TILE_ROWS),
                 in_band / height * TILE_COLUMNS, first_group + owner});
    }
    before = __shfl_sync(ALL_LANES, end, 31);
  }
}

__device__ void copy_box(void* to, const TensorMap& map, int byte, int row, int group, Barrier& filled) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(shared_address(to)),
      "l"(&map), "r"(byte), "r"(row), "r"(group), "r"(shared_address(&filled))
      : "memory");
}
__device__ void copy_scale(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
__device__ void arrive_with_scales(Barrier& filled) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&filled)) : "memory");
}

__device__ void produce(Shared& shared, const TensorMap& a, const TensorMap& b, const float* a_scale,
                        const float* b_scale, int groups) {
  const int lane = threadIdx.x % 32;
  Ring<STAGES> ring;
  for_each_tile_of_this_block(shared.offsets, groups, [&](const Tile& tile) {
    const int halves = tile.rows > HALF_ROWS ? 2 : 1;
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step, ring.advance()) {
      Barrier& filled = shared.filled[ring.stage];
      shared.emptied[ring.stage].await(ring.parity ^ 1);
      if (lane == 0) {
        shared.tiles[ring.stage] = tile;
        filled.expect(sizeof(shared.b[0]) + halves * sizeof(shared.a[0][0]));
        copy_box(shared.b[ring.stage], b, step * STEP_BYTES, tile.first_column, tile.group, filled);
        for (int half = 0; half < halves; ++half)
          copy_box(shared.a[ring.stage][half], a, step * STEP_BYTES, tile.first_row + half * HALF_ROWS, 0, filled);
      }
      if (IS_SCALED) {
#pragma unroll
        for (int above = 0; above < TILE_ROWS; above += 32)
          if (const int row = above + lane; row < tile.rows)
          copy_scale(&shared.a_scales[ring.stage][row], a_scale + ((long long)tile.first_row + row) * STEPS + step);
        const long long block =
            (long long)tile.group * SCALE_ROWS + min(tile.first_column / 128 + lane, SCALE_ROWS - 1);
        if (lane < 2) copy_scale(&shared.b_scales[ring.stage][lane], b_scale + block * STEPS + step);
        arrive_with_scales(filled);
      }
      __syncwarp();
    }
  });
  shared.emptied[ring.stage].await(ring.parity ^ 1);
  if (lane == 0) shared.tiles[ring.stage] = {}, shared.filled[ring.stage].arrive();
  if (IS_SCALED) shared.filled[ring.stage].arrive();
}

// 64 rows by 128 columns. A lane holds, for each 8 columns, two neighbours in row lane / 4 and two 8 rows below.
struct Sums {
  float at[64];

#define EIGHT(i)                                                                                                     \
  "+f"(at[i]), "+f"(at[i + 1]), "+f"(at[i + 2]), "+f"(at[i + 3]), "+f"(at[i + 4]), "+f"(at[i + 5]), "+f"(at[i + 6]), \
      "+f"(at[i + 7])
#define EVERY_SUM EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24), EIGHT(32), EIGHT(40), EIGHT(48), EIGHT(56)
#define TEN(tens)                                                                                           \
  "%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens \
  "8,%" #tens "9,"
#define OPERANDS " {" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63}, %64, %65, adds, 1, 1"
#if IS_SCALED
#define MULTIPLY "m64n128k32.f32.e4m3.e4m3" OPERANDS
#else
#define MULTIPLY "m64n128k16.f32." HALF_TYPE "." HALF_TYPE OPERANDS ", 0, 0"
#endif

  // Starts one step's product, of tiles that were copied with the 128-byte swizzle.
  __device__ void start(const char* a, const char* b, bool adds) {
    auto describe = [](const char* tile) { return 0x4000004000000000ull | (shared_address(tile) & 0x3ffff) >> 4; };
#pragma unroll
    for (int part = 0; part < 4; ++part)
      asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0; wgmma.mma_async.sync.aligned." MULTIPLY "; }"
                   : EVERY_SUM
                   : "l"(describe(a) + 2 * part), "l"(describe(b) + 2 * part), "r"((int)(adds || part > 0)));
  }
  // Keeps the compiler from moving a use of the sums across this point.
  __device__ void pin() { asm volatile("" : EVERY_SUM::"memory"); }
};

__device__ void before_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ void after_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LEFT_RUNNING>
__device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT_RUNNING) : "memory");
}

// Through shared memory, so that each row leaves in runs of 128 bytes.
__device__ void store(const Sums& sums, Eight (&staged)[16][8], Half* out, int rows, int columns) {
  const int lane = threadIdx.x % 32;
  if (rows <= 0) return;
#pragma unroll
  for (int first = 0; first < 128; first += 64) {
#pragma unroll
    for (int vector = 0; vector < 8; vector += 2) {
      const float* at = sums.at + first / 2 + 4 * vector;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                       shared_address(&staged[lane % 16][(vector + lane / 16) ^ lane % 8])),
                   "r"(pack(at[0], at[1])), "r"(pack(at[2], at[3])), "r"(pack(at[4], at[5])), "r"(pack(at[6], at[7]))
                   : "memory");
    }
    __syncwarp();
#pragma unroll
    for (int above = 0; above < 16; above += 4) {
      const int row = above + lane / 8, column = first + lane % 8 * 8;
      if (row < rows && column < columns) *(Eight*)(out + row * N + column) = staged[row][lane % 8 ^ row % 8];
    }
    __syncwarp();
  }
}

template <int HALVES>
__device__ void consume(Shared& shared, Ring<STAGES>& ring, const Tile& tile, Half* out) {
  const int warp = threadIdx.x / 32, side = __shfl_sync(ALL_LANES, warp / 4, 0), lane = threadIdx.x % 32;
  const int first_row = warp % 4 * 16;
  auto release = [&](int stage) {
    if (lane == 0) shared.emptied[stage].arrive();
  };
  Sums totals[HALVES] = {}, products;
  int previous = 0;
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step, previous = ring.stage, ring.advance()) {
    shared.filled[ring.stage].await(ring.parity);
    const char* b = shared.b[ring.stage][side];
    if (!IS_SCALED) before_products();
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      if (!IS_SCALED) {
        totals[half].start(shared.a[ring.stage][half], b, true);
        continue;
      }
      // The other warpgroup keeps the matrix units busy while this one applies the scales.
      products.pin();
      before_products();
      products.start(shared.a[ring.stage][half], b, false);
      after_products();
      const float* a_scales = &shared.a_scales[ring.stage][half * HALF_ROWS + first_row + lane / 4];
      const float b_scale = shared.b_scales[ring.stage][side],
                  scales[] = {a_scales[0] * b_scale, a_scales[8] * b_scale};
      await_products<0>();
      products.pin();
      if (half == HALVES - 1) release(ring.stage);
#pragma unroll
      for (int i = 0; i < 64; ++i) totals[half].at[i] = fmaf(products.at[i], scales[i / 2 % 2], totals[half].at[i]);
    }
    if (!IS_SCALED) {
      after_products();
      await_products<1>();
      if (step > 0) release(previous);
    }
  }
  if (!IS_SCALED) await_products<0>(), release(previous);
  const int first_column = tile.first_column + 128 * side;
#pragma unroll
  for (int half = 0; half < HALVES; ++half) {
    const int row = half * HALF_ROWS + first_row;
    totals[half].pin();
    store(totals[half], shared.results[warp], out + ((long long)tile.first_row + row) * N + first_column,
          tile.rows - row, N - first_column);
  }
}

__device__ void clear_rows(Half* out, long long first, long long end, int thread, int threads) {
  for (long long at = first * (N / 8) + thread; at < end * (N / 8); at += threads) ((Eight*)out)[at] = {};
}

// Without offsets, all rows are one group.
extern "C" __global__ void __launch_bounds__(384, 1)
    multiply(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const float* a_scale,
             const float* b_scale, const void* offsets, Half* out, int rows, int groups, int has_wide_offsets) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x < STAGES) {
    shared.filled[threadIdx.x].init(1 + 32 * IS_SCALED);
    shared.emptied[threadIdx.x].init(WARPS);
    asm volatile("prefetch.tensormap [%0];" ::"l"(threadIdx.x % 2 ? &a : &b) : "memory");
  }
  wait_then_release();
  for (int index = threadIdx.x; index <= groups; index += blockDim.x) {
    long long offset = (long long)index * rows;
    if (offsets) offset = has_wide_offsets ? ((const long long*)offsets)[index] : ((const int*)offsets)[index];
    shared.offsets[index] = min(max(offset, 0ll), (long long)rows);
  }
  __syncthreads();

  if (threadIdx.x < 32 * WARPS) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    for (Ring<STAGES> ring;;) {
      shared.filled[ring.stage].await(ring.parity);
      const Tile tile = shared.tiles[ring.stage];
      if (tile.rows == 0) break;
      tile.rows > HALF_ROWS ? consume<2>(shared, ring, tile, out) : consume<1>(shared, ring, tile, out);
    }
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    const int spare = threadIdx.x - 32 * (WARPS + 1);
    if (spare < 0) {
      produce(shared, a, b, a_scale, b_scale, groups);
    } else {
      clear_rows(out, 0, shared.offsets[0], blockIdx.x * 96 + spare, gridDim.x * 96);
      clear_rows(out, shared.offsets[groups], rows, blockIdx.x * 96 + spare, gridDim.x * 96);
    }
  }
}
