// sparse_mla_decode for 512-wide values on Hopper, in one launch. It is for few rows or few heads.
//
// A cluster takes 8 or 16 heads of a row, and deals the row's tiles of 16 slots out to its blocks, which attend to a
// round of tiles at once. Each warp owns 64 columns, which is one scale's group: it reads them straight into
// registers, and uses them as keys and as values. The heads are the narrow side of every product. Of a key's
// tail, each warp scores eight columns.
//
// Defined by the caller: HEADS, OCTETS (of heads, in a cluster), SPLITS (blocks in a cluster), ROUND (tiles), IS_FP16,
// SHARED_BYTES, and what lists.cuh needs.

#include "cluster.cuh"
#include "lists.cuh"
#include "pipeline.cuh"
#include "softmax.cuh"

constexpr int V = 512, D = V + 64 * HAS_TAIL, TILE = 16, WARPS = 8;
constexpr int OWN_HEADS = 8 * OCTETS, HEAD_BLOCKS = (HEADS + OWN_HEADS - 1) / OWN_HEADS;
constexpr int PAIRS = (ROUND + 1) / 2;  // Of tiles. A lane looks after one token of each.
constexpr int PIECES = 4 * OCTETS;      // Of a warp's sums. They are dealt out to the blocks, to be finished.
constexpr int LONG_LIST = 1024;
constexpr bool FETCHES_AHEAD = ROUND <= 2;  // Otherwise there are no registers for it.

struct __align__(16) SharedStorage {
  Float4 sums[SPLITS][WARPS * PIECES / SPLITS][32];
  Uint4 queries[OCTETS][2][FETCHES_AHEAD ? 32 * WARPS : 1];  // Out of the way of the next round's keys.
  unsigned query_tails[OCTETS][HAS_TAIL ? 32 * WARPS : 4];
  Half weights[OWN_HEADS][32 * PAIRS + 8];
  float products[WARPS][OWN_HEADS][32 * PAIRS + 4], decays[OWN_HEADS];
  float2 softmaxes[SPLITS][OWN_HEADS];
  Mbarrier handed_over;
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

__device__ Uint4 load(const char* address) {
  Uint4 vector;
  asm volatile("ld.global.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(vector.pair[0]), "=r"(vector.pair[1]), "=r"(vector.pair[2]), "=r"(vector.pair[3])
               : "l"(address));
  return vector;
}

__device__ unsigned load_word(const char* address) {
  unsigned word;
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(word) : "l"(address));
  return word;
}

// sum[16, 8] += a[16, 8] b[8, 8].
__device__ void mma_m16n8k8(float (&sum)[4], unsigned a0, unsigned a1, unsigned b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32." HALF_TYPE "." HALF_TYPE
      ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a0), "r"(a1), "r"(b));
}

__device__ Uint4 zeros[D / 8];  // What a hole reads.

// This lane's entries in the round that starts with tile `first`.
struct RoundSlots {
  int first;
  Slot slots[PAIRS];

  __device__ RoundSlots(const RowTiles<TILE>& tiles, int first) : first(first) {
#pragma unroll
    for (int j = 0; j < PAIRS; ++j) slots[j] = tiles.slot(tile(first, j), threadIdx.x % TILE);
  }
  __device__ static int tile(int first, int j) {
    return first + min(2 * j + (int)threadIdx.x % 32 / TILE, ROUND - 1) * SPLITS;
  }
  __device__ Token token(const RowTiles<TILE>& tiles, int j) const {
    return tiles.token(tile(first, j), threadIdx.x % TILE, slots[j]);
  }
};

// A warp's columns of a round. A lane has 16 neighbours of every eighth token.
struct Keys {
  unsigned pairs[2 * ROUND][8], tails[2 * ROUND];
  bool is_key[PAIRS];
};

struct StoredKeys {
  Uint4 parts[2 * ROUND][2];
  unsigned tails[2 * ROUND];
  int scales[PAIRS];
  bool is_key[PAIRS];

  __device__ void fetch(const RowTiles<TILE>& tiles, const RoundSlots& slots, int warp, bool is_quantised) {
    const int lane = threadIdx.x % 32;
    const unsigned offset = is_quantised ? 64 * warp + lane % 4 * 16 : (IS_PACKED ? 64 : 128) * warp + lane % 4 * 32;
#pragma unroll
    for (int j = 0; j < PAIRS; ++j) {
      const Token own = slots.token(tiles, j);
      const char* values = own.values_or((const char*)zeros);
      is_key[j] = own.is_key && 2 * j + lane / TILE < ROUND;
#pragma unroll
      for (int n = 4 * j; n < min(4 * j + 4, 2 * ROUND); ++n) {
        const char* token = (const char*)__shfl_sync(ALL_LANES, (long long)values, n % 4 * 8 + lane / 4);
        parts[n][0] = load(token + offset), parts[n][1] = {};
        if (!is_quantised) parts[n][1] = load(token + offset + 16);
        if (HAS_TAIL) tails[n] = load_word(token + (IS_PACKED ? ROTARY_START : 2 * V) + 16 * warp + lane % 4 * 4);
      }
      if (IS_PACKED && HAS_TAIL)
        scales[j] = load_word(values + own.to_scales + warp / 2 * 4);
      else if (IS_PACKED)
        asm volatile("ld.global.u8 %0, [%1];"
                     : "=r"(scales[j])
                     : "l"(values + either(own.is_key, own.to_scales, 0) + warp));
    }
  }
  // Only the first `count` tiles are quantised. `shift(j)` is that of this lane's token in pair j.
  template <typename Shift>
  __device__ Keys unpack(int count, Shift shift) const {
    Keys keys;
    int largest = 0, own[PAIRS];
#pragma unroll
    for (int j = 0; j < PAIRS; ++j)
      own[j] = exponent_of(scales[j], shift(j)), largest = max(largest, own[j]), keys.is_key[j] = is_key[j];
#pragma unroll
    for (int n = 0; n < 2 * ROUND && HAS_TAIL; ++n) keys.tails[n] = tails[n];
    auto exponent = [&](int n) { return __shfl_sync(ALL_LANES, own[n / 4], n % 4 * 8 + threadIdx.x % 32 / 4); };
#pragma unroll
    for (int n = 0; n < 2 * ROUND; n += 2) {
      const int exponents[] = {exponent(n), exponent(n + 1)};
      if (IS_PACKED && n / 2 < count) {
#pragma unroll
        for (int i = 0; i < 16; ++i)
          keys.pairs[n + i / 8][i % 8] = unpacked(parts[n + i / 8][0], i / 4 % 2, exponents[i / 8]).pair[i % 4];
      } else {
#pragma unroll
        for (int i = 0; i < 16; ++i) keys.pairs[n + i / 8][i % 8] = parts[n + i / 8][i / 4 % 2].pair[i % 4];
      }
    }
    if (IS_PACKED && __builtin_expect(count > 0 && __any_sync(ALL_LANES, largest > LARGEST_EXPONENT), 0)) {
#pragma unroll
      for (int n = 0; n < 2 * ROUND; ++n) {
        const int large = exponent(n);
#pragma unroll
        for (int p = 0; p < 8; ++p) keys.pairs[n][p] = with_what_is_owed(keys.pairs[n][p], large);
      }
    }
    return keys;
  }
};

// Of an 8 x 8 matrix, of which a lane has two neighbours in row lane / 4.
__device__ unsigned transposed(unsigned pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// As integers, with the negative ones reversed.
__device__ float max_of_warp(float value) {
  auto ordered = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
  return __int_as_float(ordered(__reduce_max_sync(ALL_LANES, ordered(__float_as_int(value)))));
}

#define SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"

// To a block of the cluster, whose barrier counts the bytes.
__device__ void send(int block, Float4* to, Float4 value, Mbarrier& barrier) {
  if (SPLITS == 1)
    *to = value;
  else
    asm volatile(SEND ".v4.f32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(dsmem_address(block, to)), "f"(value.at[0]),
                 "f"(value.at[1]), "f"(value.at[2]), "f"(value.at[3]), "r"(dsmem_address(block, &barrier))
                 : "memory");
}
__device__ void send(int block, float2* to, float2 value, Mbarrier& barrier) {
  if (SPLITS == 1)
    *to = value;
  else
    asm volatile(SEND ".v2.f32 [%0], {%1,%2}, [%3];" ::"r"(dsmem_address(block, to)), "f"(value.x), "f"(value.y),
                 "r"(dsmem_address(block, &barrier))
                 : "memory");
}

// A warp keeps the softmax of one head in each octet. A lane's sums are of two heads in each, from lane % 4 * 2, and of
// every other one of 16 columns, from lane / 8 * 16 + lane / 4 % 2.
struct Attention {
  SharedStorage& shared;
  Uint4 queries[OCTETS][2];
  float sums[OCTETS][4][4] = {}, row_maxima[OCTETS], row_sums[OCTETS] = {};

  __device__ void recall_queries() {
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) queries[i / 2][i % 2] = shared.queries[i / 2][i % 2][threadIdx.x];
  }

  __device__ void score(const Keys& keys, int tile) {
    const int lane = threadIdx.x % 32, n = 2 * tile;
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) {
      float products[4] = {};
#pragma unroll
      for (int p = 0; p < 8; p += 2)
        mma_m16n8k16(products, {keys.pairs[n][p], keys.pairs[n + 1][p], keys.pairs[n][p + 1], keys.pairs[n + 1][p + 1]},
                     queries[o][p / 4].pair[p % 4], queries[o][p / 4].pair[p % 4 + 1]);
      if (HAS_TAIL) mma_m16n8k8(products, keys.tails[n], keys.tails[n + 1], shared.query_tails[o][threadIdx.x]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        shared.products[threadIdx.x / 32][8 * o + lane % 4 * 2 + i % 2][TILE * tile + lane / 4 + i / 2 * 8] =
            products[i];
    }
  }

  __device__ void weigh(const Keys& keys, float score_scale) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) {
      const int head = 8 * o + threadIdx.x / 32;
      float scores[PAIRS], largest = row_maxima[o];
#pragma unroll
      for (int j = 0; j < PAIRS; ++j) {
        auto part = [&](int warp) { return shared.products[warp][head][32 * j + lane]; };
        const float product = (part(0) + part(1) + (part(2) + part(3))) + (part(4) + part(5) + (part(6) + part(7)));
        scores[j] = __int_as_float(either(keys.is_key[j], __float_as_int(__fmul_rn(product, score_scale)), 0xff800000));
        largest = fmaxf(largest, scores[j]);
      }
      largest = max_of_warp(largest);
      const float decay = exp2_approx(row_maxima[o] - largest);
      shared.decays[head] = decay, row_maxima[o] = largest, row_sums[o] = __fmul_rn(row_sums[o], decay);
#pragma unroll
      for (int j = 0; j < PAIRS; ++j) {
        const float weight = exp2_approx(scores[j] - largest);
        shared.weights[head][32 * j + lane] = pack(weight, 0.f), row_sums[o] += weight;
      }
    }
  }

  __device__ void decay() {
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) {
      const float2 decays = *(const float2*)&shared.decays[8 * o + threadIdx.x % 4 * 2];
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[o][i / 4][i % 4] *= i % 2 ? decays.y : decays.x;
    }
  }

  __device__ void mix(const Keys& keys, int tile, const unsigned (&weights)[OCTETS][PAIRS][4]) {
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      unsigned values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = transposed(keys.pairs[2 * tile + i / 2][2 * m + i % 2]);
#pragma unroll
      for (int o = 0; o < OCTETS; ++o)
        mma_m16n8k16(sums[o][m], values, weights[o][tile / 2][tile % 2 * 2], weights[o][tile / 2][tile % 2 * 2 + 1]);
    }
  }

  // The first `count` tiles have all the keys.
  __device__ void add(const Keys& keys, int count, float score_scale) {
#pragma unroll
    for (int tile = 0; tile < ROUND; ++tile) score(keys, tile);
    __syncthreads();
    weigh(keys, score_scale);
    __syncthreads();
    decay();
    unsigned weights[OCTETS][PAIRS][4];
#pragma unroll
    for (int i = 0; i < OCTETS * PAIRS; ++i)
      ldmatrix_x4(weights[i / PAIRS][i % PAIRS],
                  &shared.weights[i / PAIRS * 8 + threadIdx.x % 8][i % PAIRS * 32 + threadIdx.x % 32 / 8 * 8]);
#pragma unroll
    for (int tile = 0; tile < ROUND && tile < count; ++tile) mix(keys, tile, weights);
  }

  // Each block gets every softmax, and its pieces of the sums. A piece has one of a lane's heads, in half of its
  // columns.
  __device__ void hand_over(int split) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      const int piece = warp * PIECES + i;
      const float *first = sums[i / 4][i % 2 * 2] + i / 2 % 2, *second = sums[i / 4][i % 2 * 2 + 1] + i / 2 % 2;
      send(piece % SPLITS, &shared.sums[split][piece / SPLITS][lane], Float4{first[0], first[2], second[0], second[2]},
           shared.handed_over);
    }
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) {
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2)
        row_sums[o] += __shfl_xor_sync(ALL_LANES, row_sums[o], distance);
      if (lane < SPLITS)
        send(lane, &shared.softmaxes[split][8 * o + warp], float2{row_maxima[o], row_sums[o]}, shared.handed_over);
    }
    if (SPLITS == 1)
      __syncthreads();
    else
      shared.handed_over.wait(0);
  }
};

// Whose pieces this thread finishes.
__device__ int finished_head(int split) {
  const int i = (threadIdx.x / 32 * SPLITS + split) % PIECES;
  return i / 4 * 8 + threadIdx.x % 4 * 2 + i / 2 % 2;
}

__device__ void finish(const SharedStorage& shared, int split, float sink, bool is_head, Half* out) {
  const int lane = threadIdx.x % 32, head = finished_head(split), is_odd = lane / 4 % 2;
  float row_max = LOWEST_SCORE, row_sum = 0.f, shares[SPLITS];
#pragma unroll
  for (int from = 0; from < SPLITS; ++from) row_max = fmaxf(row_max, shared.softmaxes[from][head].x);
#pragma unroll
  for (int from = 0; from < SPLITS; ++from) {
    shares[from] = exp2_approx(shared.softmaxes[from][head].x - row_max);
    row_sum = __fmaf_rn(shares[from], shared.softmaxes[from][head].y, row_sum);
  }
  const float inverse = row_sum == 0.f ? 0.f : reciprocal(row_sum + exp2_approx(__fmaf_rn(sink, LOG2_E, -row_max)));
#pragma unroll
  for (int first = 0; first < WARPS * PIECES / SPLITS; first += WARPS) {
    const int own = first + threadIdx.x / 32, piece = own * SPLITS + split;
    Float4 sums = {};
#pragma unroll
    for (int from = 0; from < SPLITS; ++from) {
      const Float4 added = shared.sums[from][own][lane];
#pragma unroll
      for (int c = 0; c < 4; ++c) sums.at[c] = __fmaf_rn(shares[from], added.at[c], sums.at[c]);
    }
    // The lanes with the even and the odd ones of eight columns trade, for four neighbours each.
    const unsigned front = pack(sums.at[0] * inverse, sums.at[1] * inverse),
                   back = pack(sums.at[2] * inverse, sums.at[3] * inverse);
    const unsigned traded = __shfl_xor_sync(ALL_LANES, is_odd ? front : back, 4);
    const unsigned even = is_odd ? traded : front, odd = is_odd ? back : traded;
    if (is_head)
      *(uint2*)(out + piece / PIECES * 64 + lane / 8 * 16 + piece % 2 * 8 + is_odd * 4) = {
          __byte_perm(even, odd, 0x5410), __byte_perm(even, odd, 0x7632)};
  }
}

extern "C" __global__ void __cluster_dims__(SPLITS) __launch_bounds__(32 * WARPS, FETCHES_AHEAD ? 2 : 1)
    hal_sparse_mla_decode_cluster_sm90(const Half* q, LIST_TENSORS, Half* out, LIST_SCALARS, float score_scale) {
  extern __shared__ SharedStorage memory[];
  SharedStorage& shared = memory[0];
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32, split = blockIdx.x % SPLITS;
  const int first_head = blockIdx.x / SPLITS % HEAD_BLOCKS * OWN_HEADS, own_head = first_head + finished_head(split);
  const long long row = blockIdx.x / SPLITS / HEAD_BLOCKS;
  const bool is_quantised = IS_PACKED && (HAS_TAIL || warp < PACKED_GROUPS);
  const Lists lists = GIVEN_LISTS;
  if (SPLITS > 1) {
    if (threadIdx.x == 0)
      shared.handed_over.init(1), shared.handed_over.arrive_expect_tx(sizeof(shared.sums) + sizeof(shared.softmaxes));
    __syncwarp();
    cluster_arrive_relaxed();
  }
  if (sinks) prefetch_l2(sinks + first_head);
  lists.prefetch(row);
  if (SPLITS > 1) cluster_wait();
  pdl_wait_then_release();

  RowTiles<TILE> tiles(lists, row);
  RoundSlots slots(tiles, split);
  Attention attention = {shared};
  unsigned query_tails[OCTETS];
#pragma unroll
  for (int o = 0; o < OCTETS; ++o) {
    const Half* head = q + (row * HEADS + min(first_head + 8 * o + lane / 4, HEADS - 1)) * D;
    const char* from = (const char*)(head + 64 * warp + lane % 4 * 16);
    attention.queries[o][0] = load(from), attention.queries[o][1] = load(from + 16);
    if (HAS_TAIL) query_tails[o] = load_word((const char*)(head + V + 8 * warp + lane % 4 * 2));
    attention.row_maxima[o] = LOWEST_SCORE;
  }
  StoredKeys fetched;
  if (FETCHES_AHEAD) {
    const RoundSlots next(tiles, split + ROUND * SPLITS);
    fetched.fetch(tiles, slots, warp, is_quantised), slots = next;
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) shared.queries[i / 2][i % 2][threadIdx.x] = attention.queries[i / 2][i % 2];
  }
#pragma unroll
  for (int o = 0; o < OCTETS && HAS_TAIL; ++o) shared.query_tails[o][threadIdx.x] = query_tails[o];
  if (__builtin_expect(!compressed_lens && compressed_width > LONG_LIST, 0))
    tiles.compressed_length = lists.compressed.end(row);

#pragma unroll 1
  for (int first = split;; first += ROUND * SPLITS) {
    if (!FETCHES_AHEAD) fetched.fetch(tiles, slots, warp, is_quantised);
    const int count = (tiles.count() - first + SPLITS - 1) / SPLITS;
    const Keys keys = fetched.unpack(!is_quantised   ? 0
                                     : FETCHES_AHEAD ? ROUND
                                                     : count,
                                     [&](int j) { return tiles.shift(RoundSlots::tile(first, j)); });
    if (FETCHES_AHEAD) {
      fetched.fetch(tiles, slots, warp, is_quantised), slots = {tiles, first + 2 * ROUND * SPLITS};
      if (__any_sync(ALL_LANES, keys.is_key[0])) attention.recall_queries(), attention.add(keys, ROUND, score_scale);
    } else {
      attention.add(keys, count, score_scale);
    }
    if (count <= ROUND) break;
    if (!FETCHES_AHEAD) slots = {tiles, first + ROUND * SPLITS};
  }
  const float sink = sinks ? sinks[min(own_head, HEADS - 1)] : minus_infinity();
  attention.hand_over(split);
  if (warp < WARPS * PIECES / SPLITS) finish(shared, split, sink, own_head < HEADS, out + (row * HEADS + own_head) * V);
}
