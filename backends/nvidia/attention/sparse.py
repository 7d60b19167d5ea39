"""The launch for sparse.cu."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, clamp, floor_pow2
from backends.nvidia.runtime import nvrtc
from ops.attention.cache import is_packed

_SHARED_BYTES = 55 * 1024


class Tiling(NamedTuple):
    splits: int


def _splits(clusters: int, tiles: int, num_sms: int) -> int:
    """An SM holds two blocks, but only clusters of two are packed well. On a busy GPU, a lone tile repays no block."""
    room = max(num_sms // clusters, 2) if clusters <= num_sms else 1
    return floor_pow2(clamp(min(room, tiles if room >= 8 else tiles // 2), 1, 8))


def _scalars(cache: Tensor | None, slots: Tensor | None) -> tuple[int, ...]:
    if cache is None or slots is None:
        return 0, 0, 0, 0
    page_stride, token_stride = (stride * cache.element_size() for stride in cache.stride()[:2])
    return page_stride, token_stride, slots.shape[1], min(len(cache) * cache.shape[1], 2**31 - 1)


def launcher(target: Target, q: Tensor, *lists: Any, softmax_scale: float, **_: Any) -> Run:
    clusters, (window, compressed) = len(q) * cdiv(q.shape[1], 16), lists[::2]
    tiles = sum(cdiv(slots.shape[1], 32) for slots in lists[1::2] if slots is not None)
    tiling = target.tiling(Tiling(splits=4 if target.invariant else _splits(clusters, tiles, target.platform.num_sms)))
    module = nvrtc.load(
        target,
        __file__,
        q.device,
        HEADS=q.shape[1],
        SPLITS=tiling.splits,
        IS_PACKED=is_packed(window),
        IS_FP16=q.dtype == torch.float16,
        WINDOW_PAGE_SIZE=window.shape[1],
        COMPRESSED_PAGE_SIZE=(window if compressed is None else compressed).shape[1],
        SHARED_BYTES=_SHARED_BYTES,
    )
    scalars = *_scalars(*lists[:2]), *_scalars(*lists[2:]), softmax_scale * math.log2(math.e)
    return nvrtc.Launch(
        module,
        "hal_sparse_mla_decode_cluster_sm90",
        clusters * tiling.splits,
        256,
        "qqiiqqiif",
        *scalars,
        shared=_SHARED_BYTES,
    )
