"""The launch for compress.cu."""

from typing import Any

import torch
from torch import Tensor

from backends.common.checks import has_aligned_rows
from backends.common.launch import Run, Target, cdiv, ceil_pow2
from backends.nvidia.runtime import nvrtc
from hal.base.layout import contiguous_copy

_SHORT_WINDOW, _CHUNKS = 8, 8
_SHORT_TEAMS, _LONG_TEAMS = 512, 32
"""Beyond so many rows a team takes several, since few of them end a window."""


def launcher(target: Target, *tensors: Tensor, eps: float, hadamard: bool, **__: Any) -> Run:
    kv, score, ape, norm_weight, positions, cos_sin, state, state_slots, state_table, _, cache, slots = tensors
    (rows, width), head_dim, (pages, page_size, _) = kv.shape, len(norm_weight), cache.shape
    is_short, slices = ape.numel() == _SHORT_WINDOW * head_dim, head_dim // 128
    span = min(ceil_pow2(cdiv(rows, _SHORT_TEAMS if is_short else _LONG_TEAMS)), len(ape))
    blocks, warps = (1, slices) if is_short else (slices, _CHUNKS)
    module = nvrtc.load(
        target,
        __file__,
        kv.device,
        D=head_dim,
        W=width,
        RATIO=len(ape),
        R=cos_sin.shape[1],
        CHUNKS=1 if is_short else _CHUNKS,
        HADAMARD=hadamard,
        HAS_ONE_ROW=span == 1,
        STATE_PAGE_SIZE=state.shape[1],
        PAGE_SIZE=page_size,
        POSITION_BYTES=positions.element_size(),
        STATE_SLOT_BYTES=state_slots.element_size(),
        SLOT_BYTES=slots.element_size(),
        WEIGHT_BYTES=norm_weight.element_size(),
        WEIGHT_IS_FP16=norm_weight.dtype == torch.float16,
    )
    is_readable = has_aligned_rows(kv, 1) and has_aligned_rows(score, 1)
    token_strides = (kv.stride(0), score.stride(0)) if is_readable else (width, width)
    strides = *token_strides, *state.stride()[:2], *state_table.stride(), cache.stride(0)
    lasts = (size - 1 for size in (*state_table.shape, len(state), len(cos_sin)))
    scalars = *strides, pages * page_size, *lasts, rows, span, eps
    grid = cdiv(rows, span) * blocks
    launch = nvrtc.Launch(module, "hal_compress_kv_sm90", grid, 32 * warps, "qqqqqqqqiiiiiif", *scalars)
    return launch if is_readable else lambda kv, score, *rest: launch(*map(contiguous_copy, (kv, score)), *rest)
