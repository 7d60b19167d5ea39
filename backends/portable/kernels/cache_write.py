"""`indexer_cache_write` and `sparse_cache_write`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends._planning import Run, Target, cdiv, ceil_pow2
from backends.portable.kernels import fp8
from backends.portable.kernels.common import begin, rounded
from backends.portable.kernels.launch import Launch
from ops import sparse

VALUE_BYTES, QUANTISED, GROUP = map(tl.constexpr, (sparse.VALUE_BYTES, sparse.QUANTISED, sparse.GROUP))


@triton.jit
def _targets(slots, rows, M, capacity, PAGE_SIZE: tl.constexpr):
    slot = tl.load(slots + rows, rows < M, other=-1)
    return (slot // PAGE_SIZE).to(tl.int64), (slot % PAGE_SIZE).to(tl.int64), (slot >= 0) & (slot < capacity)


@triton.jit(do_not_specialize=["M", "capacity"])
def copy_rows(
    source,
    scales,  # If not None, they follow a page's rows.
    cache,
    slots,
    M,
    capacity,
    D: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    begin(PROLOGUE)
    pages, places, is_kept = _targets(slots, rows, M, capacity, PAGE_SIZE)
    if scales is not None:
        scale = tl.load(scales + rows, rows < M)
    for first in range(0, D, BLOCK_D):
        d = first + tl.arange(0, BLOCK_D)[None, :]
        values = tl.load(source + rows[:, None] * D + d, (rows < M)[:, None] & (d < D))
        at = (pages * PAGE_STRIDE + places * ROW_STRIDE)[:, None] + d.to(tl.int64) * COLUMN_STRIDE
        tl.store(cache + at, values, is_kept[:, None] & (d < D))
    if scales is not None:
        tl.store(
            fp8.typed(cache, tl.float32) + pages * (PAGE_STRIDE // 4) + PAGE_SIZE * D // 4 + places, scale, is_kept
        )


@triton.jit(do_not_specialize=["M", "capacity"])
def pack_rows(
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
    """A token is eight groups, of which the last is the rotary part."""
    index, columns = tl.arange(0, 8 * BLOCK_M), tl.arange(0, GROUP)[None, :]
    rows, groups = tl.program_id(0).to(tl.int64) * BLOCK_M + index // 8, index % 8
    begin(PROLOGUE)
    values = tl.load(kv + ((rows * 8 + groups) * GROUP)[:, None] + columns, (rows < M)[:, None]).to(tl.float32)
    pages, places, is_kept = _targets(slots, rows, M, capacity, PAGE_SIZE)
    stored, scale = fp8.quantised(values, ENCODING, True)
    starts = pages * PAGE_STRIDE + places * VALUE_BYTES + groups * GROUP
    tl.store(cache + starts[:, None] + columns, stored, (is_kept & (groups < 7))[:, None])
    halves = pages * (PAGE_STRIDE // 2) + places * (VALUE_BYTES // 2) + QUANTISED // 2
    at_rotary = fp8.typed(cache, tl.bfloat16) + halves[:, None] + columns
    tl.store(at_rotary, rounded(values, tl.bfloat16), (is_kept & (groups == 7))[:, None])
    exponents = tl.where(groups < 7, scale.to(tl.int32, bitcast=True) >> 23, 0).to(tl.uint8)
    tl.store(cache + pages * PAGE_STRIDE + PAGE_SIZE * VALUE_BYTES + places * 8 + groups, exponents, is_kept)


def _launch(kernel: object, target: Target, source: Tensor, cache: Tensor, block_m: int, **more: int) -> Launch:
    pages, page_size, _ = cache.shape
    layout = {"capacity": pages * page_size, "PAGE_SIZE": page_size, "PAGE_STRIDE": cache.stride(0)}
    return Launch(kernel, target, cdiv(len(source), block_m), M=len(source), **layout, BLOCK_M=block_m, **more)


def _copying(target: Target, source: Tensor, cache: Tensor, row_stride: int) -> Launch:
    depth = source.shape[1]
    block_d = min(ceil_pow2(depth), 1024)
    block_m = min(4096 // (block_d * source.element_size()), 128)
    layout = {"D": depth, "ROW_STRIDE": row_stride, "COLUMN_STRIDE": cache.stride(2), "BLOCK_D": block_d}
    return _launch(copy_rows, target, source, cache, block_m, **layout)


def plan_indexer(target: Target, keys: Tensor, scales: Tensor, k_cache: Tensor, slots: Tensor) -> Run:
    return _copying(target, keys, k_cache, keys.shape[1])


def plan_sparse(target: Target, kv: Tensor, cache: Tensor, slots: Tensor) -> Run:
    if sparse.is_packed(cache):
        encoding = fp8.encoding(torch.float8_e4m3fn, target.platform)
        return _launch(pack_rows, target, kv, cache, 8 if len(kv) > 4096 else 2, ENCODING=encoding)
    launch = _copying(target, kv, cache, cache.stride(1))
    return lambda kv, cache, slots: launch(kv, None, cache, slots)
