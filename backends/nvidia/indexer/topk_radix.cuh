// For topk.cu: its shared memory, the order of scores, and the radix select, which takes any scores.

#pragma once
#include "cluster.cuh"
#include "pipeline.cuh"

constexpr int WARPS = THREADS / 32, TILE = 4 * THREADS;
constexpr int BIN_BITS = 10, BINS = 1 << BIN_BITS;
constexpr int MAX_RANKED = 256;  // Ranking is quadratic, so above this the radix select is faster.
constexpr bool HAS_GROUPS = GROUP > 1, HAS_LISTS = SCORE_QUADS > 0;
constexpr int LIST = HAS_LISTS ? K : 1;

struct Quad {
  float4 scores;
  int valid;  // Scores from its first to the end of the row.
};
struct Range {
  float low, high;
};
// The bin that holds the last winner, and the scores before it and in it.
struct __align__(16) Cut {
  int bin, before, count;
};
struct __align__(8) Candidate {
  float score;
  int index;
};
// Each selection has its own, so that all are cleared before the PDL wait.
struct __align__(16) Counters {
  int histogram[BINS];
  unsigned bitmap[THREADS];
};
struct Shared {
  Counters for_scores, for_maxima;
  float4 maxima[HAS_GROUPS ? MAXIMA_QUADS * THREADS : 1];
  Candidate candidates[LIST + MAX_RANKED];
  int chosen[LIST], chosen_groups[LIST], pages[CACHED_PAGES ? CACHED_PAGES : 1], warp_sums[32];
  int better_before, tied_before;  // In the parts of the row that come before this block's.
  uint2 warp_ranges[32];
  Cut cut;
  Mbarrier maxima_barrier;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ Shared smem[];

// Keeps the address in registers. The compiler would otherwise derive it again before each predicated load.
template <class T>
__device__ inline void pin(T*& pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline void cp_async_word(int* to, const int* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(smem_address(to)), "l"(from) : "memory");
}
__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A DSMEM store that the receiver's mbarrier counts, which spares the fence of a cluster barrier.
__device__ inline void store_to_first_block(float* to, float value, Mbarrier& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                   dsmem_address(0, to)),
               "f"(value), "r"(dsmem_address(0, &barrier))
               : "memory");
}

// Grows as the score falls. The addition turns -0.0 into 0.0, and every NaN into the one whose key is 0.
__device__ inline unsigned key_of(float score) {
  const int bits = __float_as_int(score + 0.f);
  return bits < 0 ? bits : bits ^ 0x7fffffff;
}
__device__ inline float score_of(unsigned key) { return __int_as_float((int)key < 0 ? key : key ^ 0x7fffffff); }

__device__ inline bool is_finite(float value) { return fabsf(value) < -minus_infinity(); }

struct Row {
  const float* scores;
  long long stride;

  __device__ Row from(int position) const { return {scores + (IS_ALIGNED ? position : position * stride), stride}; }
  // Loads that depend on `readable` alone need not wait for the row's length.
  __device__ Quad quad(int position, int readable, int length) const {
    const float* first = from(position).scores;
    float4 values = {};
    if (IS_ALIGNED) {
      if (position < readable) values = *(const float4*)first;
    } else {
      if (position < readable) values.x = first[0];
      if (position + 1 < readable) values.y = first[stride];
      if (position + 2 < readable) values.z = first[2 * stride];
      if (position + 3 < readable) values.w = first[3 * stride];
    }
    return {values, length - position};
  }
};

// Padding never wins. It ties with a real -inf only in lists that ascend, where it comes last.
__device__ inline float4 padded(Quad quad) {
  const float padding = minus_infinity();
  return {quad.valid > 0 ? quad.scores.x : padding, quad.valid > 1 ? quad.scores.y : padding,
          quad.valid > 2 ? quad.scores.z : padding, quad.valid > 3 ? quad.scores.w : padding};
}

// Over the first ACTIVE threads. The whole block must call it.
template <int ACTIVE>
__device__ inline int exclusive_sum(Shared& shared, int value) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int sum = 0;
  if (threadIdx.x < ACTIVE) {
    sum = warp_inclusive_sum(value);
    if (lane == 31) shared.warp_sums[warp] = sum;
  }
  __syncthreads();
  if (threadIdx.x < ACTIVE) sum += __reduce_add_sync(ALL_LANES, lane < warp ? shared.warp_sums[lane] : 0);
  return sum - value;
}

__device__ inline void clear_histogram(int* histogram) {
  if (threadIdx.x < BINS / 4) ((int4*)histogram)[threadIdx.x] = {};
}

// Replaces each count by the sum of those before it.
__device__ inline Cut cut_histogram(Shared& shared, int* histogram, int wanted) {
  __syncthreads();
  const bool has_bins = threadIdx.x < BINS / 4;
  const int4 counts = has_bins ? ((int4*)histogram)[threadIdx.x] : int4{};
  const int first = exclusive_sum<BINS / 4>(shared, counts.x + counts.y + counts.z + counts.w);
  if (has_bins) {
    const int second = first + counts.x, third = second + counts.y, fourth = third + counts.z;
    ((int4*)histogram)[threadIdx.x] = {first, second, third, fourth};
    const int bin = 4 * threadIdx.x + (second < wanted) + (third < wanted) + (fourth < wanted);
    const int before = fourth < wanted ? fourth : third < wanted ? third : second < wanted ? second : first;
    const int count = fourth < wanted ? counts.w : third < wanted ? counts.z : second < wanted ? counts.y : counts.x;
    if (first < wanted && wanted <= fourth + counts.w) shared.cut = {bin, before, count};
  }
  __syncthreads();
  return shared.cut;
}

// The cut of the sum of the cluster's histograms. It also counts the winners and the ties of the blocks before.
template <int PARTS>
__device__ inline Cut cut_histograms(Shared& shared, int* histogram, int wanted, int part) {
  if (PARTS == 1) return cut_histogram(shared, histogram, wanted);
  static_assert(PARTS == 1 || THREADS == BINS);
  cluster_sync<PARTS>();
  int total = 0, before = 0;
#pragma unroll
  for (int other = 0; other < PARTS; ++other) {
    int count;
    asm volatile("ld.shared::cluster.s32 %0, [%1];" : "=r"(count) : "r"(dsmem_address(other, histogram + threadIdx.x)));
    total += count, before += other < part ? count : 0;
  }
  cluster_sync<PARTS>();
  histogram[threadIdx.x] = total;
  const Cut cut = cut_histogram(shared, histogram, wanted);
  const int better = __reduce_add_sync(ALL_LANES, (int)threadIdx.x < cut.bin ? before : 0);
  if (threadIdx.x % 32 == 0) atomicAdd(&shared.better_before, better);
  if (threadIdx.x == cut.bin) shared.tied_before = before;
  __syncthreads();
  return cut;
}

// For any scores and any count above K, in up to five passes. The indices ascend. PARTS blocks share the scores.
template <int PARTS = 1, class Source>
__device__ inline void select_by_radix(Shared& shared, Source source, int* histogram, int* chosen, int part = 0) {
  // Of whole tiles, so that there is padding only after the last score.
  const int part_size = (source.count + PARTS * TILE - 1) / (PARTS * TILE) * TILE;
  const int begin = part * part_size, end = PARTS == 1 ? source.count : min(begin + part_size, source.count);
  if (PARTS > 1) shared.better_before = 0;
  // The winners are the keys whose known digits are below `prefix`, and the first `wanted` that equal it.
  unsigned prefix = 0, known = 0;
  int wanted = K;
#pragma unroll 1
  for (int shift = 32, tied = source.count; shift > 0 && tied > wanted;) {
    shift = max(shift - BIN_BITS, 0);
    clear_histogram(histogram);
    __syncthreads();
#pragma unroll(HAS_LISTS ? 1 : 4)
    for (int index = begin + 4 * threadIdx.x; index < end; index += TILE) {
      const float4 quad = padded(source.quad(index));
      const unsigned keys[] = {key_of(quad.x), key_of(quad.y), key_of(quad.z), key_of(quad.w)};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if ((keys[i] & known) == prefix) atomicAdd(histogram + ((keys[i] & ~known) >> shift), 1);
    }
    const Cut cut = cut_histograms<PARTS>(shared, histogram, wanted, part);
    prefix |= (unsigned)cut.bin << shift, known = ~0u << shift;
    wanted -= cut.before, tied = cut.count;
  }

  int better_so_far = PARTS > 1 ? shared.better_before : 0, tied_so_far = PARTS > 1 ? shared.tied_before : 0;
#pragma unroll 1
  for (int tile = begin; tile < end; tile += TILE) {
    const int index = tile + 4 * threadIdx.x, lane = threadIdx.x % 32;
    const float4 quad = padded(source.quad(index));
    const unsigned keys[] = {key_of(quad.x), key_of(quad.y), key_of(quad.z), key_of(quad.w)};
    int counts = 0;  // One scan serves both: ties in the upper half, better keys in the lower.
#pragma unroll
    for (int i = 0; i < 4; ++i) counts += (keys[i] & known) == prefix ? 1 << 16 : (keys[i] & known) < prefix;
    const int before = exclusive_sum<THREADS>(shared, counts);
    int better = better_so_far + (before & 0xffff), tied = tied_so_far + (before >> 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_better = (keys[i] & known) < prefix, is_tied = (keys[i] & known) == prefix;
      if (is_better || (is_tied && tied < wanted)) chosen[better + min(tied, wanted)] = index + i;
      better += is_better, tied += is_tied;
    }
    const int in_tile = __reduce_add_sync(ALL_LANES, lane < WARPS ? shared.warp_sums[lane] : 0);
    better_so_far += in_tile & 0xffff, tied_so_far += in_tile >> 16;
    __syncthreads();
  }
}
