"""transformers' cosines and sines as the table that the ops take, with a row for each token."""

from typing import NamedTuple

import torch
from torch import Tensor

import ops


class Angles(NamedTuple):
    positions: Tensor
    cos_sin: Tensor


def angles_of(cos: Tensor, sin: Tensor, batch: int) -> Angles:
    """From two [B or 1, S, pairs]."""
    table = torch.cat([cos, sin], -1).float().flatten(0, 1)
    rows = torch.arange(table.shape[0], device=table.device).view(cos.shape[:2])
    return Angles(rows.expand(batch, -1).flatten(), table)


def rotated(x: Tensor, angles: Angles, inverse: bool = False) -> Tensor:
    """x [B, S, heads, D] with its last pairs of neighbours turned."""
    offset = x.shape[-1] - angles.cos_sin.shape[1]
    return ops.rope(x.flatten(0, 1), *angles, interleaved=True, offset=offset, inverse=inverse).view(x.shape)
