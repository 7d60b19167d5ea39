"""The indexer's scores, and the choice among them."""

from types import SimpleNamespace

from torch import Tensor

import hal
from backends.common.checks import require
from backends.common.indexer import (
    declare_sgl_kernel_topk,
    from_own_starts,
    paged_logits_take,
    paged_topk_takes,
    ranged_logits_take,
    sglang_style_topk,
)
from backends.hcu import BELOW_OURS, LIGHTOP_FIRST, declare, declare_for_bw, in_lightop

_NEWER_PAGE_SIZES = 4, 8, 16, 32  # Older builds raise on these.


def _logits_take(
    platform: hal.Platform, q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor
) -> str | None:
    return paged_logits_take(platform, q, k_cache, page_table) or require(
        (k_cache.shape[1] in (*_NEWER_PAGE_SIZES, 64), "pages of 4, 8, 16, 32 or 64 tokens"),
        (len(q) < 2**16, "fewer than 65536 rows, the most that its grid holds"),
    )


@declare_for_bw(
    "indexer_logits",
    "lightop",
    needs={"logits": in_lightop("paged_mqa_logits", ".attention", ".gemmopt")},
    accepts=_logits_take,
    may_refuse=[{"heads": 32}, *({"page_size": size} for size in _NEWER_PAGE_SIZES)],
    priority=LIGHTOP_FIRST,
)
def logits(
    lib: SimpleNamespace, q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor
) -> Tensor:
    width = page_table.shape[1] * k_cache.shape[1]
    lengths = seq_lens.clamp(0, width)
    # No schedule: early builds that insist on one also launch on the default stream, and are better lost in the trial.
    scores = lib.logits(q.unsqueeze(1), k_cache.unsqueeze(2), weights, lengths, page_table, None, width, True)
    return scores.contiguous()  # It pads the rows unless they are whole 64s.


@declare(
    "indexer_prefill_logits",
    "lightop",
    needs={"logits": in_lightop("mqa_logits", ".attention", ".gemmopt")},
    accepts=ranged_logits_take,
    archs={"gfx938"},
    priority=BELOW_OURS,  # Moving each row to its own start is another pass over the scores.
)
def prefill_logits(
    lib: SimpleNamespace, q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor, *bounds: Tensor, width: int | None
) -> Tensor:
    starts, ends = bounds
    return from_own_starts(
        lambda *ranges: lib.logits(q, keys, weights, *ranges, scales.view(-1)), starts, ends, len(keys), width
    )


def _topk_takes(
    platform: hal.Platform, scores: Tensor, seq_lens: Tensor, page_table: Tensor, *, k: int, page_size: int
) -> str | None:
    return require((k in (512, 1024), "k of 512 or 1024")) or paged_topk_takes(scores, page_table, page_size)


declare(
    "topk_transform",
    "lightop",
    needs={"topk": in_lightop("topk_transform_512", "", ".attention", ".fuse_topk_transform", ".op")},
    accepts=_topk_takes,
    may_refuse=[{"k": 1024}],
    strided={"scores"},
    writes_out=True,
    priority=LIGHTOP_FIRST,
)(sglang_style_topk)
declare_sgl_kernel_topk(declare)
