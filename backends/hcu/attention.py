"""Dense and sparse MLA on Hygon's FlashMLA, `paged_attention` on its FlashAttention, and LightOp's cache writers."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common import flash_mla
from backends.common import paged_attention as paged
from backends.common.checks import (
    require,
    within_int32,
)
from backends.hcu import BELOW_OURS, backend, declare_for_bw, in_lightop
from ops._pages import is_slot, packed_parts
from ops.attention.cache import DEFAULT_FP8, VALUE_BYTES, is_packed
from ops.attention.sparse import lists_of
from ops.quant import FLOOR

_SPARSE_HEADS = (*range(1, 17), 64, 128)
_OPTIONS_TO_TRY: list[dict[str, Any]] = [
    {"has_sinks": False},
    {"heads": 16},
    {"heads": 128},
    {"has_window_lens": True},
    {"has_compressed_lens": True},
    {"D": 576, "v_dim": 512, "compressed": False},
]
# Decode makes a schedule on every call, and prefill does not split a row's list. On Hopper, the schedule alone takes
# several times as long as our Triton kernels do for a few rows. See `hal bench mla_decode` and `sparse_mla_decode`.
_FEW_DENSE_QUERY_ROWS, _FEW_SPARSE_QUERY_ROWS = 64, 256


def _leading_above(few_query_rows: int) -> Callable[..., float]:
    return lambda platform, q, *_, **__: backend.priority if q.shape[:-1].numel() > few_query_rows else BELOW_OURS


def _with_small_caches(takes: Callable[..., str | None]) -> Callable[..., str | None]:
    def accepts(platform: hal.Platform, q: Tensor, *caches_and_slots: Tensor | None, **options: Any) -> str | None:
        caches = [each.cache for each in lists_of(*caches_and_slots)]
        return takes(_SPARSE_HEADS, platform, q, *caches_and_slots, **options) or require(within_int32(*caches))

    return accepts


declare_for_bw(
    "mla_decode",
    "flash_mla",
    needs=flash_mla.DECODE_NEEDS,
    accepts=flash_mla.dense_takes,
    priority=_leading_above(_FEW_DENSE_QUERY_ROWS),
)(flash_mla.dense_decode)
declare_for_bw(
    "sparse_mla_decode",
    "flash_mla",
    needs=flash_mla.DECODE_NEEDS,
    accepts=_with_small_caches(flash_mla.packed_takes),
    strided=flash_mla.CACHES,
    extras=flash_mla.SPARSE_EXTRAS,
    priority=_leading_above(_FEW_SPARSE_QUERY_ROWS),
    may_refuse=_OPTIONS_TO_TRY,
)(functools.partial(flash_mla.packed_decode, _SPARSE_HEADS))

# The decode entry takes bf16 caches too, but then reads its split count back from the device on every call.
declare_for_bw(
    "sparse_mla_decode",
    "flash_mla_prefill",
    needs=flash_mla.PREFILL_NEEDS,
    accepts=_with_small_caches(flash_mla.plain_takes),
    extras=flash_mla.SPARSE_EXTRAS,
    priority=_leading_above(_FEW_SPARSE_QUERY_ROWS),
    may_refuse=_OPTIONS_TO_TRY,
)(functools.partial(flash_mla.plain_decode, _SPARSE_HEADS))

_INSERT = "fused_deepseek_v4_qnorm_rope_{}_rope_quant_insert{}"


def _cache_takes(kv: Tensor, cache: Tensor, fp8_dtype: torch.dtype) -> str | None:
    return require(
        (kv.dtype == torch.bfloat16, "bf16"),
        (is_packed(cache) and fp8_dtype == DEFAULT_FP8, f"a packed cache in {DEFAULT_FP8}"),
        (
            len(cache) and flash_mla.has_aligned_pages(cache),
            "at least one page, and pages that start at multiples of 16 bytes",
        ),
        (max(cache.stride(0), cache.shape[:2].numel()) < 2**31, "fewer than 2^31 slots, and bytes a page"),
        within_int32(kv),
    )


@declare_for_bw(
    "sparse_cache_write",
    "lightop",
    needs={"store": in_lightop("quantize_nope_fp8_rope_bf16_pack_store", ".op")},
    accepts=lambda platform, kv, cache, slots: _cache_takes(kv, cache, DEFAULT_FP8),
    strided={"cache"},
    priority=BELOW_OURS,  # Skipping a row costs some twenty launches.
)
def cache_write(lib: SimpleNamespace, kv: Tensor, cache: Tensor, slots: Tensor) -> None:
    """It checks no slot, so a row to skip repeats one that is kept. If none is, slot 0 is written and put back."""
    is_kept = is_slot(slots, cache)
    sources = torch.arange(len(slots), device=slots.device).where(is_kept, is_kept.int().argmax())
    any_is_kept, first_slot = is_kept.any(), [part[0, 0] for part in packed_parts(cache, VALUE_BYTES)]
    before = [part.clone() for part in first_slot]
    # It insists on a contiguous tensor, but reads only the address and the stride, which the first page has too.
    lib.store(kv[sources], cache.flatten(1)[:1], slots[sources].where(any_is_kept, 0), cache.shape[1], FLOOR)
    for part, old in zip(first_slot, before, strict=True):
        torch.where(any_is_kept, part, old, out=part)


def _prepare_takes(
    norms_kv: bool,
    platform: hal.Platform,
    q: Tensor,
    kv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    slots: Tensor,
    **options: Any,
) -> str | None:
    return _cache_takes(kv, cache, options["fp8_dtype"]) or require(
        ((options["kv_weight"] is not None) == norms_kv, "a kv_weight" if norms_kv else "kv_weight=None"),
        (cos_sin.shape[1] == 64, "R = 64"),
    )


def prepare(
    lib: SimpleNamespace,
    q: Tensor,
    kv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    kv_weight: Tensor | None,
    eps: float,
    out: Tensor,
    **_: Any,
) -> None:
    slots = slots.where(is_slot(slots, cache), -1)
    inputs = (
        (kv, cache.flatten(1), slots.long()) if kv_weight is None else (kv, kv_weight, cache.flatten(1), slots.int())
    )
    lib.insert(out.copy_(q), *inputs, positions.long(), cos_sin, eps, cache.shape[1])


for _name, _function in ("lightop", _INSERT.format("kvnorm", "_int32")), ("lightop_plain_kv", _INSERT.format("kv", "")):
    declare_for_bw(
        "qkv_prepare",
        _name,
        needs={"insert": in_lightop(_function, ".op")},
        accepts=functools.partial(_prepare_takes, _name == "lightop"),
        strided={"q", "cache"},
        writes_out=True,
        priority=BELOW_OURS,  # It overwrites q, so it works on a copy.
    )(prepare)


def _paged_takes(platform: hal.Platform, q: Tensor, *tensors: Tensor, **options: Any) -> str | None:
    k_cache, v_cache, page_table, *_ = tensors
    # A prefill over pages of 64 is gathered into a buffer whose size needs a wait, and which a graph may overflow.
    is_read_in_place = k_cache.shape[1] == 128 or (k_cache.shape[1] == 64 and len(q) <= len(page_table))
    return require(
        *paged.usual_needs(q, k_cache, v_cache, page_table, options["softmax_scale"]),
        (k_cache.dtype == q.dtype, "caches of q's dtype"),
        (q.shape[2] in (64, 128, 256), "D of 64, 128 or 256"),
        (is_read_in_place, "pages of 128 tokens, or of 64 with no more queries than requests"),
        (options["sinks"] is None, "no sinks"),
        within_int32(q),
    )


@declare_for_bw(
    "paged_attention",
    "flash_attn",
    # Only Hygon's build has this name for its flash_attn_varlen_func, and only that one takes these keywords.
    needs={"attend": "flash_attn:varlen_fwd_unified"},
    accepts=_paged_takes,
    priority=lambda platform, q, *tensors, **_: backend.priority if paged.is_prefill(q, tensors[2]) else BELOW_OURS,
    writes_out=True,
)
def _paged(
    lib: SimpleNamespace, q: Tensor, k_cache: Tensor, v_cache: Tensor, *tensors: Tensor, out: Tensor, **options: Any
) -> None:
    batch = paged.Batch.of(q, k_cache, *tensors)
    lib.attend(q, k_cache, v_cache, **batch.as_varlen(options["softmax_scale"], options["window"]), out=out)
    paged.zero_rows(out, batch.is_void)
