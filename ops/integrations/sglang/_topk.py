"""The indexer's top-k over paged scores."""

import contextlib
from typing import Any

import torch
from torch import Tensor

import hal
import ops
from hal.selection import policies
from ops.integrations.sglang._site import Arguments, Site, copies_of

_REPEATABLE_MODE = 2  # Of SGLANG_TOPK_V2_MODE: the lower position wins a tie.


def paged(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    out_raw_indices: Tensor | None = None,
) -> None:
    k, out = out_page_indices.shape[-1], (out_page_indices, out_raw_indices)
    ops.topk_transform(scores, seq_lens.reshape(-1), page_tables, k=k, page_size=page_size, out=out)


def paged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Tensor,
    out_raw_indices: Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    from sglang.srt.environ import envs

    must_repeat = deterministic or envs.SGLANG_TOPK_V2_MODE.get() == _REPEATABLE_MODE
    is_too_loose = must_repeat and policies.current().determinism == "none"
    with hal.policy(determinism="run") if is_too_loose else contextlib.nullcontext():
        paged(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)


def _positions_of(slots: Tensor, page_tables: Tensor | None, lengths: Tensor, page_size: int) -> Tensor:
    """The inverse of the table's look-up. A slot that is in none of the row's pages gets a position past its end."""
    if page_tables is None or not page_tables.numel():
        return slots
    starts = torch.arange(page_tables.shape[1], device=slots.device) * page_size
    pages, order = page_tables.long().masked_fill(starts >= lengths, -1).sort(stable=True)
    place = torch.searchsorted(pages, slots // page_size).clamp(max=pages.shape[1] - 1)
    positions = order.gather(1, place) * page_size + slots % page_size
    return positions.where(pages.gather(1, place) == slots // page_size, lengths).where(slots >= 0, slots)


def _chosen_scores(_: Any, given: Arguments) -> list[Tensor]:
    """Order and ties are free, so what must agree is each row's chosen scores, sorted, bit for bit."""
    scores, lengths = given["scores"], given["seq_lens"].reshape(-1, 1).long()
    lists = [_positions_of(given["out_page_indices"].long(), given["page_tables"], lengths, given["page_size"])]
    if given["out_raw_indices"] is not None:
        lists.append(given["out_raw_indices"].long())
    results = []
    for positions in lists:
        chosen = scores.gather(1, positions.clamp(0, scores.shape[1] - 1)) + 0.0  # -0.0 ties with 0.0.
        chosen = chosen.masked_fill(positions == -1, -torch.inf)
        chosen = chosen.masked_fill((positions < -1) | (positions >= lengths), torch.inf)
        results.append(chosen.sort().values.view(torch.int32))
    return results


def _site(target: str, ours: Any) -> Site:
    scratch = copies_of("out_page_indices", "out_raw_indices")
    return Site("topk", target, ours, ["topk_transform"], 0.0, _chosen_scores, scratch)


SITES = (
    _site("kernels.ops.attention.dsv4.topk.topk_transform_paged", paged),
    _site("kernels.ops.attention.dsv4.topk.topk_transform_paged_v2", paged_v2),
    _site("srt.layers.attention.dsv4.indexer.topk_transform_pytorch_vectorized", paged),
)
