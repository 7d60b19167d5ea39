"""`fused_moe` on MXFP4: on mxfp4_token.cu for a few tokens, else sorted and on mxfp4_tiles.cu."""

import functools
import math
from typing import Any

from torch import Tensor

from backends.common.launch import Run, Target
from backends.nvidia.moe import mxfp4_tiles, mxfp4_token
from backends.nvidia.moe.mxfp4_weights import Weights

_MOST_UNSORTED_TOKENS = 8


def _launcher(
    rounds: bool, target: Target, x: Tensor, w13: Any, w2: Any, _: Tensor, ids: Tensor, *, limit: Any, **__: Any
) -> Run:
    """Both ways give the same bits, unless the activations are rounded and the target is not invariant."""
    gemms = Weights(w13, is_down=False), Weights(w2, is_down=True)
    is_few = len(x) <= _MOST_UNSORTED_TOKENS and mxfp4_token.fits(target, gemms, ids.shape[1])
    plan = mxfp4_token.plan if is_few else mxfp4_tiles.plan
    return plan(target, x, gemms, ids, math.inf if limit is None else limit, rounds)


w4a16, w4a8 = (functools.partial(_launcher, rounds) for rounds in (False, True))
