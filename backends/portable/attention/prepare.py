"""`qkv_prepare`: the first programs take a token's kv each, and the others a run of q's heads."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2, clamp
from backends.portable.attention.entries import entry_arguments, store_entry
from backends.portable.rope.rotation import last_angles, last_columns, prefetch_angles, table_rows, with_last_rotated
from backends.portable.runtime.device import begin, rounded
from backends.portable.runtime.launch import Launch
from backends.portable.runtime.rows import Rows, reading, row_starts, unit_of, unspecialised

_FEW_VALUES, _MANY_VALUES = 2**17, 2**21
"""Of q. Up to the first a program's latency counts, and beyond the second how fast the GPU starts programs."""


@triton.jit
def normalised(rows, eps, D: tl.constexpr):
    return rows * tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) * (1 / D) + eps)


@triton.jit(do_not_specialize=[*unspecialised("q"), "kv_stride", "capacity", "last_position"])
def hal_qkv_prepare(
    q,
    kv,
    positions,
    cos_sin,
    cache,
    slots,
    kv_weight,
    out,
    M,
    q_stride,
    q_run,
    q_jump,
    kv_stride,
    capacity,
    last_position,
    eps,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    LAYOUT: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    READS_AHEAD: tl.constexpr,
    PROLOGUE: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    program, columns = tl.program_id(0), last_columns(D, BLOCK_D)
    if program < M:
        kv += row_starts(program, kv_stride, None, 0, UNIT)
        if READS_AHEAD:
            PREFETCH(slots + program)
            if kv_weight is not None:
                PREFETCH(kv_weight + tl.minimum(32 * tl.arange(0, 32), D - 1))
            prefetch_angles(cos_sin, positions + program, last_position, R, PREFETCH)
        begin(PROLOGUE)
        position, slot = tl.load(positions + program), tl.load(slots + program)
        key = tl.load(kv + columns, columns >= 0, other=0.0).to(tl.float32)
        gain = None if kv_weight is None else tl.load(kv_weight + columns, columns >= 0, other=0.0)
        key_cos, key_sin = last_angles(table_rows(cos_sin, position, last_position, R), R, BLOCK_D)
        if kv_weight is not None:
            key = normalised(key, eps, D) * gain
        store_entry(cache, with_last_rotated(key, key_cos, key_sin, R), slot, capacity, D, LAYOUT)
    else:
        rows = (program - M) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        mask, heads = (rows < M * HEADS) & (columns >= 0), q + row_starts(rows, q_stride, q_run, q_jump, UNIT)
        begin(PROLOGUE)
        wanted = tl.load(positions + rows // HEADS, rows < M * HEADS, other=0)
        values = tl.load(heads + columns, mask, other=0.0).to(tl.float32)
        cos, sin = last_angles(table_rows(cos_sin, wanted, last_position, R), R, BLOCK_D)
        values = with_last_rotated(normalised(values, eps, D), cos, sin, R)
        tl.store(out + rows.to(tl.int64) * D + columns, rounded(values, out.dtype.element_ty), mask)


class Tiling(NamedTuple):
    values: int
    warps: int


def launcher(
    target: Target,
    q: Tensor,
    kv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    kv_weight: Tensor | None,
    eps: float,
    fp8_dtype: torch.dtype,
) -> Run:
    (tokens, heads, head_dim), unit, block_d = q.shape, unit_of(q), ceil_pow2(q.shape[2])
    q_rows, kv_rows = Rows.of(q, unit), Rows.of(kv, unit)
    size = ceil_pow2(tokens) * heads * block_d
    values = 512 if size <= _FEW_VALUES else 1024 if size <= _MANY_VALUES else 2048
    # The warps decide the order of a head's sum, so they do not follow the batch.
    tiling = target.tiling(Tiling(values=values, warps=clamp(block_d // 512, 1, 4)))
    block_m = max(tiling.values // block_d, 1)
    launch = Launch(
        hal_qkv_prepare,
        target,
        tokens + cdiv(tokens * heads, block_m),
        M=tokens,
        **q_rows.arguments("q"),
        kv_stride=kv_rows.stride,
        eps=float(eps),
        HEADS=heads,
        **entry_arguments(target, cache, cos_sin, head_dim, fp8_dtype),
        UNIT=unit,
        BLOCK_M=block_m,
        READS_AHEAD=bool(target.hooks) and size <= _MANY_VALUES,
        num_warps=tiling.warps,
    )
    return reading(launch, q_rows, kv_rows)
