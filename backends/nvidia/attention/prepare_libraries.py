"""`qkv_prepare` on vLLM and SGLang."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

import hal
from backends.common.checks import has_aligned_rows, is_power_of_two, require, within_int32
from backends.common.launch import cdiv, ceil_pow2
from backends.nvidia.runtime.engines import declare_behind, in_sglang, in_vllm
from ops._pages import is_slot


def _both_take(q: Tensor, cos_sin: Tensor, cache: Tensor, kv_weight: Tensor | None, **options: Any) -> str | None:
    return require(
        (cache.dtype == torch.uint8 and options["fp8_dtype"] == torch.float8_e4m3fn, "a packed cache of e4m3fn"),
        (has_aligned_rows(cache, 1), "pages that are 16-byte aligned"),
        (q.dtype == torch.bfloat16 and (kv_weight is None or kv_weight.dtype == q.dtype), "bf16"),
        (cos_sin.shape[1] == 64, "an R of 64"),
        within_int32(q),
    )


def _skipping(slots: Tensor, cache: Tensor) -> Tensor:
    """They skip only the negative ones."""
    return slots.where(is_slot(slots, cache), -1)


def _vllm_takes(
    platform: hal.Platform, q: Tensor, kv: Tensor, _: Tensor, cos_sin: Tensor, cache: Tensor, __: Tensor, **options: Any
) -> str | None:
    return _both_take(q, cos_sin, cache, **options) or require((q.shape[1] <= 128, "at most 128 heads"))


@declare_behind(
    "qkv_prepare",
    "vllm",
    {"prepare": in_vllm("fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert")},
    accepts=_vllm_takes,
    strided={"cache"},
)
def vllm(lib: SimpleNamespace, *tensors: Tensor, kv_weight: Tensor | None, eps: float, **_: Any) -> Tensor:
    q, kv, positions, cos_sin, cache, slots = tensors
    kv = kv if kv_weight is None else rms_norm(kv, kv.shape[1:], kv_weight, eps)
    places, padded_heads = (_skipping(slots, cache).long(), positions.long()), max(ceil_pow2(q.shape[1]), 8)
    padded = lib.prepare(q, kv, cache.flatten(1), *places, cos_sin, padded_heads, eps, cache.shape[1])
    return padded[:, : q.shape[1]].contiguous()


def _sglang_takes(
    platform: hal.Platform, q: Tensor, kv: Tensor, _: Tensor, cos_sin: Tensor, cache: Tensor, __: Tensor, **options: Any
) -> str | None:
    pages, page_size, width = cache.shape
    is_as_sglangs = is_power_of_two(page_size) and cache.stride(0) == cdiv(page_size * width, 576) * 576
    return _both_take(q, cos_sin, cache, **options) or require(
        (options["kv_weight"] is not None, "a kv_weight"),
        (is_as_sglangs, "pages of a power of two of tokens, padded to the next multiple of 576 bytes"),
        (pages * page_size < 2**31, "fewer than 2^31 slots"),
    )


@declare_behind(
    "qkv_prepare",
    "sglang",
    {name: in_sglang(f"attention.dsv4.norm_rope:fused_{name}") for name in ("q_norm_rope", "k_norm_rope_flashmla")},
    accepts=_sglang_takes,
    strided={"cache"},
    writes_out=True,
)
def sglang(lib: SimpleNamespace, *tensors: Tensor, kv_weight: Tensor, eps: float, out: Tensor, **_: Any) -> None:
    """Its table is of complex numbers, so it gets one with just the call's rows."""
    q, kv, positions, cos_sin, cache, slots = tensors
    turns, rows = torch.complex(*cos_sin[positions].chunk(2, 1)), torch.arange(len(q), device=q.device)
    slots = _skipping(slots, cache).int()
    lib.q_norm_rope(q, out, eps, turns, rows)
    lib.k_norm_rope_flashmla(kv, kv_weight, eps, turns, rows, slots, cache.flatten(1), cache.shape[1])
