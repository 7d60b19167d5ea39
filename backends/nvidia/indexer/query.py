"""The launch for query.cu."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2
from backends.nvidia.runtime import nvrtc

_FEW_HEADS = 8192
"""Of all tokens. Up to so many, all blocks start at once."""


class Tiling(NamedTuple):
    width: int
    """A lane's channels. More take fewer instructions in all, and fewer are done sooner."""
    threads: int
    reads_ahead: bool


def launcher(
    target: Target, q: Tensor, weights: Tensor, positions: Tensor, cos_sin: Tensor, *, hadamard: bool, **_: Any
) -> Run:
    tokens, heads, head_dim = q.shape
    size = ceil_pow2(tokens) * heads
    few = Tiling(4, 512 if size >= 2048 else 256, reads_ahead=target.pdl)
    tiling = target.tiling(few if size <= _FEW_HEADS else Tiling(16, 128, reads_ahead=False))
    module = nvrtc.load(
        target,
        __file__,
        q.device,
        HEADS=heads,
        R=cos_sin.shape[1],
        HADAMARD=hadamard,
        IS_FP16=q.dtype == torch.float16,
        WEIGHT_BYTES=weights.itemsize,
        POSITION_BYTES=positions.itemsize,
        WIDTH=tiling.width,
        THREADS=tiling.threads,
        READS_AHEAD=tiling.reads_ahead,
    )
    blocks = cdiv(q.numel(), tiling.width * tiling.threads)
    scalars = *q.stride()[:2], *weights.stride(), tokens * heads, len(cos_sin) - 1, (head_dim * heads) ** -0.5
    return nvrtc.Launch(module, "hal_indexer_query_sm90", blocks, tiling.threads, "qqqqiif", *scalars)
