// linear_fp8 and output_projection for one row, in one launch.
//
// A crew of K / 16 threads takes COLUMNS columns. Each thread has the same 16 places of K in all of them and in the
// row, so the weights go straight to registers, and may do so before the PDL wait. As blocks end, those of the next
// launch take their place and load theirs, which keeps memory busy from one layer into the next.
//
// Both operands become fp16, the row under a power of two for each quad of lanes. As in thin_bf16.cu, the diagonal of
// an MMA's result has the eight quads' dot products.
//
// Defined by the caller: those of activations.cuh; N (of all groups), GROUPS, WEIGHT_STRIDE, IS_E8M0, COLUMNS (a power
// of two that divides N), CREWS, RESIDENT (blocks on an SM) and IS_CONSTANT (the weights may be read before the wait).

#define IS_CONTIGUOUS 1
#include "activations.cuh"
#include "block_scale.cuh"

constexpr int CREW = K / 16, THREADS = (CREWS * CREW + 31) / 32 * 32, QUADS = CREW / 4, PAIRS = COLUMNS / 2;
constexpr int SUM_LANES = 8;  // That add up the quads' sums for a pair.

struct SharedStorage {
  __align__(16) float2 sums[CREWS * PAIRS][QUADS];
  __align__(8) float squares[QUADS];
};

struct Row {
  unsigned pairs[8];
  float scale, squares;  // Of the quad.
};

__device__ inline Row in_fp16(const Activations& input, const Loaded& loaded, const Angles& angles, int step) {
  Row row;
  float values[16], amax = LEAST_AMAX;
  row.squares = input.transform(loaded, angles, step, values);
#pragma unroll
  for (int i = 0; i < 16; i += 2) amax = fmaxf(amax, fmaxf(fabsf(values[i]), fabsf(values[i + 1])));
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    amax = fmaxf(amax, __shfl_xor_sync(ALL_LANES, amax, distance));
    if (GAIN_BITS) row.squares += __shfl_xor_sync(ALL_LANES, row.squares, distance);
  }
  const unsigned scale = (__float_as_uint(amax) & 0x7f800000) - (14 << 23);  // The largest lands in [2^14, 2^15).
  const float inverse = __uint_as_float(0x7f000000 - scale);
  row.scale = __uint_as_float(scale);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(row.pairs[i])
        : "f"(values[2 * i + 1] * inverse), "f"(values[2 * i] * inverse));
  return row;
}

// Four weights of each of two columns, times four values of a row.
__device__ inline void multiply(float (&sums)[4], unsigned upper, unsigned lower, const unsigned* pairs) {
  asm("{ .reg .b16 u0, u1, l0, l1; .reg .b32 a0, a1, a2, a3; mov.b32 {u0, u1}, %4; mov.b32 {l0, l1}, %5;"
      " cvt.rn.f16x2.e4m3x2 a0, u0; cvt.rn.f16x2.e4m3x2 a1, l0; cvt.rn.f16x2.e4m3x2 a2, u1; cvt.rn.f16x2.e4m3x2 a3, l1;"
      " mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {a0,a1,a2,a3}, {%6,%7}, {%0,%1,%2,%3}; }"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper), "r"(lower), "r"(pairs[0]), "r"(pairs[1]));
}

// The crews past the end take the last columns again, and write the same bits.
__device__ inline int first_column(int crew) { return min((blockIdx.x * CREWS + crew) * COLUMNS, N - COLUMNS); }

__device__ inline void add_and_store(const SharedStorage& shared, Half* out, float eps) {
  const int lane = threadIdx.x % SUM_LANES;
#pragma unroll
  for (int first = 0; first < CREWS * PAIRS; first += THREADS / SUM_LANES) {
    if (first + threadIdx.x / 32 * (32 / SUM_LANES) >= CREWS * PAIRS) return;
    const int pair = min(first + threadIdx.x / SUM_LANES, CREWS * PAIRS - 1);
    float left = 0.f, right = 0.f, squares = 0.f;
#pragma unroll
    for (int start = 0; start < QUADS / 2; start += SUM_LANES)
      if (const int i = start + lane; QUADS / 2 % SUM_LANES == 0 || i < QUADS / 2) {
        const float4 two = ((const float4*)shared.sums[pair])[i];
        left += two.x + two.z, right += two.y + two.w;
        if (GAIN_BITS) squares += shared.squares[2 * i] + shared.squares[2 * i + 1];
      }
#pragma unroll
    for (int distance = 1; distance < SUM_LANES; distance *= 2) {
      left += __shfl_xor_sync(ALL_LANES, left, distance), right += __shfl_xor_sync(ALL_LANES, right, distance);
      if (GAIN_BITS) squares += __shfl_xor_sync(ALL_LANES, squares, distance);
    }
    const float factor = GAIN_BITS ? rsqrtf(fmaf(squares, 1.f / K, eps)) : 1.f;
    if (lane == 0) ((unsigned*)(out + first_column(pair / PAIRS)))[pair % PAIRS] = pack(left * factor, right * factor);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    hal_linear_fp8_thin_sm90(const Half* x, const void* table, const void* positions, const char* weight,
                             const BlockScale<IS_E8M0>* weight_scales, Half* out, float number, int last_position) {
  __shared__ SharedStorage shared;
  const Activations input = {x, table, positions, 0, number, last_position};
  const int crew = min(threadIdx.x / CREW, CREWS - 1), place = threadIdx.x % CREW, column = first_column(crew);
  const int step = column / (N / GROUPS) * ALL_STEPS + place / TEAM;
  weight += (long long)column * WEIGHT_STRIDE + 16 * place;
  weight_scales += column / 128 * ALL_STEPS + place / TEAM;

  // A position is seldom written just before. If this guess holds, the angles need not wait for a second load.
  const int guess = input.position(0);
  if (GAIN_BITS) prefetch_l2((const char*)table + 16 * place * (GAIN_BITS / 8));
  if (!IS_CONSTANT) {
    prefetch_l2(weight_scales);
    if (place % TEAM < COLUMNS) prefetch_l2(weight + place % TEAM * (long long)WEIGHT_STRIDE);
    pdl_wait_then_release();
  }
  BlockScale<IS_E8M0> weight_scale = *weight_scales;
  Uint4 weights[COLUMNS];
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) weights[i] = load_streaming((const Half*)(weight + i * (long long)WEIGHT_STRIDE));
  if (IS_CONSTANT) pdl_wait_then_release();

  const Loaded loaded = input.load(0, step);
  Angles angles = input.angles(guess, step);
  if (loaded.position != guess) angles = input.angles(loaded.position, step);
  const Row row = in_fp16(input, loaded, angles, step);
  if (GAIN_BITS) shared.squares[place / 4] = row.squares;
  weight_scale.pin();
  const float scale = row.scale * weight_scale;
  const int quad = threadIdx.x % 32 / 4;
#pragma unroll
  for (int pair = 0; pair < PAIRS; ++pair) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      multiply(sums, weights[2 * pair].pair[i], weights[2 * pair + 1].pair[i], row.pairs + 2 * i);
    const float2 both = quad % 2 ? float2{sums[1], sums[3]} : float2{sums[0], sums[2]};
    if (threadIdx.x % 4 == quad / 2) shared.sums[crew * PAIRS + pair][place / 4] = {both.x * scale, both.y * scale};
  }
  __syncthreads();
  add_and_store(shared, out, number);
}
