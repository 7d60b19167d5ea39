"""Adapters for interfaces that more than one vendor offers."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends._common import has_dense_rows, is_power_of_two, require, within_int32
from ops.topk import usable_lengths

# Matrix units truncate as they accumulate. Past this depth, one unsplit sum misses the op's 2e-5.
_DEEPEST_EXACT_SUM = 8192


def is_too_deep(platform: hal.Platform, a: Tensor, b: Tensor, **_: Any) -> bool:
    return a.shape[1] > _DEEPEST_EXACT_SUM


def blas_takes(platform: hal.Platform, a: Tensor, b: Tensor, **_: Any) -> str | None:
    return require(
        (b.numel(), "N and K of at least 1"),
        (has_dense_rows(b) or has_dense_rows(b.T), "b with dense rows or columns, or torch would copy it"),
    )


def blas_gemm(lib: SimpleNamespace, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    return torch.mm(a, b.T, out_dtype=torch.float32)


def block_gemm_takes(
    column_multiple: int,
    platform: hal.Platform,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    *,
    out_dtype: torch.dtype,
    **_: Any,
) -> str | None:
    columns, depth = b.shape
    return require(
        (a.dtype == b.dtype == platform.fp8_dtype, f"both operands in {platform.fp8_dtype}"),
        (out_dtype.itemsize == 2, "a result in bf16 or fp16"),
        (columns and columns % column_multiple == 0, f"N to be a positive multiple of {column_multiple}"),
        (depth and depth % 128 == 0, "K to be a positive multiple of 128"),
        (max(a.nbytes, b.nbytes, 2 * len(a) * columns) < 2**31, "matrices under 2 GiB"),
    )


def paged_logits_take(platform: hal.Platform, q: Tensor, k_cache: Tensor, page_table: Tensor) -> str | None:
    return require(
        (q.dtype == platform.fp8_dtype, f"q in {platform.fp8_dtype}"),
        (q.shape[1] in (32, 64) and q.shape[2] == 128, "32 or 64 heads of 128"),
        (len(k_cache) and page_table.shape[1], "at least one page"),
        (max(q.nbytes, k_cache.nbytes, 4 * page_table.numel() * k_cache.shape[1]) < 2**31, "tensors under 2 GiB"),
    )


def paged_topk_takes(scores: Tensor, page_table: Tensor, page_size: int) -> str | None:
    return require(
        (scores.shape[1] and page_table.shape[1], "at least one score and one page a row"),
        (has_dense_rows(scores), "scores with dense rows"),
        (is_power_of_two(page_size), "page_size to be a power of two"),
        within_int32(scores),
    )


def sglang_style_topk(
    lib: SimpleNamespace, scores: Tensor, seq_lens: Tensor, page_table: Tensor, *, k: int, page_size: int
) -> tuple[Tensor, Tensor]:
    """sgl-kernel and LightOp take the same six arguments, under different names, and sgl-kernel trusts the lengths."""
    slots, positions = seq_lens.new_empty(len(scores), k), seq_lens.new_empty(len(scores), k)
    lib.topk(scores, usable_lengths(scores, seq_lens, page_table, page_size), page_table, slots, page_size, positions)
    return slots, positions


def declare_sgl_kernel_topk(declare: Callable[..., Any]) -> None:
    def takes(platform: hal.Platform, scores: Tensor, _: Tensor, page_table: Tensor, *, k: int, page_size: int) -> Any:
        return require((k <= 1024, "k of at most 1024")) or paged_topk_takes(scores, page_table, page_size)

    def may_drop_winners(platform: hal.Platform, scores: Tensor, *_: Tensor, **__: int) -> bool:
        """It buckets the scores, and keeps only so many candidates of the bucket at the cut."""
        return scores.shape[1] > (16384 if platform.arch == "gfx950" else 6144)

    needs = {"topk": "sgl_kernel:torch.ops.sgl_kernel.deepseek_v4_topk_transform_512"}
    declare("topk_transform", "sgl_kernel", needs=needs, accepts=takes, lossy=may_drop_winners, strided={"scores"})(
        sglang_style_topk
    )


def flash_mla_takes(
    platform: hal.Platform,
    q: Tensor,
    kv_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    v_dim: int,
    q_scale: Tensor | None,
    kv_scale: Tensor | None,
    max_splits: int | None,
    softmax_scale: float,
) -> str | None:
    """Complete, because FlashMLA ends the process on some of these."""
    return require(
        (q.dtype == kv_cache.dtype and q.element_size() == 2, "q and kv_cache both bf16 or both fp16"),
        (q_scale is None and kv_scale is None, "no q_scale or kv_scale"),
        (q.shape[3] == 576 and v_dim == 512, "D = 576 and v_dim = 512"),
        (kv_cache.shape[1] == 64, "pages of 64 tokens"),
        (len(kv_cache) and page_table.shape[1], "at least one page"),
        (max_splits is None, "max_splits=None: it has no control over its splits"),
        (softmax_scale > 0, "a positive softmax_scale"),
        (len(q) <= 2048, "at most 2048 requests, whose schedule must fit in shared memory"),
    )


def flash_mla_decode(
    lib: SimpleNamespace,
    q: Tensor,
    kv_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    softmax_scale: float,
    v_dim: int,
    **_: Any,
) -> Tensor:
    lengths = seq_lens.clamp(0, min(page_table.shape[1] * kv_cache.shape[1], 2**31 - 1))
    schedule, _splits = lib.metadata()  # A new one each time: FlashMLA does not notice changed lengths.
    out, _lse = lib.decode(
        q, kv_cache.unsqueeze(2), page_table, lengths, v_dim, schedule, softmax_scale=softmax_scale, causal=True
    )
    return out.contiguous()


FLASH_MLA_NEEDS = {"metadata": "flash_mla:get_mla_metadata", "decode": "flash_mla:flash_mla_with_kvcache"}
