// topk_transform on Hopper: exact, in one launch and one pass over the scores.
//
// One block selects the K best of up to 32 scores a thread. A longer row is first cut into groups of GROUP scores,
// whose maxima a cluster computes and sends to its first block. The K best scores lie in the K groups with the best
// maxima, so that block selects twice: among the maxima, then among the scores of the chosen groups.
//
// Ties go to the lower position. With IS_ORDERED the results ascend. Without it their order varies from run to run,
// and so may the winner of a tie between two groups.
//
// If K is too large for shared memory, the cluster's blocks each take a part of the row in one radix select.
//
// Defined by the caller: K, PAGE_SIZE (0 for no table), HAS_STARTS, IS_ALIGNED (rows are whole float4), IS_ORDERED,
// THREADS, BLOCKS (in a cluster), RESIDENT (blocks on an SM), READS_AHEAD (of the row's length), GROUP (1 for no groups),
// SCORE_QUADS and MAXIMA_QUADS (float4 a thread in each selection; 0 for that radix select), IN_FLIGHT (loads a thread
// for the maxima), CACHED_PAGES, SHARED_BYTES.

#include "topk_bins.cuh"

// Leaves the indices of the K best in `chosen`, if there are more than K. It ends with a barrier of the block.
template <int QUADS, class Source>
__device__ inline void select(Shared& shared, Source source, Range& range, Counters& counters, int* chosen) {
  Quad quads[QUADS];
  float scores[4 * QUADS];
  bool needs_padding = false;
#pragma unroll
  for (int i = 0; i < QUADS; ++i) {
    quads[i] = source.quad(i * TILE + 4 * threadIdx.x);
    needs_padding |= quads[i].valid < 4;
  }
  if (__builtin_expect(needs_padding, false))
#pragma unroll
    for (int i = 0; i < QUADS; ++i) quads[i].scores = padded(quads[i]);
#pragma unroll
  for (int i = 0; i < QUADS; ++i) {
    const float4 quad = quads[i].scores;
    scores[4 * i] = quad.x, scores[4 * i + 1] = quad.y, scores[4 * i + 2] = quad.z, scores[4 * i + 3] = quad.w;
  }
  cp_async_wait_all();  // Of the page table. Here it needs no barrier of its own.
  if (source.count <= K) return __syncthreads();
  if (source.count <= QUADS * TILE && select_by_bins(shared, source, scores, range, counters, chosen)) return;
  select_by_radix(shared, source, counters.histogram, chosen);
}

// The two sources of a selection.
struct Maxima {
  const float4* maxima;
  int count;

  __device__ Quad quad(int index) const { return {maxima[index / 4u], count - index}; }
  __device__ float score(int index) const { return ((const float*)maxima)[index]; }
};
struct Scores {
  Row row;
  const int* groups;
  bool is_grouped;  // Then only the chosen groups count, laid end to end.
  int count, readable, length;

  __device__ int position(unsigned index) const {
    return is_grouped ? groups[index / GROUP] * GROUP + index % GROUP : index;
  }
  __device__ Quad quad(int index) const {
    return row.quad(!HAS_GROUPS || index < count ? position(index) : length, readable, length);
  }
  __device__ float score(int index) const { return *row.from(position(index)).scores; }
};

// Neighbouring lanes share a group, and a warp takes a chunk of groups at a time.
constexpr int GROUP_LANES = !HAS_GROUPS ? 1 : GROUP < 32 ? GROUP / 4 : 8, GROUPS_A_LOAD = 32 / GROUP_LANES;
constexpr int CHUNK_GROUPS = IN_FLIGHT * GROUPS_A_LOAD, CHUNK = CHUNK_GROUPS * GROUP;

// This lane's part of each maximum. `row` starts at its first load, and has `left` scores from there.
__device__ inline void load_maxima(float (&maxima)[IN_FLIGHT], Row row, int left) {
#pragma unroll 1
  for (int step = 0; step < GROUP; step += 4 * GROUP_LANES) {
    float4 quads[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) quads[i] = padded(row.quad(i * GROUPS_A_LOAD * GROUP + step, left, left));
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const float best = max_or_nan(max_or_nan(quads[i].x, quads[i].y), max_or_nan(quads[i].z, quads[i].w));
      maxima[i] = step ? max_or_nan(maxima[i], best) : best;
    }
  }
}

// Fills the first block's `maxima`. Only that block waits for them.
__device__ inline void gather_maxima(Shared& shared, Row row, int length, int block) {
  const int lane = threadIdx.x % 32, chunks = (length - 1) / CHUNK + 1;
  if (BLOCKS > 1 && block == 0 && threadIdx.x == 0) shared.maxima_barrier.arrive_expect_tx(4 * chunks * CHUNK_GROUPS);
  for (int chunk = threadIdx.x / 32 * BLOCKS + block; chunk < chunks; chunk += WARPS * BLOCKS) {
    const int first_group = chunk * CHUNK_GROUPS + lane / GROUP_LANES;
    const int first = first_group * GROUP + lane % GROUP_LANES * 4;
    float maxima[IN_FLIGHT];
    if (chunk < length / CHUNK)  // With a constant, the checks and the padding compile away.
      load_maxima(maxima, row.from(first), CHUNK);
    else
      load_maxima(maxima, row.from(first), length - first);

    // Each exchange halves the values that a lane holds, so the lanes of a group end with different groups.
#pragma unroll
    for (int distance = 1; distance < GROUP_LANES; distance *= 2)
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i += 2 * distance) {
        const float kept = lane & distance ? maxima[i + distance] : maxima[i];
        const float sent = lane & distance ? maxima[i] : maxima[i + distance];
        maxima[i] = max_or_nan(kept, __shfl_xor_sync(ALL_LANES, sent, distance));
      }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i += GROUP_LANES) {
      float* to = (float*)shared.maxima + first_group + (i + lane % GROUP_LANES) * GROUPS_A_LOAD;
      if (BLOCKS > 1)
        store_to_first_block(to, maxima[i], shared.maxima_barrier);
      else
        *to = maxima[i];
    }
  }
  if (BLOCKS == 1)
    __syncthreads();
  else if (block == 0)
    shared.maxima_barrier.wait(0);
}

extern "C" __global__ void
#if BLOCKS > 1
    __cluster_dims__(BLOCKS)
#endif
    __launch_bounds__(THREADS, RESIDENT)
    hal_topk_transform_select_sm90(const float* scores, const int* seq_lens, const int* page_table, const int* starts,
                                   int* slots, int* positions, long long row_stride, long long column_stride,
                                   long long table_width, int longest, int width) {
  // The shuffle stops ptxas from deriving this address again, from a special register, before each use.
  Shared& shared = *(Shared*)__cvta_shared_to_generic(uniform(smem_address(smem)));
  const int block = blockIdx.x % BLOCKS;
  const long long row = blockIdx.x / BLOCKS;
  scores += row * row_stride, seq_lens += row, page_table += row * table_width, slots += row * K, positions += row * K;
  pin(scores), pin(seq_lens), pin(page_table), pin(slots), pin(positions);
  const unsigned cached_pages = block == 0 || !HAS_LISTS ? min(table_width, (long long)CACHED_PAGES) : 0;

  if (threadIdx.x == 0) prefetch_l2(seq_lens);
  if (READS_AHEAD && IS_ALIGNED) {  // A wide buffer may be mostly past the row's end, so only a narrow one.
    if (16 * threadIdx.x < longest) prefetch_l2(scores + 16 * threadIdx.x);
    if (16 * threadIdx.x < cached_pages) prefetch_l2(page_table + 16 * threadIdx.x);
  }
  if (HAS_GROUPS && BLOCKS > 1) {
    if (threadIdx.x == 0) shared.maxima_barrier.init(1);
    cluster_arrive_relaxed();
  }
  clear_histogram(shared.for_scores.histogram);
  if (HAS_GROUPS) clear_histogram(shared.for_maxima.histogram);
  if (IS_ORDERED) shared.for_scores.bitmap[threadIdx.x] = shared.for_maxima.bitmap[threadIdx.x] = 0;
  if (HAS_GROUPS && BLOCKS > 1) cluster_wait();
  pdl_wait();  // Without a release, since FlashMLA may come next.

  const int start = HAS_STARTS ? min(max(starts[row], 0), width) : 0;
  if (HAS_STARTS) scores += start * column_stride, longest = min(longest, width - start);
  const int length = min(max(*seq_lens, 0), longest);
#pragma unroll
  for (int first = 0; first < CACHED_PAGES; first += THREADS) {
    const unsigned page = first + threadIdx.x;
    if (page < cached_pages) cp_async_word(shared.pages + page, page_table + page);
  }
  const bool is_grouped = HAS_GROUPS && length > K * GROUP;
  Range range = {};
  if constexpr (HAS_GROUPS) {
    if (is_grouped) gather_maxima(shared, {scores, column_stride}, length, block);
    if (block > 0) return;
    const Maxima maxima = {shared.maxima, (length - 1) / GROUP + 1};
    if (is_grouped) select<MAXIMA_QUADS>(shared, maxima, range, shared.for_maxima, shared.chosen_groups);
  }
  const int count = is_grouped ? K * GROUP : length, readable = READS_AHEAD ? longest : length;
  const Scores source = {{scores, column_stride}, shared.chosen_groups, is_grouped, count, readable, length};
  int* chosen = HAS_LISTS ? shared.chosen : positions;
  if constexpr (HAS_LISTS) {
    select<SCORE_QUADS>(shared, source, range, shared.for_scores, chosen);
  } else {
    cp_async_wait_all();
    if (length > K) select_by_radix<BLOCKS>(shared, source, shared.for_scores.histogram, chosen, block);
    cluster_sync<BLOCKS>();
  }

  constexpr int WRITERS = HAS_LISTS ? 1 : BLOCKS;
#pragma unroll 4
  for (int first = block % WRITERS * THREADS; first < K; first += WRITERS * THREADS) {
    const int place = first + threadIdx.x;
    if (place >= K) break;
    int position = -1, slot = -1;
    if (place < length) {
      position = length <= K ? place : source.position(chosen[place]);
#if PAGE_SIZE
      const unsigned page = position / (unsigned)PAGE_SIZE, offset = position % (unsigned)PAGE_SIZE;
      slot = (page < CACHED_PAGES ? shared.pages[page] : page_table[page]) * PAGE_SIZE + offset;
#else
      slot = start + position;
#endif
    }
    positions[place] = position, slots[place] = slot;
  }
}
