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
    BLOCK_M: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    index, columns = tl.arange(0, 8 * BLOCK_M), tl.arange(0, GROUP)[None, :]
    rows, groups = tl.program_id(0).to(tl.int64) * BLOCK_M + index // 8, index % 8
    begin(PROLOGUE)
    values = tl.load(kv + ((rows * 8 + groups) * GROUP)[:, None] + columns, (rows < M)[:, None]).to(tl.float32)
    pages, places, is_kept = locate(slots, rows, M, capacity, PAGE_SIZE)
    store_packed(cache, values, groups, pages, places, is_kept, PAGE_SIZE, PAGE_STRIDE, ENCODING)


def launcher(
    target: Target, kv: Tensor, cache: Tensor, slots: Tensor, *, fp8_dtype: torch.dtype = layout.DEFAULT_FP8
) -> Run:
    if layout.is_packed(cache):
        encoding = fp8.encoding(fp8_dtype, target.platform)
        return launch_over_slots(
            hal_sparse_cache_write_pack, target, kv, cache, 8 if len(kv) > 4096 else 2, ENCODING=encoding
        )
    launch = copying(target, kv, cache, cache.stride(1))
    return lambda kv, cache, slots: launch(kv, None, cache, slots)
