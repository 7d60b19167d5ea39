"""`topk_transform`: exact, with ascending positions and each tie going to the lower one.

A program holds a chunk of a row in registers and bisects the bits of the k-th score. A long row goes in
rounds: each chunk keeps its own k best, in order, and the survivors form the next round's row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, ceil_pow2, clamp
from backends.portable.runtime.device import begin, ordered
from backends.portable.runtime.launch import Launch
from ops.indexer import longest_row

_LOWEST = tl.constexpr(-(2**31))


@triton.jit
def _best(keys, is_owned, count, K: tl.constexpr):
    """Which keys are among the K largest, and the place of each among those."""
    # The threshold only rises, and K or more keys stay at or above it. It is done once exactly K do.
    threshold = tl.full((), _LOWEST, tl.int32)
    at_or_above, bit = count, tl.full((), 31, tl.int32)
    while (bit >= 0) & (at_or_above > K):
        trial = threshold ^ (1 << bit)
        reached = tl.sum((keys >= trial).to(tl.int32))
        threshold = tl.where(reached >= K, trial, threshold)
        at_or_above = tl.where(reached >= K, reached, at_or_above)
        bit -= 1
    is_above, is_tied = keys > threshold, (keys == threshold) & is_owned
    room_for_ties = K - tl.sum(is_above.to(tl.int32))
    running = tl.cumsum(is_above.to(tl.int32) + (is_tied.to(tl.int32) << 16), 0)  # Two counts in one scan.
    ties = running >> 16
    return is_above | (is_tied & (ties <= room_for_ties)), (running & 0xFFFF) + tl.minimum(ties, room_for_ties) - 1


@triton.jit(do_not_specialize=["row_stride", "column_stride", "chunks", "longest", "width", "table_width"])
def hal_topk_transform_select(
    scores,  # Ordered keys, after the first round.
    positions,  # None in the first round.
    seq_lens,
    page_table,  # None before the last round.
    starts,
    out,  # Keys, or slots in the last round.
    out_positions,
    row_stride,  # In vectors.
    column_stride,  # Unless there are vectors.
    chunks,
    longest,
    width,
    table_width,
    K: tl.constexpr,
    K_POW2: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ROUND: tl.constexpr,
    IS_LAST: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    row, start = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks * BLOCK
    begin(PROLOGUE)
    length = tl.minimum(tl.maximum(tl.load(seq_lens + row), 0), longest)
    first_column = 0
    if starts is not None:
        first_column = tl.minimum(tl.maximum(tl.load(starts + row), 0), width)
        length = tl.minimum(length, width - first_column)
    for _ in tl.static_range(ROUND):
        length = length // CHUNK * K + tl.minimum(length % CHUNK, K)
    count = tl.minimum(length - start, BLOCK)
    first_out = tl.program_id(0).to(tl.int64) * K
    if count > 0:
        lanes = tl.arange(0, BLOCK)
        columns, is_owned = (start + lanes).to(tl.int64), lanes < count
        if starts is not None and ROUND == 0:
            columns += first_column
        at = row * row_stride * VECTOR + (columns * column_stride if VECTOR == 1 else columns)
        # A mask that ends between vectors would load word by word.
        is_loaded = lanes < tl.cdiv(count, VECTOR) * VECTOR
        if positions is None:
            keys, chosen = ordered(tl.load(scores + at, is_loaded)), start + lanes
        else:
            keys, chosen = tl.load(scores + at, is_loaded), tl.load(positions + at, is_loaded)
        is_kept, place = _best(tl.where(is_owned, keys, _LOWEST), is_owned, count, K)
        tl.store(out_positions + first_out + place, chosen, is_kept)
        if not IS_LAST:
            tl.store(out + first_out + place, keys, is_kept)
    if IS_LAST:
        tl.debug_barrier()  # Mapping the K that were kept is cheaper than mapping the whole chunk under a mask.
        places = tl.arange(0, K_POW2)
        is_filled = places < tl.minimum(count, K)
        kept = tl.load(out_positions + first_out + places, is_filled, other=0, cache_modifier=".cg")
        if page_table is None:
            slots = first_column + kept
        else:
            pages = tl.load(page_table + row * table_width + kept // PAGE_SIZE, is_filled)
            slots = pages * PAGE_SIZE + kept % PAGE_SIZE
        tl.store(out + first_out + places, tl.where(is_filled, slots, -1), places < K)
        tl.store(out_positions + first_out + places, -1, (places < K) & ~is_filled)


class Tiling(NamedTuple):
    chunk: int
    last_block: int
    """The longest row that one program finishes."""
    per_warp: int


def launcher(
    target: Target,
    scores: Tensor,
    seq_lens: Tensor,
    page_table: Tensor | None,
    *,
    k: int,
    page_size: int,
    starts: Tensor | None = None,
) -> Run:
    tiling = target.tiling(Tiling(chunk=4096, last_block=4096, per_warp=512))
    chunk = max(tiling.chunk, 4 * ceil_pow2(k))
    rows, longest = len(scores), longest_row(scores, page_table, page_size)

    def launch_of(
        number: int, is_last: bool, block: int, chunks: int, strides: tuple[int, ...], has_vectors: bool
    ) -> Launch:
        vector = 4 if has_vectors else 1
        return Launch(
            hal_topk_transform_select,
            target,
            rows * chunks,
            row_stride=strides[0] // vector,
            column_stride=strides[1],
            chunks=chunks,
            longest=longest,
            width=scores.shape[1],
            table_width=0 if page_table is None else page_table.shape[1],
            K=k,
            K_POW2=ceil_pow2(k),
            PAGE_SIZE=page_size,
            ROUND=number,
            IS_LAST=is_last,
            CHUNK=chunk,
            BLOCK=block,
            VECTOR=vector,
            num_warps=clamp(block // tiling.per_warp, 1, 32 if target.platform.vendor == "nvidia" else 8),
        )

    rounds: list[tuple[Launch, Run]] = []
    unbuilt: list[Launch] = []
    width, room, strides, is_last = longest, ceil_pow2(longest), scores.stride(), False
    has_vectors = starts is None and strides[1] == 1 and strides[0] % 4 == width % 4 == 0
    while not is_last:
        is_last = room <= max(tiling.last_block, chunk)
        block = max(ceil_pow2(room), 256) if is_last else chunk
        chunks = max(cdiv(width, block), 1)
        launch = launch_of(len(rounds), is_last, block, chunks, strides, has_vectors)
        if has_vectors and not rounds:  # A warm-up at powers of two would never meet the scores that have none.
            unbuilt.append(launch_of(0, is_last, block, chunks, strides, has_vectors=False))
        width, room, strides, has_vectors = chunks * k, cdiv(room, block) * k, (chunks * k, 1), k % 4 == 0
        rounds.append((launch, allocator(scores.device, torch.int32, rows, width)))
    *earlier, (last, _) = rounds

    def run(scores: Tensor, seq_lens: Tensor, page_table: Tensor | None, starts: Tensor | None, *out: Tensor) -> None:
        for launch in unbuilt:
            launch.build(scores, None, seq_lens, None if earlier else page_table, starts, *out)
        unbuilt.clear()
        survivors = None
        for launch, new_row in earlier:
            keys, kept = new_row(), new_row()
            launch(scores, survivors, seq_lens, None, starts, keys, kept)
            scores, survivors = keys, kept
        last(scores, survivors, seq_lens, page_table, starts, *out)

    return run
