"""The indexer's query, its scores, and the choice among them."""

import functools
import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import has_aligned_rows, is_power_of_two, require, within_int32
from backends.common.indexer import (
    declare_sgl_kernel_topk,
    from_own_starts,
    paged_logits_take,
    paged_topk_takes,
    ranged_logits_take,
)
from backends.portable import indexer as ours
from backends.rocm import ABOVE_OURS, BELOW_OURS, declare
from backends.rocm._formats import SHUFFLED_PAGES, declare_ours_for_shuffled_pages
from backends.rocm._rotary import angles_by_row
from ops.indexer import slots_of, usable_lengths

_PAGED_LOGITS = {"logits": "aiter.ops.triton.attention.pa_mqa_logits:deepgemm_fp8_paged_mqa_logits"}
# Clamping the lengths and masking cost four launches, which only a call of so many scores repays.
_SHUFFLED_LEADS_FROM = 2**18


def _query_takes(
    platform: hal.Platform, q: Tensor, weights: Tensor, positions: Tensor, cos_sin: Tensor, **options: Any
) -> str | None:
    return require(
        (options["hadamard"], "hadamard=True"),
        (options["fp8_dtype"] in (None, platform.fp8_dtype), f"the platform's {platform.fp8_dtype}"),
        (q.element_size() == 2, "a bf16 or fp16 q"),
        (is_power_of_two(q.shape[1]) and q.shape[2] == 128, "2^n heads of 128"),
        (cos_sin.shape[1] % 16 == 0, "R to be a multiple of 16"),
        within_int32(q),
    )


@declare(
    "indexer_query",
    "aiter",
    needs={"rotate": "aiter:rope_rotate_activation"},
    accepts=_query_takes,
    writes_out=True,
    priority=BELOW_OURS,  # Six launches for our one.
)
def query(
    lib: SimpleNamespace,
    q: Tensor,
    weights: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    out: tuple[Tensor, Tensor],
    **_: Any,
) -> None:
    (values, scales), (_rows, heads, head_dim) = out, q.shape
    angles = angles_by_row(positions, cos_sin, q.dtype)
    lib.rotate(values, q, *angles, cos_sin.shape[1], out_scale=scales.view(-1, 1), group_size=head_dim)
    scales.mul_(weights).mul_((heads * head_dim) ** -0.5)


def _logits_take(
    platform: hal.Platform, q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor
) -> str | None:
    """It lets larger pages in, but misreads them unless their keys are shuffled."""
    return require((k_cache.shape[1] == 1, "pages of one token")) or paged_logits_take(platform, q, k_cache, page_table)


@declare(
    "indexer_logits",
    "aiter",
    needs=_PAGED_LOGITS,
    accepts=_logits_take,
    may_refuse=[{"heads": 32}],
    writes_out=True,
)
def logits(
    lib: SimpleNamespace,
    q: Tensor,
    weights: Tensor,
    k_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    out: Tensor,
) -> None:
    width = page_table.shape[1]
    out.fill_(-math.inf)  # It writes nothing past a row's length.
    lib.logits(q.unsqueeze(1), k_cache.unsqueeze(2), weights, out, seq_lens.clamp(0, width), page_table, width)


def _shuffled_take(
    platform: hal.Platform, q: Tensor, weights: Tensor, k_cache: hal.PackedWeight, page_table: Tensor, _: Tensor
) -> str | None:
    return paged_logits_take(platform, q, k_cache.data, page_table) or require(
        (k_cache.shape[1] in (16, 32, 64, 128), "pages of 16, 32, 64 or 128 tokens"),
        (has_aligned_rows(k_cache.data, 1), "pages that start at multiples of 16 bytes"),
        within_int32(k_cache.data),
    )


def _shuffled_priority(platform: hal.Platform, q: Tensor, weights: Tensor, k_cache: Any, table: Tensor, _: Any) -> int:
    return ABOVE_OURS if table.numel() * k_cache.shape[1] >= _SHUFFLED_LEADS_FROM else BELOW_OURS


@declare(
    "indexer_logits",
    "aiter_shuffled",
    needs=_PAGED_LOGITS,
    accepts=_shuffled_take,
    formats={"k_cache": SHUFFLED_PAGES},
    strided={"k_cache"},
    may_refuse=[{"heads": 32}, *({"page_size": size} for size in (16, 32, 128))],
    priority=_shuffled_priority,
    writes_out=True,
)
def shuffled_logits(
    lib: SimpleNamespace,
    q: Tensor,
    weights: Tensor,
    k_cache: hal.PackedWeight,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    out: Tensor,
) -> None:
    width, pages = out.shape[1], k_cache.data.unsqueeze(2)
    lengths = seq_lens.clamp(0, width)
    lib.logits(
        q.unsqueeze(1), pages, weights, out, lengths, page_table, width, Preshuffle=True, KVBlockSize=pages.shape[1]
    )
    # It scores all of a row's last page, and writes nothing after that.
    out.masked_fill_(torch.arange(width, device=q.device) >= lengths[:, None], -math.inf)


for _declaration in ours.LOGITS, ours.CACHE_WRITE, ours.GATHER:
    declare_ours_for_shuffled_pages(_declaration, "k_cache")


@declare(
    "indexer_prefill_logits",
    "aiter",
    needs={"logits": "aiter.ops.triton.attention.fp8_mqa_logits:fp8_mqa_logits"},
    accepts=ranged_logits_take,
    priority=BELOW_OURS,  # Moving each row to its own start is another pass over the scores.
)
def prefill_logits(
    lib: SimpleNamespace, q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor, *bounds: Tensor, width: int | None
) -> Tensor:
    starts, ends = bounds
    score = functools.partial(lib.logits, q, keys, scales.view(-1), weights)
    return from_own_starts(score, starts, ends, len(keys), width)


@declare(
    "topk_transform",
    "aiter",
    needs={"topk": "aiter:top_k_per_row_decode"},
    accepts=lambda platform, scores, seq_lens, page_table, **_: paged_topk_takes(scores, page_table, 1),
    strided={"scores"},
    priority=BELOW_OURS,  # Mapping the pages costs it ten launches, and some builds keep its scratch.
)
def aiter_topk(
    lib: SimpleNamespace, scores: Tensor, seq_lens: Tensor, page_table: Tensor, *, k: int, page_size: int
) -> tuple[Tensor, Tensor]:
    positions = seq_lens.new_empty(len(scores), k)
    lengths = usable_lengths(scores, seq_lens, page_table, page_size)
    lib.topk(scores, 1, lengths, positions, len(scores), *scores.stride(), k=k)
    return slots_of(positions, page_table, page_size), positions


declare_sgl_kernel_topk(declare)
