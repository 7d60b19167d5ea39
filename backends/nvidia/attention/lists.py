"""What lists.cuh needs to know of a call."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from ops.attention.cache import V32_D, is_packed
from ops.attention.sparse import LIST_NAMES

V_DIM = 512
LIST_TYPES = "qqiiiiiii" * 2


def list_defines(q: Tensor, window_cache: Tensor) -> dict[str, int]:
    layout = {"HEADS": q.shape[1], "HAS_TAIL": q.shape[2] == V32_D, "IS_PACKED": is_packed(window_cache)}
    return {**layout, "IS_FP16": q.dtype == torch.float16}


def _scalars(cache: Tensor | None, slots: Tensor | None, fp8_dtype: torch.dtype | None) -> tuple[int, ...]:
    if cache is None or slots is None:
        return (0,) * 9
    pages, page_size, _ = cache.shape
    strides = (stride * cache.element_size() for stride in cache.stride()[:2])
    # An fp8's bits, placed in a bf16, are its value over two to this power.
    exponent_shift = 119 if fp8_dtype == torch.float8_e4m3fnuz else 120
    shift = 31 + (page_size - 1).bit_length()  # Exact for every slot below 2^31.
    division = page_size, ctypes.c_int((1 << shift) // page_size + 1).value, shift
    return *strides, slots.shape[1], min(pages * page_size, 2**31 - 1), slots.element_size(), exponent_shift, *division


def list_scalars(*lists: Tensor | None, **given: Any) -> list[int]:
    named = zip(LIST_NAMES, lists[::2], lists[1::2], strict=True)
    return [value for name, cache, slots in named for value in _scalars(cache, slots, given.get(f"{name}_fp8_dtype"))]
