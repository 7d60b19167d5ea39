"""The launch for topk.cu."""

import functools
from typing import NamedTuple

from torch import Tensor

from backends.common.checks import has_aligned_rows
from backends.common.launch import Run, Target, cdiv, ceil_pow2, clamp, floor_pow2
from backends.nvidia.runtime import nvrtc
from ops.indexer import longest_row

_MAX_QUADS, _MAX_THREADS = 8, 1024
_MAX_IN_REGISTERS = 4 * _MAX_QUADS * _MAX_THREADS
_MAX_K_IN_SHARED, _MAX_CACHED_PAGES = 4096, 4096
_FIXED_SHARED_BYTES = 11 * 1024
"""Two histograms, the ranked candidates and the warps' sums."""

# Measured by graph replay on an H200, at k = 512.
_MAX_UNGROUPED = 16384
"""Up to here one selection is faster than two."""
_MIN_SCORES_A_BLOCK = 8192
_CROWD = 1024
"""From so many rows on, what counts is the work for each and not its latency."""


class Tiling(NamedTuple):
    group: int
    """Scores that share a maximum, or 1 for a row that is selected from directly."""
    blocks: int
    """That share a row. One serves a row without groups, unless k is too large for shared memory."""
    threads: int = 0
    """By default as many as the selections need."""
    resident: int = 0
    """Blocks on an SM. By default they have 1024 threads between them."""


def _tiling(target: Target, rows: int, capacity: int, k: int) -> Tiling:
    room = nvrtc.blocks_per_cluster(rows, target.platform.num_sms)
    blocks = floor_pow2(clamp(min(room, capacity // _MIN_SCORES_A_BLOCK), 1, 8))
    if k > _MAX_K_IN_SHARED:
        return Tiling(group=1, blocks=blocks)
    if rows >= _CROWD and capacity <= 4096 and k <= 1024:
        return Tiling(group=1, blocks=1, threads=256, resident=6 if capacity <= 2048 else 4)
    if capacity <= clamp(32 * k, _MAX_UNGROUPED, _MAX_IN_REGISTERS):
        return Tiling(group=1, blocks=1)
    # Larger groups shrink the first selection and widen the second, so the two are made about equal.
    group = 8
    while capacity // group > clamp(k * group, 4096, _MAX_IN_REGISTERS):
        group *= 2
    return Tiling(group=group, blocks=blocks)


def launcher(
    target: Target,
    scores: Tensor,
    seq_lens: Tensor,
    page_table: Tensor | None,
    *,
    k: int,
    page_size: int,
    starts: Tensor | None = None,
    is_ordered: bool = True,
) -> Run:
    (rows, width), pages = scores.shape, 0 if page_table is None else page_table.shape[1]
    longest, has_lists = longest_row(scores, page_table, page_size), k <= _MAX_K_IN_SHARED
    capacity = ceil_pow2(longest)  # Builds follow the sizes' powers of two, so that there are few.
    group, blocks, threads, resident = target.tiling(_tiling(target, ceil_pow2(rows), capacity, k))
    maxima, candidates = (capacity // group, k * group) if group > 1 else (0, capacity)
    blocks = 1 if group == 1 and has_lists else blocks

    # Fewer warps pass the barriers sooner, and two such blocks share an SM.
    largest = max(maxima, candidates)
    threads = threads or (512 if k <= 512 and largest <= (16384 if blocks == 1 else 8192) else _MAX_THREADS)
    maxima_quads = cdiv(maxima, 4 * threads)
    cached_pages = 0 if page_table is None else min(cdiv(capacity, page_size), _MAX_CACHED_PAGES)
    shared = _FIXED_SHARED_BYTES + (8 + 16 * maxima_quads) * threads + 16 * k * has_lists + 4 * cached_pages
    module = nvrtc.load(
        target,
        __file__,
        scores.device,
        K=k,
        PAGE_SIZE=0 if page_table is None else page_size,
        HAS_STARTS=starts is not None,
        IS_ALIGNED=starts is None and has_aligned_rows(scores, 1) and width % 4 == 0,
        IS_ORDERED=is_ordered,
        THREADS=threads,
        BLOCKS=blocks,
        RESIDENT=resident or _MAX_THREADS // threads,
        READS_AHEAD=group == 1 and ceil_pow2(rows) < _CROWD,
        GROUP=group,
        SCORE_QUADS=min(ceil_pow2(cdiv(candidates, 4 * threads)), _MAX_QUADS) if has_lists else 0,
        MAXIMA_QUADS=maxima_quads,
        IN_FLIGHT=min(max(maxima * group // (4 * threads * blocks), group // 4, 1), 8),
        CACHED_PAGES=cached_pages,
        SHARED_BYTES=shared,
    )
    scalars = *scores.stride(), pages, longest, width
    return nvrtc.Launch(
        module, "hal_topk_transform_select_sm90", rows * blocks, threads, "qqqii", *scalars, shared=shared
    )


unordered_launcher = functools.partial(launcher, is_ordered=False)
