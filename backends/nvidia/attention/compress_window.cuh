// For compress.cu: finds and pools the tokens of a window. A warp has a slice of 128 channels, and one of CHUNKS
// runs of tokens. A token gives the same values from this call's rows as from the state.

#pragma once
#include "common.cuh"

constexpr int HALVES = W / D, WINDOW = HALVES * RATIO, TOKENS = WINDOW / CHUNKS;
constexpr int BATCH = CHUNKS > 1 ? 4 : 8;  // Tokens that a warp loads at a time.
static_assert(TOKENS % BATCH == 0 && 32 % TOKENS == 0, "a lane finds one token");

// An index of 4 or 8 bytes. Before the PDL wait it may be stale, and is good only as a guess.
template <int BYTES>
__device__ inline long long load_index(const void* indices, long long at) {
  if (BYTES == 8) {
    long long wide;
    asm volatile("ld.relaxed.cta.global.s64 %0, [%1];" : "=l"(wide) : "l"((const long long*)indices + at) : "memory");
    return wide;
  }
  int narrow;
  asm volatile("ld.relaxed.cta.global.s32 %0, [%1];" : "=r"(narrow) : "l"((const int*)indices + at) : "memory");
  return narrow;
}

__device__ inline int clamped(long long index, int last) { return min(max(index, 0ll), (long long)last); }

struct Tokens {
  const float *kv, *score;
  const void* positions;
  const float* state;
  const int *state_table, *requests;
  long long kv_stride, score_stride, page_stride, row_stride, request_stride, column_stride;
  int last_request, last_column, last_page;
};

// A token of a window: its page, and what the row holds in which this call would have it.
struct Lookup {
  long long position;
  int request, page;

  __device__ bool operator==(Lookup other) const {
    return position == other.position && request == other.request && page == other.page;
  }
};

// For token `index` of the window that `row` ends. Token 0 is the oldest.
__device__ inline Lookup look_up(const Tokens& t, int row, long long position, int request, int index) {
  const int age = WINDOW - 1 - index, source = max(row - age, 0);
  const int* table = t.state_table + clamped(request, t.last_request) * t.request_stride;
  return {load_index<POSITION_BYTES>(t.positions, source), (int)load_index<4>(t.requests, source),
          (int)load_index<4>(table, clamped((position - age) / STATE_PAGE_SIZE, t.last_column) * t.column_stride)};
}

struct Source {
  const float *values, *scores;
  bool exists, is_new;
};

// A token before the first is read from the newest, and gets no weight.
__device__ inline Source source_of(const Tokens& t, int row, long long position, int request, int index, Lookup found) {
  const int age = WINDOW - 1 - index;
  const bool exists = position >= age;
  const bool is_new = exists && row >= age && found.request == request && found.position == position - age;
  const int half = exists ? index / RATIO * D : W - D;
  if (!exists || is_new) {
    const int source = exists ? row - age : row;
    return {t.kv + source * t.kv_stride + half, t.score + source * t.score_stride + half, exists, is_new};
  }
  const int place = (unsigned long long)(position - age) % STATE_PAGE_SIZE;
  const float* older = t.state + clamped(found.page, t.last_page) * t.page_stride + place * t.row_stride + half;
  return {older, older + W, true, false};
}

// The lanes that have the same token share the eight lines of its slice.
__device__ inline void prefetch_tokens(Source source, int slice, int first_token, int count) {
  if (threadIdx.x % TOKENS - first_token >= count) return;
#pragma unroll
  for (int first = 0; first < 8; first += 32 / TOKENS) {
    const int line = first + threadIdx.x % 32 / TOKENS;
    prefetch_l2((line < 4 ? source.values : source.scores) + 128 * slice + line % 4 * 32);
  }
}

__device__ inline Float4 four(float value) { return {value, value, value, value}; }

__device__ inline float fast_exp(float value) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(__fmul_rn(value, 1.4426950408889634f)));
  return value;
}

// A softmax over some of a window's tokens, for four channels. One token is a pool with a total of 1.
struct Pool {
  Float4 peak, total, sum;
};

__device__ inline Pool empty_pool() { return {four(-3.4e38f), four(0), four(0)}; }

template <int N>
__device__ inline void add_to(Pool& pool, const Pool (&parts)[N]) {
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    float peak = pool.peak.at[c];
#pragma unroll
    for (int i = 0; i < N; ++i) peak = fmaxf(peak, parts[i].peak.at[c]);
    const float decay = fast_exp(pool.peak.at[c] - peak);
    float total = __fmul_rn(pool.total.at[c], decay), sum = __fmul_rn(pool.sum.at[c], decay);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float weight = fast_exp(parts[i].peak.at[c] - peak);
      total = fmaf(weight, parts[i].total.at[c], total), sum = fmaf(weight, parts[i].sum.at[c], sum);
    }
    pool.peak.at[c] = peak, pool.total.at[c] = total, pool.sum.at[c] = sum;
  }
}

#if CHUNKS > 1
#define TOKEN_CACHING ".L1::no_allocate"  // Measured to be faster for long windows.
#else
#define TOKEN_CACHING ""
#endif

__device__ inline Float4 load_from(const float* pointer, int lane, int column) {
  Float4 vector;
  asm volatile("ld.global" TOKEN_CACHING ".v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(vector.at[0]), "=f"(vector.at[1]), "=f"(vector.at[2]), "=f"(vector.at[3])
               : "l"(__shfl_sync(ALL_LANES, (long long)pointer, lane) + 4 * column)
               : "memory");
  return vector;
}

// A lane has the source of the chunk's token `lane % TOKENS`.
__device__ inline Pool pool_chunk(Source mine, const float* ape, int chunk, int column) {
  const unsigned existing = __ballot_sync(ALL_LANES, mine.exists), fresh = __ballot_sync(ALL_LANES, mine.is_new);
  Pool pool = empty_pool();
#pragma unroll(HAS_ONE_ROW ? TOKENS / BATCH : 1)
  for (int done = 0; done < TOKENS; done += BATCH) {
    Pool tokens[BATCH];
    Float4 biases[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      tokens[i] = {load_from(mine.scores, done + i, column), four(1), load_from(mine.values, done + i, column)};
    // Keeps the memory busy between batches. Further ahead measured slower.
    if (HAS_ONE_ROW && done + BATCH < TOKENS) prefetch_tokens(mine, column / 128, done + BATCH, BATCH), __syncwarp();
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const unsigned index = chunk * TOKENS + done + i;
      biases[i] = four(existing >> (done + i) & 1 ? 0 : minus_infinity());
      if (fresh >> (done + i) & 1) biases[i] = *(const Float4*)(ape + index % RATIO * W + index / RATIO * D + column);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
#pragma unroll
      for (int c = 0; c < 4; ++c) tokens[i].peak.at[c] += biases[i].at[c];
    add_to(pool, tokens);
  }
  return pool;
}
