"""`sparse_cache_write`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin, rounded
from backends.portable.runtime.pages import copying, launch_over_slots, locate
from ops.attention import cache as layout

VALUE_BYTES, QUANTISED, GROUP = map(tl.constexpr, (layout.VALUE_BYTES, layout.QUANTISED, layout.GROUP))
V32_D, V32_QUANTISED, V32_GROUP = map(tl.constexpr, (layout.V32_D, layout.V32_QUANTISED, layout.V32_GROUP))
V32_ROTARY_START, V32_BYTES = map(tl.constexpr, (layout.V32_ROTARY_START, layout.V32_BYTES))


@triton.jit
def store_packed(cache, values, groups, pages, places, is_kept, PAGE_SIZE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
                 ENCODING: tl.constexpr):  # fmt: skip
    """Packs fp32 `values` [any, 64]. A token is eight groups, of which the last is the rotary part.

    `groups` [any] says which one each row is. `pages`, `places` and `is_kept` come from `locate`, per row or not.
    """
    columns = tl.arange(0, GROUP)[None, :]
    stored, scale = fp8.quantised(values, ENCODING, True)
    starts = pages * PAGE_STRIDE + places * VALUE_BYTES + groups * GROUP
    tl.store(cache + starts[:, None] + columns, stored, (is_kept & (groups < 7))[:, None])
    halves = pages * (PAGE_STRIDE // 2) + places * (VALUE_BYTES // 2) + QUANTISED // 2 + tl.zeros_like(groups)
    at_rotary = fp8.typed(cache, tl.bfloat16) + halves[:, None] + columns
    tl.store(at_rotary, rounded(values, tl.bfloat16), (is_kept & (groups == 7))[:, None])
    exponents = tl.where(groups < 7, scale.to(tl.int32, bitcast=True) >> 23, 0).to(tl.uint8)
    tl.store(cache + pages * PAGE_STRIDE + PAGE_SIZE * VALUE_BYTES + places * 8 + groups, exponents, is_kept)


@triton.jit(do_not_specialize=["M", "capacity"])
def hal_sparse_cache_write_pack(
    kv,
    cache,
    slots,
    M,
    capacity,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ENCODING: tl.constexpr,
    IS_V32: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    GROUPS: tl.constexpr = 4 if IS_V32 else 8
    WIDTH: tl.constexpr = V32_GROUP if IS_V32 else GROUP
    index, columns = tl.arange(0, GROUPS * BLOCK_M), tl.arange(0, WIDTH)[None, :]
    rows, groups = tl.program_id(0).to(tl.int64) * BLOCK_M + index // GROUPS, index % GROUPS
    at_rows, is_row = kv + rows[:, None] * (V32_D if IS_V32 else GROUPS * WIDTH), (rows < M)[:, None]
    begin(PROLOGUE)
    values = tl.load(at_rows + groups[:, None] * WIDTH + columns, is_row).to(tl.float32)
    pages, places, is_kept = locate(slots, rows, M, capacity, PAGE_SIZE)
    if IS_V32:  # Each group takes a quarter of the rotary part along.
        quarters = groups[:, None] * 16 + tl.arange(0, 16)[None, :]
        rotary = rounded(tl.load(at_rows + V32_QUANTISED + quarters, is_row).to(tl.float32), tl.bfloat16)
        stored, scale = fp8.quantised(values, ENCODING, True)
        starts = pages * PAGE_STRIDE + places * V32_BYTES
        tl.store(cache + (starts + groups * WIDTH)[:, None] + columns, stored, is_kept[:, None])
        words = pages * (PAGE_STRIDE // 4) + places * (V32_BYTES // 4) + V32_QUANTISED // 4
        tl.store(fp8.typed(cache, tl.float32) + words + groups, scale, is_kept)
        halves = pages * (PAGE_STRIDE // 2) + places * (V32_BYTES // 2) + V32_ROTARY_START // 2
        tl.store(fp8.typed(cache, tl.bfloat16) + halves[:, None] + quarters, rotary, is_kept[:, None])
    else:
        store_packed(cache, values, groups, pages, places, is_kept, PAGE_SIZE, PAGE_STRIDE, ENCODING)


def launcher(
    target: Target, kv: Tensor, cache: Tensor, slots: Tensor, *, fp8_dtype: torch.dtype = layout.DEFAULT_FP8
) -> Run:
    if layout.is_packed(cache):
        packing = {"ENCODING": fp8.encoding(fp8_dtype, target.platform), "IS_V32": layout.is_v32(cache)}
        return launch_over_slots(hal_sparse_cache_write_pack, target, kv, cache, 8 if len(kv) > 4096 else 2, **packing)
    launch = copying(target, kv, cache, cache.stride(1))
    return lambda kv, cache, slots: launch(kv, None, cache, slots)
