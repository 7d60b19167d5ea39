"""Rotary position embedding."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import is_power_of_two, require, within_int32
from backends.rocm import BELOW_OURS, declare

_MODULE = "aiter.ops.triton.rope.rope"


def _rope_takes(platform: hal.Platform, x: Tensor, positions: Tensor, cos_sin: Tensor, **_: Any) -> str | None:
    width = cos_sin.shape[1]
    return require(
        (width >= 16 and is_power_of_two(width), "R to be a power of two from 16 up"),
        (x.shape[1] < 2**16 and len(x) < 2**20, "fewer than 2^16 heads and 2^20 rows, which its grid holds"),
        within_int32(x, cos_sin),
    )


@declare(
    "rope",
    "aiter",
    needs={"forward": f"{_MODULE}:rope_cached_positions_fwd", "backward": f"{_MODULE}:rope_cached_positions_bwd"},
    accepts=_rope_takes,
    priority=BELOW_OURS,  # It is a Triton kernel like ours, and a part of a head costs it two copies.
)
def rope(
    lib: SimpleNamespace,
    x: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    interleaved: bool,
    offset: int,
    inverse: bool,
) -> Tensor:
    channels = slice(offset, offset + cos_sin.shape[1])
    cos, sin = cos_sin[:, None, None].chunk(2, 3)
    rotate = lib.backward if inverse else lib.forward  # A rotation's gradient is its inverse.
    turned = rotate(x[:, None, :, channels], cos, sin, positions[:, None], int(interleaved), True, False)[:, 0]
    if turned.shape == x.shape:
        return turned
    out = x.clone(memory_format=torch.contiguous_format)
    out[..., channels] = turned
    return out
