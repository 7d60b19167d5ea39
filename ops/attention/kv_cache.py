"""The paged K and V caches of grouped-query attention, [pages, page_size, kv_heads, D], and their writer."""

from typing import Any

import torch
from torch import Tensor

from hal import Cache
from hal.op.arguments import Arguments
from hal.op.call import Call
from hal.op.contract import Built
from hal.op.inputs import Inputs, dtype_named
from ops import _pages
from ops._common import ACTIVATIONS, FP8, define_op


def kv_cache_write_reference(
    k: Tensor,
    v: Tensor,
    k_cache: Cache,
    v_cache: Cache,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Stores k and v [T, kv_heads, D] at their slots. An fp8 cache gets them over their scales, saturated."""
    for rows, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        if scale is None:
            _pages.write(cache, slots, rows)
            continue
        largest = torch.finfo(cache.dtype).max
        stored = (rows.detach().float() / scale.detach().reshape(-1, 1)).clamp(-largest, largest).to(cache.dtype)
        _pages.write(cache.view(torch.uint8), slots, stored.view(torch.uint8))


def check_caches(args: Arguments, dtype: torch.dtype, k_cache: Tensor, v_cache: Tensor, **scales: Any) -> None:
    args.tensor("k_cache", k_cache, (..., "page_size", "kv_heads", "D"), (dtype, *FP8), dtype_as="kv_dtype")
    args.positive("k_cache", "page_size", "kv_heads", "D")
    args.tensor("v_cache", v_cache, (k_cache.shape[0], "page_size", "kv_heads", "D"), k_cache.dtype)
    if k_cache.dtype not in FP8:
        del args.case["kv_dtype"]  # It follows the other dtype.
    for name, scale in scales.items():
        got = f"shape {list(scale.shape)}" if isinstance(scale, Tensor) else repr(scale)
        if k_cache.dtype not in FP8:
            if scale is not None:
                args.fail(name, "None, since the caches are not fp8", got)
            continue
        if not isinstance(scale, Tensor) or (scale.numel() != 1 and scale.shape != k_cache.shape[2:3]):
            args.fail(name, "a float32 tensor of one element or one for each KV head, which fp8 caches need", got)
        args.tensor(name, scale, None, torch.float32)
        if scale.numel() != 1:
            args.case["head_scales"] = True


def make_caches(
    make: Inputs, shape: tuple[int, int, int, int], dtype: str, head_scales: bool
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """With the keywords that go with them."""
    names = ("k_scale", "v_scale") if dtype_named(dtype) in FP8 else ()
    scales = {name: make.uniform(shape[2] if head_scales else 1, low=0.4, high=1.6) for name in names}
    return make.normal(*shape, dtype=dtype), make.normal(*shape, dtype=dtype), scales


def _check(
    args: Arguments, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, **scales: Any
) -> None:
    args.tensor("k", k, "T kv_heads D", ACTIVATIONS, dtype_as="dtype")
    args.tensor("v", v, "T kv_heads D", k.dtype)
    check_caches(args, k.dtype, k_cache, v_cache, **scales)
    args.tensor("slots", slots, "T", (torch.int32, torch.int64), dtype_as="slot_dtype")


def _inputs(
    make: Inputs,
    T: int = 1,
    kv_heads: int = 8,
    D: int = 128,
    page_size: int = 16,
    dtype: str = "bfloat16",
    kv_dtype: str | None = None,
    head_scales: bool = False,
    slot_dtype: str = "int32",
) -> Built:
    pages = T // max(page_size, 1) + 2
    *caches, scales = make_caches(make, (pages, page_size, kv_heads, D), kv_dtype or dtype, head_scales)
    k, v = make.normal(T, kv_heads, D, dtype=dtype), make.normal(T, kv_heads, D, dtype=dtype)
    k[-1:, :1] *= 500  # Beyond fp8.
    return k, v, *caches, _pages.make_slots(make, T, pages, page_size, slot_dtype), scales


def _traffic(call: Call) -> int:
    k = call.values["k"]
    return 2 * (k.nbytes + k.numel() * call.values["k_cache"].element_size())


kv_cache_write = define_op(
    inputs=_inputs,
    tolerance=0.0,
    check=_check,
    samples=[
        {"T": 5, "kv_heads": 2},
        {"T": 5, "kv_heads": 2, "kv_dtype": "float8_e4m3fn"},
        {"T": 5, "kv_heads": 2, "kv_dtype": "float8_e4m3fnuz", "head_scales": True},
        {"T": 9000},
    ],
    edge_cases=[
        {"T": 0},
        {"T": 9, "kv_heads": 1, "D": 64, "page_size": 1, "dtype": "float16", "slot_dtype": "int64"},
        {"T": 70, "kv_heads": 3, "D": 37, "page_size": 5, "dtype": "float32"},
        {"T": 9, "kv_heads": 40, "D": 80, "kv_dtype": "float8_e4m3fn", "head_scales": True, "dtype": "float32"},
    ],
    batch_dims=("T",),
    per_row=("k", "v", "slots"),
    batch_invariant=kv_cache_write_reference,
    traffic=_traffic,
    benchmarks=[{"T": 32}, {"T": 8192}, {"T": 8192, "kv_dtype": "float8_e4m3fn"}],
    as_stored=("k", "v", "k_cache", "v_cache", "k_scale", "v_scale"),
)(kv_cache_write_reference)
