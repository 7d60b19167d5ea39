// The two slot lists of sparse_mla_decode.
//
// Defined by the caller: what unpack.cuh needs; MAY_BE_WIDE, if a list can be int64; and WINDOW_MAY_END, if that one
// can have lengths.

#pragma once
#include "tokens.cuh"
#include "unpack.cuh"

// Strides are in bytes. Loads bypass L1, so that a kernel may read a list as soon as it is final.
struct List {
  const char *cache, *slots;
  const int* lens;
  long long page_stride, token_stride;
  int width, capacity, slot_bytes, exponent_shift;
  unsigned page_size, multiplier, shift;  // The last two divide by the first.

  __device__ int length(long long row) const { return lens ? min(max(__ldcg(lens + row), 0), width) : width; }
  __device__ const char* entry(long long row, int index) const {
    return slots + (row * width + index) * (MAY_BE_WIDE ? slot_bytes : 4);
  }
  // Past the last slot that is no hole, so that a list padded for the longest context costs little. For 256 threads.
  __device__ int end(long long row) const {
    __shared__ int ends[8];
    int own = 0;
#pragma unroll 8
    for (int index = threadIdx.x; index < width; index += 256)
      own = *(const int*)entry(row, index) != -1 ? index + 1 : own;
    ends[threadIdx.x / 32] = __reduce_max_sync(ALL_LANES, own);
    __syncthreads();
    return __reduce_max_sync(ALL_LANES, ends[threadIdx.x % 8]);
  }
  // What a block needs first.
  __device__ void prefetch(long long row, int thread) const {
    if (lens && thread == 0) prefetch_l2(lens + row);
    if (8 * thread < width) prefetch_l2(entry(row, 8 * thread));
  }
};

struct Lists {
  List window, compressed;

  __device__ void prefetch(long long row, int thread = threadIdx.x) const {
    window.prefetch(row, thread), compressed.prefetch(row, thread);
  }
};

// A kernel's tensors after q, its first scalars, and the `Lists` of them.
#define LIST_TENSORS                                                                                              \
  const char *window_cache, const char *window_slots, const char *compressed_cache, const char *compressed_slots, \
      const float *sinks, const int *window_lens, const int *compressed_lens
#define SCALARS_OF(list, wide, narrow, plain)                                                                  \
  wide list##_page_stride, wide list##_token_stride, narrow list##_width, narrow list##_capacity,              \
      narrow list##_slot_bytes, narrow list##_exponent_shift, plain list##_page_size, plain list##_multiplier, \
      plain list##_shift
#define LIST_SCALARS SCALARS_OF(window, long long, int, unsigned), SCALARS_OF(compressed, long long, int, unsigned)
#define GIVEN_LISTS                                                                                   \
  Lists {                                                                                             \
    {window_cache, window_slots, WINDOW_MAY_END ? window_lens : nullptr, SCALARS_OF(window, , , )}, { \
      compressed_cache, compressed_slots, compressed_lens, SCALARS_OF(compressed, , , )               \
    }                                                                                                 \
  }

#define OWN(choose, field) choose(is_window, lists.window.field, lists.compressed.field)

// A row's tiles of SIZE slots: the window's, then the others.
template <int SIZE>
struct RowTiles {
  const Lists& lists;
  long long row;
  int window_length, compressed_length, in_window;

  __device__ RowTiles(const Lists& lists, long long row, int window_length, int compressed_length)
      : lists(lists),
        row(row),
        window_length(window_length),
        compressed_length(compressed_length),
        in_window((window_length + SIZE - 1) / SIZE) {}
  __device__ RowTiles(const Lists& lists, long long row)
      : RowTiles(lists, row, lists.window.length(row), lists.compressed.length(row)) {}
  __device__ int count() const { return in_window + (compressed_length + SIZE - 1) / SIZE; }
  // It reads past the row's length, so as not to wait for that.
  __device__ Slot slot(int tile, int place) const {
    const bool is_window = tile < in_window;
    const int index = (is_window ? tile : tile - in_window) * SIZE + place, width = OWN(either, width);
    const int slot_bytes = MAY_BE_WIDE ? OWN(either, slot_bytes) : 4;
    const char* entry = OWN(either_wide, entry(row, 0)) + (long long)index * slot_bytes;
    Slot slot;
    load_if(index < width, slot.low, entry);
    if (MAY_BE_WIDE) load_if(index < width && slot_bytes == 8, slot.high, entry + 4);
    return slot;
  }
  __device__ Token token(int tile, int place, Slot slot) const {
    const bool is_window = tile < in_window;
    const int index = (is_window ? tile : tile - in_window) * SIZE + place;
    const unsigned page_size = OWN(either, page_size), multiplier = OWN(either, multiplier),
                   capacity = OWN(either, capacity);
    const unsigned page = (unsigned long long)slot.low * multiplier >> OWN(either, shift),
                   in_page = slot.low - page * page_size;
    const long long token_stride = IS_PACKED ? PACKED_BYTES : OWN(either_wide, token_stride);
    const bool is_listed = index < either(is_window, window_length, compressed_length);
    return {OWN(either_wide, cache) + page * OWN(either_wide, page_stride) + in_page * token_stride,
            HAS_TAIL ? 64 * PACKED_GROUPS : (int)((page_size - in_page) * PACKED_BYTES + in_page * 8),
            is_listed && slot.high == 0 && slot.low < capacity};
  }
  __device__ int shift(int tile) const {
    return tile < in_window ? lists.window.exponent_shift : lists.compressed.exponent_shift;
  }
};
