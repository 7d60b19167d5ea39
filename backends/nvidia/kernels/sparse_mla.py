"""The launch for sparse_mla.cu."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backends._planning import Run, Target, allocator, cdiv, clamp, floor_pow2
from backends.nvidia.kernels import nvrtc
from ops.sparse import is_packed

_SHARED_BYTES = 55 * 1024


class Tiling(NamedTuple):
    splits: int


def _splits(clusters: int, tiles: int, cores: int) -> int:
    """A core holds two blocks, but only clusters of two are packed well. On a busy GPU, a lone tile repays no block."""
    room = max(cores // clusters, 2) if clusters <= cores else 1
    return floor_pow2(clamp(min(room, tiles if room >= 8 else tiles // 2), 1, 8))


def _scalars(cache: Tensor | None, slots: Tensor | None) -> tuple[int, ...]:
    if cache is None or slots is None:
        return 0, 0, 0, 0
    page_stride, token_stride = (stride * cache.element_size() for stride in cache.stride()[:2])
    return page_stride, token_stride, slots.shape[1], min(len(cache) * cache.shape[1], 2**31 - 1)


def plan(target: Target, q: Tensor, *lists: Any, softmax_scale: float, **_: Any) -> Run:
    clusters, (window, compressed) = len(q) * cdiv(q.shape[1], 16), lists[::2]
    tiles = sum(cdiv(slots.shape[1], 32) for slots in lists[1::2] if slots is not None)
    tiling = target.tiling(Tiling(4 if target.invariant else _splits(clusters, tiles, target.platform.cores)))
    module = nvrtc.load(
        "sparse_mla.cu",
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
    launch = nvrtc.Launch(module, "attend", clusters * tiling.splits, 256, "qqiiqqiif", *scalars, shared=_SHARED_BYTES)
    new_out = allocator(q.device, q.dtype, *q.shape)

    def run(*tensors: Tensor | None) -> Tensor:
        out = new_out()
        launch(*tensors, out)
        return out

    return run
