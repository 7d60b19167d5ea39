"""`indexer_query`: a program takes a run of heads, across the ends of rows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2, clamp
from backends.portable.rope.rotation import (
    guessed_angles,
    hadamard,
    last_angles,
    last_columns,
    prefetch_angles,
    table_rows,
    with_last_rotated,
)
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin
from backends.portable.runtime.launch import Launch
from backends.portable.runtime.rows import Rows, reading, row_starts, unit_of, unspecialised

_FEW_HEADS, _MANY_HEADS = 256, 8192
"""Of all tokens. Up to the first each has a program, and up to the second all programs start at once."""


@triton.jit(do_not_specialize=[*unspecialised("q"), "token_stride", "head_stride", "last_position"])
def hal_indexer_query(
    q,
    weights,
    positions,
    cos_sin,
    new_q,
    new_weights,
    M,  # Heads, of all tokens.
    q_stride,
    q_run,
    q_jump,
    token_stride,  # These two are the weights'.
    head_stride,
    last_position,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    HADAMARD: tl.constexpr,
    ENCODING: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    READS_AHEAD: tl.constexpr,
    PROLOGUE: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    rows, columns = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), last_columns(D, BLOCK_D)
    mask, tokens = (rows < M)[:, None] & (columns >= 0), rows // HEADS
    q += row_starts(rows, q_stride, q_run, q_jump, UNIT)[:, None] + columns
    weights += tokens.to(tl.int64) * token_stride + (rows % HEADS).to(tl.int64) * head_stride
    if READS_AHEAD:
        guess = prefetch_angles(cos_sin, positions + tl.program_id(0) * BLOCK_M // HEADS, last_position, R, PREFETCH)
    begin(PROLOGUE)
    position = tl.load(positions + tokens, rows < M, other=0)
    values, weight = tl.load(q, mask, other=0.0).to(tl.float32), tl.load(weights, rows < M).to(tl.float32)
    angles = table_rows(cos_sin, position, last_position, R)[:, None]
    if READS_AHEAD and BLOCK_M == 1:
        cos, sin = guessed_angles(angles, guess, R, BLOCK_D)
    else:
        cos, sin = last_angles(angles, R, BLOCK_D)
    values = with_last_rotated(values, cos, sin, R)
    stored, scale = fp8.quantised(hadamard(values) if HADAMARD else values, ENCODING, False)
    tl.store(new_q + rows.to(tl.int64)[:, None] * D + columns, stored, mask)
    tl.store(new_weights + rows, weight * scale * (D * HEADS) ** -0.5, rows < M)


class Tiling(NamedTuple):
    values: int
    warps: int


def launcher(
    target: Target,
    q: Tensor,
    weights: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    hadamard: bool,
    fp8_dtype: torch.dtype | None,
) -> Run:
    (tokens, heads, head_dim), unit, block_d = q.shape, unit_of(q), ceil_pow2(q.shape[2])
    q_rows, size = Rows.of(q, unit), ceil_pow2(tokens) * heads
    one_head = Tiling(values=block_d, warps=clamp(block_d // 256, 1, 4))
    tiling = target.tiling(one_head if size <= _FEW_HEADS else Tiling(values=1024, warps=4))
    block_m = max(tiling.values // block_d, 1)
    launch = Launch(
        hal_indexer_query,
        target,
        cdiv(tokens * heads, block_m),
        M=tokens * heads,
        **q_rows.arguments("q"),
        token_stride=weights.stride(0),
        head_stride=weights.stride(1),
        last_position=len(cos_sin) - 1,
        HEADS=heads,
        D=head_dim,
        R=cos_sin.shape[1],
        HADAMARD=hadamard,
        ENCODING=fp8.encoding(fp8_dtype or target.platform.fp8_dtype, target.platform),
        UNIT=unit,
        BLOCK_M=block_m,
        BLOCK_D=block_d,
        READS_AHEAD=bool(target.hooks) and size <= _MANY_HEADS,
        num_warps=tiling.warps,
    )
    return reading(launch, q_rows)
