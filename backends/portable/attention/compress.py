"""`compress_kv`: a program keeps one token, and pools the window if that token ends one.

A token gives the same values from this call's rows as from the state, so prefill and decode give the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.checks import has_aligned_rows
from backends.common.launch import Run, Target, ceil_pow2, clamp
from backends.portable.attention.entries import entry_arguments, store_entry
from backends.portable.attention.prepare import normalised
from backends.portable.rope.rotation import hadamard, last_angles, last_columns, table_rows, with_last_rotated
from backends.portable.runtime.device import begin
from backends.portable.runtime.launch import Launch
from backends.portable.runtime.pages import in_cache
from backends.portable.runtime.rows import Rows, reading, row_starts, unit_of
from ops.attention.entries import default_fp8

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_AT_RUN_TIME = [
    "kv_stride",
    "score_stride",
    "request_stride",
    "column_stride",
    "last_request",
    "last_column",
    "last_page",
]


@triton.jit
def _run_of_rows(positions, requests, row, position, request, MOST: tl.constexpr):
    """How many rows, from this one back, hold its request's latest tokens."""
    age = tl.arange(0, triton.next_power_of_2(MOST))
    is_same_request = tl.load(requests + row - age, age <= row) == request
    continues = (age <= row) & is_same_request & (tl.load(positions + row - age, age <= row) == position - age)
    return tl.min(tl.where(continues, MOST, age))


@triton.jit
def _either(condition, first, second, ALIGNMENT: tl.constexpr):
    """`tl.where` for pointers into two tensors, which Triton 3.6 cannot compile for AMD."""
    chosen = tl.where(condition, first.to(tl.int64), second.to(tl.int64)).to(first.dtype)
    return tl.multiple_of(chosen, (ALIGNMENT, ALIGNMENT))


@triton.jit(do_not_specialize=[*_AT_RUN_TIME, "capacity", "last_position"])
def hal_compress_kv(
    kv,
    score,
    ape,
    norm_weight,
    positions,
    cos_sin,
    state,
    state_slots,
    state_table,
    requests,
    cache,
    slots,
    kv_stride,
    score_stride,
    request_stride,  # These four are the table's.
    column_stride,
    last_request,
    last_column,
    last_page,
    capacity,
    last_position,
    eps,
    D: tl.constexpr,
    W: tl.constexpr,
    RATIO: tl.constexpr,
    R: tl.constexpr,
    HADAMARD: tl.constexpr,
    LAYOUT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,  # These four are the state's.
    PAGE_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    UNIT: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    WINDOW: tl.constexpr = RATIO * W // D
    row, columns = tl.program_id(0), last_columns(D, BLOCK_D)
    begin(PROLOGUE)
    position, request = tl.load(positions + row).to(tl.int64), tl.load(requests + row)
    state_slot, slot = tl.load(state_slots + row).to(tl.int64), tl.load(slots + row)
    phase = (position % RATIO + RATIO) % RATIO

    if (state_slot >= 0) & (state_slot // PAGE_SIZE <= last_page):
        channels = tl.arange(0, W // D)[:, None] * D + columns
        token = tl.load(kv + row_starts(row, kv_stride, None, 0, UNIT) + channels, columns >= 0)
        gate = tl.load(score + row_starts(row, score_stride, None, 0, UNIT) + channels, columns >= 0)
        gate += tl.load(ape + phase * W + channels, columns >= 0)
        place = state + state_slot // PAGE_SIZE * PAGE_STRIDE + state_slot % PAGE_SIZE * ROW_STRIDE
        tl.store(place + channels.to(tl.int64) * COLUMN_STRIDE, token, columns >= 0)
        tl.store(place + (channels + W).to(tl.int64) * COLUMN_STRIDE, gate, columns >= 0)

    if (position >= 0) & (phase == RATIO - 1) & (slot >= 0) & (slot < capacity):
        table = state_table + in_cache(request, last_request).to(tl.int64) * request_stride
        last = tl.minimum(position, 2**31 - 1).to(tl.int32)
        gain = tl.load(norm_weight + columns, columns >= 0, other=0.0)
        cos, sin = last_angles(table_rows(cos_sin, position + 1 - RATIO, last_position, R), R, BLOCK_D)
        new_tokens = _run_of_rows(positions, requests, row, position, request, WINDOW)
        peak = tl.full((1, BLOCK_D), _LOWEST, tl.float32)
        total, pooled = tl.zeros_like(peak), tl.zeros_like(peak)
        for first in range(0, WINDOW, BLOCK_T):
            index = first + tl.arange(0, BLOCK_T)[:, None]  # The oldest token is 0.
            age = WINDOW - 1 - index
            exists, is_new = (age >= 0) & (age <= last), age < new_tokens
            wanted = tl.maximum(last - age, 0)
            listed = table + tl.minimum(wanted // PAGE_SIZE, last_column) * column_stride
            page = in_cache(tl.load(listed), last_page)
            older = state + page.to(tl.int64) * PAGE_STRIDE + (wanted % PAGE_SIZE).to(tl.int64) * ROW_STRIDE
            at_value = _either(is_new, kv + row_starts(row - age, kv_stride, None, 0, UNIT), older, ALIGNMENT)
            at_score = score + row_starts(row - age, score_stride, None, 0, UNIT)
            at_score = _either(is_new, at_score, older + W * COLUMN_STRIDE, ALIGNMENT)
            half, mask = index // RATIO * D + columns, exists & (columns >= 0)
            steps = half if COLUMN_STRIDE == 1 else half.to(tl.int64) * tl.where(is_new, 1, COLUMN_STRIDE)
            values, scores = tl.load(at_value + steps, mask, other=0.0), tl.load(at_score + steps, mask, other=0.0)
            scores += tl.load(ape + index % RATIO * W + half, is_new & mask, other=0.0)
            scores = tl.where(exists, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 0, keep_dims=True))
            weights, decay, peak = tl.exp(scores - new_peak), tl.exp(peak - new_peak), new_peak
            total = total * decay + tl.sum(weights, 0, keep_dims=True)
            pooled = pooled * decay + tl.sum(weights * values, 0, keep_dims=True)
        entry = with_last_rotated(normalised(pooled / total, eps, D) * gain, cos, sin, R)
        store_entry(cache, hadamard(entry) if HADAMARD else entry, slot, capacity, D, LAYOUT)


class Tiling(NamedTuple):
    values: int
    warps: int


def launcher(
    target: Target,
    kv: Tensor,
    score: Tensor,
    ape: Tensor,
    norm_weight: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    state: Tensor,
    state_slots: Tensor,
    state_table: Tensor,
    requests: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    eps: float,
    hadamard: bool,
    fp8_dtype: torch.dtype | None,
) -> Run:
    head_dim, unit, block_d = len(norm_weight), unit_of(kv), ceil_pow2(len(norm_weight))
    kv_rows, score_rows = Rows.of(kv, unit), Rows.of(score, unit)
    window = ceil_pow2(ape.numel() // head_dim)
    tiling = target.tiling(Tiling(values=16384, warps=clamp(window * block_d // 1024, 1, 16)))
    launch = Launch(
        hal_compress_kv,
        target,
        len(kv),
        kv_stride=kv_rows.stride,
        score_stride=score_rows.stride,
        request_stride=state_table.stride(0),
        column_stride=state_table.stride(1),
        last_request=len(state_table) - 1,
        last_column=state_table.shape[1] - 1,
        last_page=len(state) - 1,
        eps=float(eps),
        W=kv.shape[1],
        RATIO=len(ape),
        HADAMARD=hadamard,
        **entry_arguments(target, cache, cos_sin, head_dim, fp8_dtype or default_fp8(cache, head_dim, target.platform)),
        PAGE_SIZE=state.shape[1],
        **dict(zip(("PAGE_STRIDE", "ROW_STRIDE", "COLUMN_STRIDE"), state.stride(), strict=True)),
        UNIT=unit,
        ALIGNMENT=4 * unit if has_aligned_rows(state) else 4,
        BLOCK_T=clamp(tiling.values // block_d, 1, window),
        num_warps=tiling.warps,
    )
    return reading(launch, kv_rows, score_rows)
