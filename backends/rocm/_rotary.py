"""The rotary table as AITER's HIP kernels read it."""

import torch
from torch import Tensor


def angles_by_row(positions: Tensor, cos_sin: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Dense tables of cosines and of sines in `dtype`, with a row for each token, and int64 positions in them."""
    rows = cos_sin.index_select(0, positions).unflatten(1, (2, -1)).transpose(0, 1)
    cos, sin = rows.new_empty(rows.shape, dtype=dtype).copy_(rows)
    return cos, sin, torch.arange(len(positions), device=positions.device)
