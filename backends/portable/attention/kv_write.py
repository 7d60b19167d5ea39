"""`kv_cache_write`."""

import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin
from backends.portable.runtime.launch import Launch
from backends.portable.runtime.pages import locate

_VALUES_A_PROGRAM = 2048


@triton.jit
def _load(source, scale, tokens, heads, columns, mask, strides, SCALE_STRIDE: tl.constexpr, ENCODING: tl.constexpr):
    values = tl.load(source + tokens * strides[0] + heads * strides[1] + columns * strides[2], mask, other=0)
    if scale is not None:
        return fp8.encoded(tl.div_rn(values.to(tl.float32), tl.load(scale + heads * SCALE_STRIDE)), ENCODING)
    else:
        return values


@triton.jit
def _store(cache, values, pages, places, heads, columns, mask, STRIDES: tl.constexpr):
    tl.store(cache + pages * STRIDES[0] + places * STRIDES[1] + heads * STRIDES[2] + columns * STRIDES[3], values, mask)


@triton.jit(do_not_specialize=["T", "capacity"])
def hal_kv_cache_write_store(
    k,
    v,
    k_cache,
    v_cache,
    slots,
    k_scale,
    v_scale,
    T,
    capacity,
    k_token_stride,
    k_head_stride,
    k_column_stride,
    v_token_stride,
    v_head_stride,
    v_column_stride,
    K_CACHE_STRIDES: tl.constexpr,
    V_CACHE_STRIDES: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENCODING: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    tokens, heads, columns = rows // KV_HEADS, rows % KV_HEADS, tl.arange(0, BLOCK_D)[None, :].to(tl.int64)
    is_value = (tokens < T) & (columns < D)
    k_strides = k_token_stride, k_head_stride, k_column_stride
    v_strides = v_token_stride, v_head_stride, v_column_stride
    begin(PROLOGUE)
    pages, places, is_kept = locate(slots, tokens, T, capacity, PAGE_SIZE)
    keys = _load(k, k_scale, tokens, heads, columns, is_value, k_strides, SCALE_STRIDES[0], ENCODING)
    values = _load(v, v_scale, tokens, heads, columns, is_value, v_strides, SCALE_STRIDES[1], ENCODING)
    _store(k_cache, keys, pages, places, heads, columns, is_kept & is_value, K_CACHE_STRIDES)
    _store(v_cache, values, pages, places, heads, columns, is_kept & is_value, V_CACHE_STRIDES)


def row_strides(name: str, rows: Tensor) -> dict[str, int]:
    """Not compiled in, since in some layouts they follow the number of tokens."""
    return {f"{name}_{dim}_stride": rows.stride(axis) for axis, dim in enumerate(("token", "head", "column"))}


def scale_strides(*scales: Tensor | None) -> tuple[int, ...]:
    """From one KV head to the next."""
    return tuple(int(scale is not None and scale.numel() > 1) for scale in scales)


def launcher(
    target: Target, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, **scales: Tensor | None
) -> Run:
    pages, page_size, kv_heads, head_dim = k_cache.shape
    block_d = ceil_pow2(head_dim)
    block_rows = max(_VALUES_A_PROGRAM // block_d, 1)
    return Launch(
        hal_kv_cache_write_store,
        target,
        cdiv(len(k) * kv_heads, block_rows),
        T=len(k),
        capacity=pages * page_size,
        **row_strides("k", k),
        **row_strides("v", v),
        K_CACHE_STRIDES=k_cache.stride(),
        V_CACHE_STRIDES=v_cache.stride(),
        SCALE_STRIDES=scale_strides(scales["k_scale"], scales["v_scale"]),
        KV_HEADS=kv_heads,
        D=head_dim,
        PAGE_SIZE=page_size,
        ENCODING=fp8.encoding(k_cache.dtype, target.platform),
        BLOCK_ROWS=block_rows,
        BLOCK_D=block_d,
    )
