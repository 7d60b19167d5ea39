"""Tensors are [S, B, heads, D], in any strides. The rotary width is D or D / 2, and is guessed from the table's."""

import torch
from standin_kit import rotary
from standin_kit.library import abort_unless, require

from aiter._library import library

_NEOX = 0


def _rotated(sign, x, cos, sin, positions, rotate_style, reuse_freqs_front_part, nope_first):
    require(x.dim() == cos.dim() == 4 and positions.dim() == 2, "too few arguments for the kernel", TypeError)
    require(x.shape[1] == 1 and reuse_freqs_front_part and not nope_first, "not imitated", NotImplementedError)
    width = x.shape[3] // 2 if cos.shape[3] == x.shape[3] // 4 else x.shape[3]
    require(width & (width - 1) == 0, "arange's range must be a power of 2")
    abort_unless(cos.shape[3] >= width // 2, "illegal memory access: past a row of the table")
    abort_unless(((positions >= 0) & (positions < len(cos))).all(), "illegal memory access: position")
    sin = sin.as_strided(cos.shape, cos.stride())  # It is told only the cosines' strides.
    cos, sin = (table[positions[:, 0], 0, 0, : width // 2].float() for table in (cos, sin))
    front = rotary.turned(x[:, 0, :, :width], cos, sign * sin, interleaved=rotate_style != _NEOX)
    return torch.cat([front.to(x.dtype)[:, None], x[..., width:]], 3)


@library.function
def rope_cached_positions_fwd(x, cos, sin, positions, rotate_style, reuse_freqs_front_part, nope_first):
    return _rotated(1, x, cos, sin, positions, rotate_style, reuse_freqs_front_part, nope_first)


@library.function
def rope_cached_positions_bwd(x, cos, sin, positions, rotate_style, reuse_freqs_front_part, nope_first):
    return _rotated(-1, x, cos, sin, positions, rotate_style, reuse_freqs_front_part, nope_first)


library.hide_missing(globals())
