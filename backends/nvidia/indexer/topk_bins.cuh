// For topk.cu: the quick selection, by one histogram of equal bins over the scores' own range.

#pragma once
#include "topk_radix.cuh"

// Finite scores between which the K-th best most likely lies. A wrong guess costs only time.
template <int N>
__device__ inline Range guess_range(Shared& shared, const float (&scores)[N], int count) {
  float high = scores[0];
#pragma unroll
  for (int i = 1; i < N; ++i) high = fmaxf(high, scores[i]);
  // If K threads have scores, then K scores reach the least of their maxima.
  const bool is_bound = K <= THREADS && count >= TILE;
  const float low = is_bound ? high : fminf(fminf(scores[0], scores[1]), fminf(scores[2], scores[3]));
  uint2 keys = {__reduce_max_sync(ALL_LANES, is_finite(low) ? key_of(low) : 0),
                __reduce_min_sync(ALL_LANES, is_finite(high) ? key_of(high) : ~0u)};
  if (threadIdx.x % 32 == 0) shared.warp_ranges[threadIdx.x / 32] = keys;
  __syncthreads();
  keys = shared.warp_ranges[threadIdx.x % WARPS];
  return {score_of(__reduce_max_sync(ALL_LANES, keys.x)), score_of(__reduce_min_sync(ALL_LANES, keys.y))};
}

// Equal bins over a range, best first. NaN and scores above the range get the first, scores below it the last.
struct Binning {
  // The range spans the bins from 2 to BINS - 3, so that rounding keeps its ends out of those two.
  static constexpr float MARGIN = 2.f / (BINS - 1), BIN_WIDTH = 1.f / (BINS - 5);
  // Adding 2.0 rounds to a bin in the low bits, under this bias, which then overflows out of a byte offset.
  // A denormal factor would need no bias, but ptxas 13.0 may take that product for 0.
  static constexpr int BIAS = 0x40000000;
  float scale, offset;

  __device__ explicit Binning(Range range)
      : scale((1 - 2 * MARGIN) * reciprocal(range.high - range.low)), offset(fmaf(range.high, scale, MARGIN)) {}
  __device__ bool is_monotonic() const { return scale > 0 && is_finite(offset); }
  __device__ int biased_bin(float score) const {
    return __float_as_int(fmaf(__saturatef(fmaf(score, -scale, offset)), (BINS - 1) * 0x1p-22f, 2.f));
  }
  __device__ int* counter(int* histogram, float score) const {
    return (int*)((char*)histogram + 4u * biased_bin(score));
  }
};

// A counting sort of the scores up to the cut bin, into `candidates`. `starts` has each bin's first place.
template <int N, class Source>
__device__ inline void sort_by_bin(Shared& shared, Source source, const float (&scores)[N], Binning binning,
                                   int* starts, int cut_bin) {
  const int last = Binning::BIAS + cut_bin;
  // Each atomic takes a branch, so where few scores qualify it is faster to visit only those and load them again.
  if constexpr (N * THREADS >= 16 * K && N >= 8) {
    unsigned flags = 0;
#pragma unroll
    for (int i = N - 1; i >= 0; --i) flags = __funnelshift_l(binning.biased_bin(scores[i]) - (last + 1), flags, 1);
    while (flags) {
      const unsigned i = 31 - __clz(flags);
      flags ^= 1u << i;
      const int index = 4 * (i / 4 * THREADS + threadIdx.x) + i % 4;
      const float score = source.score(index);
      shared.candidates[atomicAdd(binning.counter(starts, score), 1)] = {score, index};
    }
  } else {
#pragma unroll
    for (int first = 0; first < N; first += 4) {
      if (first > 0 && first * THREADS >= source.count) break;
      int places[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (binning.biased_bin(scores[first + i]) <= last)
          places[i] = atomicAdd(binning.counter(starts, scores[first + i]), 1);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (binning.biased_bin(scores[first + i]) <= last)
          shared.candidates[places[i]] = {scores[first + i], first * THREADS + 4 * (int)threadIdx.x + i};
    }
  }
  __syncthreads();
}

constexpr int WINNERS_A_THREAD = (K + THREADS - 1) / THREADS;

// The candidates before the cut bin all win. Those in it are ranked against each other, a warp to each.
__device__ inline void choose_candidates(Shared& shared, Cut cut, int warp, unsigned* bitmap, int* chosen) {
  auto choose = [&](int place, unsigned index) {
    chosen[place] = index;
    if (IS_ORDERED) atomicOr(bitmap + index / 32, 1u << index % 32);
  };
#pragma unroll
  for (int i = 0; i < WINNERS_A_THREAD; ++i) {
    const int place = i * THREADS + threadIdx.x;
    if (place < cut.before) choose(place, shared.candidates[place].index);
  }
  const Candidate* rivals = shared.candidates + cut.before;
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int i = warp; i < cut.count; i += WARPS) {
    const Candidate own = rivals[i];
    int better = 0;
#pragma unroll 1
    for (int first = 0; first < cut.count; first += 32) {
      const Candidate other = rivals[first + lane];
      const bool wins = (other.score > own.score) | ((other.score == own.score) & (other.index < own.index));
      better += wins & (first + lane < cut.count);
    }
    const int place = cut.before + __reduce_add_sync(ALL_LANES, better);
    if (lane == 0 && place < K) choose(place, own.index);
  }
  __syncthreads();
}

// An index belongs after as many others as the bitmap has bits below its own.
template <int WORDS>
__device__ inline void sort_by_index(Shared& shared, Counters& counters, int* chosen) {
  unsigned indices[WINNERS_A_THREAD];
  int in_word[WINNERS_A_THREAD];
#pragma unroll
  for (int i = 0; i < WINNERS_A_THREAD; ++i) {
    indices[i] = chosen[min(i * THREADS + (int)threadIdx.x, K - 1)];
    in_word[i] = __popc(counters.bitmap[indices[i] / 32] & ((1u << indices[i] % 32) - 1));
  }
  int* word_starts = counters.histogram;
  const int start = exclusive_sum<WORDS>(shared, __popc(counters.bitmap[threadIdx.x]));
  if (threadIdx.x < WORDS) word_starts[threadIdx.x] = start;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < WINNERS_A_THREAD; ++i)
    if (i * THREADS + threadIdx.x < K) chosen[word_starts[indices[i] / 32] + in_word[i]] = indices[i];
  __syncthreads();
}

// With one histogram, unless the last winner falls outside the range or into a crowded bin; then it returns false.
// It guesses the range if given none, and narrows it to the winners.
template <int N, class Source>
__device__ inline bool select_by_bins(Shared& shared, Source source, const float (&scores)[N], Range& range,
                                      Counters& counters, int* chosen) {
  if (!(range.low < range.high)) range = guess_range(shared, scores, source.count);
  const Binning binning(range);
  if (!binning.is_monotonic()) return false;
  const int warp = uniform(threadIdx.x / 32);
#pragma unroll
  for (int first = 0; first < N; first += 4) {
    if (first > 0 && first * THREADS >= source.count) break;
#pragma unroll
    for (int i = first; i < first + 4; ++i) atomicAdd(binning.counter(counters.histogram, scores[i]), 1);
  }
  const Cut cut = cut_histogram(shared, counters.histogram, K);
  if (cut.bin == 0 || cut.bin == BINS - 1 || cut.count > MAX_RANKED) return false;
  range.low = range.high - (cut.bin - 1) * Binning::BIN_WIDTH * (range.high - range.low);

  sort_by_bin(shared, source, scores, binning, counters.histogram, cut.bin);
  choose_candidates(shared, cut, warp, counters.bitmap, chosen);
  if (IS_ORDERED) sort_by_index<N * THREADS / 32>(shared, counters, chosen);
  return true;
}
