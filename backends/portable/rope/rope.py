"""`rope`: a program takes a run of heads, across the ends of rows."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2
from backends.portable.rope.rotation import interleaved, neighbours, rotated, table_rows
from backends.portable.runtime.device import begin, rounded
from backends.portable.runtime.launch import Launch
from backends.portable.runtime.rows import Rows, reading, row_starts, unit_of, unspecialised

_MOST_VALUES_IN_SMALL_TILES = 2**21


@triton.jit(do_not_specialize=[*unspecialised("x"), "last_position"])
def hal_rope(
    x,
    positions,
    cos_sin,
    out,
    M,  # Heads, of all tokens.
    x_stride,
    x_run,
    x_jump,
    last_position,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    OFFSET: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INVERSE: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    pairs, turning = tl.arange(0, BLOCK_R // 2)[None, :], tl.arange(0, BLOCK_R)[None, :]
    is_pair, is_turning = (rows < M) & (pairs < R // 2), (rows < M) & (turning < R)
    x += row_starts(rows, x_stride, x_run, x_jump, UNIT)
    out += rows.to(tl.int64) * D
    dtype: tl.constexpr = out.dtype.scalar.element_ty
    begin(PROLOGUE)
    position = tl.load(positions + rows // HEADS, rows < M, other=0)
    if R < D:
        columns = tl.arange(0, BLOCK_D)[None, :]
        is_fixed = (rows < M) & ((columns < OFFSET) | ((columns >= OFFSET + R) & (columns < D)))
        fixed = tl.load(x + columns, is_fixed)
    if INTERLEAVED:
        a, b = neighbours(tl.load(x + OFFSET + turning, is_turning))
    else:
        a, b = tl.load(x + OFFSET + pairs, is_pair), tl.load(x + OFFSET + R // 2 + pairs, is_pair)
    angles = table_rows(cos_sin, position, last_position, R) + pairs
    cos, sin = tl.load(angles, is_pair), tl.load(angles + R // 2, is_pair)
    if R < D:
        tl.store(out + columns, fixed, is_fixed)
    a, b = rotated(a.to(tl.float32), b.to(tl.float32), cos, -sin if INVERSE else sin)
    if INTERLEAVED:
        tl.store(out + OFFSET + turning, rounded(interleaved(a, b), dtype), is_turning)
    else:
        tl.store(out + OFFSET + pairs, rounded(a, dtype), is_pair)
        tl.store(out + OFFSET + R // 2 + pairs, rounded(b, dtype), is_pair)


class Tiling(NamedTuple):
    values: int
    warps: int


def launcher(
    target: Target, x: Tensor, positions: Tensor, cos_sin: Tensor, *, interleaved: bool, offset: int, inverse: bool
) -> Run:
    (tokens, heads, head_dim), unit = x.shape, unit_of(x)
    is_small = ceil_pow2(tokens) * heads * head_dim <= _MOST_VALUES_IN_SMALL_TILES
    x_rows, tiling = Rows.of(x, unit), target.tiling(Tiling(values=1024 if is_small else 2048, warps=4))
    block_m = max(tiling.values // ceil_pow2(head_dim), 1)
    launch = Launch(
        hal_rope,
        target,
        cdiv(tokens * heads, block_m),
        M=tokens * heads,
        **x_rows.arguments("x"),
        last_position=len(cos_sin) - 1,
        HEADS=heads,
        D=head_dim,
        R=cos_sin.shape[1],
        OFFSET=offset,
        INTERLEAVED=interleaved,
        INVERSE=inverse,
        UNIT=unit,
        BLOCK_M=block_m,
        BLOCK_D=ceil_pow2(head_dim),
        BLOCK_R=ceil_pow2(cos_sin.shape[1]),
        num_warps=tiling.warps,
    )
    return reading(launch, x_rows)
