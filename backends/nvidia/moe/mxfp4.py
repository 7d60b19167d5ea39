"""`fused_moe` on MXFP4: on mxfp4_token.cu for a few tokens, else sorted and on mxfp4_tiles.cu."""

import math
from typing import Any

from torch import Tensor

from backends.common.launch import Run, Target
from backends.nvidia.moe import mxfp4_tiles, mxfp4_token

_MOST_UNSORTED_TOKENS = 8


def _limit(limit: float | None) -> float:
    return math.inf if limit is None else limit


def w4a16(target: Target, x: Tensor, w13: Tensor, w2: Tensor, _: Tensor, ids: Tensor, *, limit: Any, **__: Any) -> Run:
    """Both ways give the same bits."""
    if len(x) <= _MOST_UNSORTED_TOKENS and mxfp4_token.fits(target, w13, w2, ids):
        return mxfp4_token.plan(target, x, w13, w2, ids, _limit(limit))
    return mxfp4_tiles.plan(target, x, w13, w2, ids, _limit(limit), is_fp8=False)


def w4a8(target: Target, x: Tensor, w13: Tensor, w2: Tensor, _: Tensor, ids: Tensor, *, limit: Any, **__: Any) -> Run:
    return mxfp4_tiles.plan(target, x, w13, w2, ids, _limit(limit), is_fp8=True)
