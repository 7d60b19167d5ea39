// How dense_wgmma.cu shares a call out. Items go by request, then split, then block of query rows.
//
// Defined by the caller: PAGE_SIZE, CHUNK and MOST_SPLITS.

#pragma once
#include "attend.cuh"
#include "tokens.cuh"

// In whole pairs of tiles. A request without tokens has one tile, of holes.
struct Splits {
  int length, tiles, each, count;

  __device__ Splits(int given, int longest) : length(min(max(given, 0), longest)) {
    tiles = max((length + TILE - 1) / TILE, 1);
    each = max(CHUNK / TILE, (tiles + 2 * MOST_SPLITS - 1) / (2 * MOST_SPLITS) * 2);
    count = (tiles + each - 1) / each;
  }
};

// The requests of a launch. The partial results are [requests, room, ROWS, V], and strides are in bytes.
struct Batch {
  const char *q, *kv_cache;
  const int *page_table, *seq_lens;
  Half* partials;
  float2* softmaxes;
  Half* out;
  int first_request, requests, longest, room, last_page;
  long long table_width, page_stride, token_stride;
};

// An item and its tiles, which count from `first`.
struct Share {
  const Batch& batch;
  Item item;
  int length, first, end;

  __device__ int count() const { return end - first; }
  __device__ unsigned position(int tile, int place) const { return (first + tile) * TILE + place; }
  __device__ Slot slot(int tile, int place) const {
    const int* entry = batch.page_table + item.request * batch.table_width + position(tile, place) / PAGE_SIZE;
    Slot slot;
    load_if(position(tile, place) < length, slot.low, (const char*)entry);
    return slot;
  }
  __device__ Token token(int tile, int place, Slot slot) const {
    const unsigned page = min(slot.low, (unsigned)batch.last_page), at = position(tile, place);  // Whatever it holds.
    return {batch.kv_cache + page * batch.page_stride + at % PAGE_SIZE * batch.token_stride, 0, at < length};
  }
  __device__ int shift(int) const { return 0; }

  __device__ void add_to(Planner& planner) const {
    const char* queries = batch.q + ((long long)item.request * ROWS + item.first_row) * ROW_BYTES;
    planner.add(item, queries, min(TILE, ROWS - item.first_row), 0, count(), [&](int tile, const char*(&tokens)[2]) {
      find_tokens(*this, tile, tokens);
      return length - (QUERIES - 1) - (first + tile) * TILE;
    });
  }
};

// The items of 32 requests from `base` on, for a whole warp. A lane knows one request.
struct Items {
  const Batch& batch;
  int base, length, end;

  __device__ Items(const Batch& batch, int base) : batch(batch), base(base) {
    const bool is_request = base + threadIdx.x % 32 < batch.requests;
    length = is_request ? __ldcg(batch.seq_lens + batch.first_request + base + threadIdx.x % 32) : 0;
    end = warp_inclusive_sum(is_request ? Splits(length, batch.longest).count * ROW_BLOCKS : 0);
  }
  __device__ int count() const { return __shfl_sync(ALL_LANES, end, 31); }
  __device__ int most_tiles() const {
    const Splits splits(length, batch.longest);
    return __reduce_max_sync(ALL_LANES, min(splits.each, splits.tiles));
  }

  // A request of one split goes straight to `out`.
  __device__ Share share(int index) const {
    const int owner = __popc(__ballot_sync(ALL_LANES, end <= index)), in_group = base + owner;
    const Splits splits(__shfl_sync(ALL_LANES, length, owner), batch.longest);
    const unsigned own = index - __shfl_sync(ALL_LANES, end, owner) + splits.count * ROW_BLOCKS;
    const int request = batch.first_request + in_group, split = own / ROW_BLOCKS, first_row = own % ROW_BLOCKS * TILE;
    const long long row = (in_group * batch.room + split) * ROWS + first_row;
    Item item = {batch.partials + row * V, batch.softmaxes + row, request, first_row};
    if (splits.count == 1) item.out = batch.out + ((long long)request * ROWS + first_row) * V, item.softmaxes = nullptr;
    return {batch, item, splits.length, split * splits.each, min((split + 1) * splits.each, splits.tiles)};
  }
};
