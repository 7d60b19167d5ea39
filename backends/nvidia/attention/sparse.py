"""The launch for sparse.cu."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2, clamp, floor_pow2
from backends.nvidia.attention.lists import LIST_TYPES, list_defines, list_scalars
from backends.nvidia.runtime import nvrtc


class Tiling(NamedTuple):
    splits: int
    octets: int = 2
    """Of heads, in a cluster. The bits do not depend on it."""
    round: int = 2
    """Tiles of 16 slots that a block attends to at once. With more than two, it has an SM to itself."""


def _tiling(target: Target, rows: int, heads: int, slots: int) -> Tiling:
    num_sms, clusters = target.platform.num_sms, rows * cdiv(heads, 16)
    if target.invariant:
        return Tiling(splits=4, octets=1 if ceil_pow2(clusters) * 8 <= num_sms else 2)
    # Clusters of eight whole SMs are sure of a place only on half of the GPU.
    for octets in (1, 2):
        if ceil_pow2(rows) * cdiv(heads, 8 * octets) * 16 <= num_sms:
            return Tiling(splits=8, octets=octets, round=5)
    # An SM holds two blocks, but only clusters of two are packed well. On a busy GPU, a lone round repays no block.
    room, rounds = max(num_sms // clusters, 2) if clusters <= num_sms else 1, cdiv(slots, 32)
    return Tiling(splits=floor_pow2(clamp(min(room, rounds if room >= 8 else rounds // 2), 1, 8)))


def launcher(target: Target, q: Tensor, *lists: Any, softmax_scale: float, **given: Any) -> Run:
    (rows, heads, _), slot_lists = q.shape, [slots for slots in lists[1::2] if slots is not None]
    tiling = target.tiling(_tiling(target, rows, heads, sum(slots.shape[1] for slots in slot_lists)))
    shared = tiling.octets * (46 if tiling.round > 2 else 36) * 1024
    module = nvrtc.load(
        target,
        __file__,
        q.device,
        **list_defines(q, lists[0]),
        MAY_BE_WIDE=any(slots.element_size() == 8 for slots in slot_lists),
        WINDOW_MAY_END=given.get("window_lens") is not None,
        SPLITS=tiling.splits,
        OCTETS=tiling.octets,
        ROUND=tiling.round,
        SHARED_BYTES=shared,
    )
    blocks = rows * cdiv(heads, 8 * tiling.octets) * tiling.splits
    scalars = *list_scalars(*lists, **given), softmax_scale * math.log2(math.e)
    name = "hal_sparse_mla_decode_cluster_sm90"
    return nvrtc.Launch(module, name, blocks, 256, LIST_TYPES + "f", *scalars, shared=shared)
