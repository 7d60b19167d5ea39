// How sparse_wgmma.cu shares a call out. Items go by row, then split, then block of heads.

#pragma once
#include "attend.cuh"
#include "lists.cuh"

// An item's tiles, from `first` to `end`. There are none past a block's last item.
struct __align__(16) Share {
  int index, row, window_length, compressed_length, first, end;

  __device__ bool exists() const { return end > first; }
  __device__ int first_head() const { return (unsigned)index % ROW_BLOCKS * TILE; }
  __device__ int heads() const { return min(TILE, HEADS - first_head()); }
};

// `place(item, row * splits + split, first tile)` says where the result goes. An item without keys gets a tile of
// holes, unless the kernel ONLY_SCORES: there a block has one item, or none in place of an empty one.
template <bool ONLY_SCORES, typename Place>
struct Items {
  const Lists& lists;
  const char* q;
  int rows, splits;
  Place place;

  __device__ Share share(unsigned index) const {
    const int row = index / ROW_BLOCKS / splits, split = index / ROW_BLOCKS % splits;
    const RowTiles<TILE> tiles(lists, row);
    const int each = (tiles.count() + splits - 1) / splits, first = split * each;
    const int end = min(first + each, tiles.count());
    return {(int)index, row, tiles.window_length, tiles.compressed_length, first,
            ONLY_SCORES ? end : max(end, first + 1)};
  }
  __device__ Share after(const Share& last) const {
    const unsigned index = last.index + gridDim.x;
    return ONLY_SCORES || index >= rows * splits * ROW_BLOCKS ? Share{} : share(index);
  }
  __device__ RowTiles<TILE> tiles(const Share& share) const {
    return {lists, share.row, share.window_length, share.compressed_length};
  }
  __device__ const char* queries(const Share& share) const {
    return q + ((long long)share.row * HEADS + share.first_head()) * ROW_BYTES;
  }
  __device__ Item item(const Share& share) const {
    Item item = {nullptr, nullptr, share.row, share.first_head()};
    place(item, (unsigned)share.index / ROW_BLOCKS, share.first);
    return item;
  }
};
