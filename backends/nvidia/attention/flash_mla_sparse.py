"""Sparse FlashMLA on a schedule of our own. Every row has as many slots, so it follows from the shapes alone."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from backends.common.flash_mla import packed_decode
from backends.common.launch import Run, Target, cdiv
from backends.nvidia.attention.flash_mla_dense import count_parts, scheduler
from backends.nvidia.attention.libraries import FLASH_MLA_HEADS
from backends.nvidia.runtime.graph_pools import outside_graph_pools
from hal.compat import current_raw_stream
from ops.attention.sparse import lists_of

_BLOCK = 64
_START_COST, _MERGE_COST = 3, 2  # In blocks.
_MOST_ROWS_KEPT = 1024  # Beside more, making the schedule anew costs nothing.

# Schedules, each with the stream that made it. Never dropped, since a captured graph may still read them.
_kept: dict[tuple[Any, ...], tuple[tuple[Tensor, Tensor], int]] = {}


def _line(rows: int, blocks: int, parts: int) -> dict[str, int]:
    """Shares that end where rows end, unless cutting across rows balances them by more than it costs."""
    share = cdiv(blocks, parts // rows) if rows <= parts else blocks * cdiv(rows, parts)
    if share < blocks <= share + _MERGE_COST:
        share = blocks
    time = share + _START_COST * cdiv(rows, parts) + _MERGE_COST * (share < blocks)
    if time <= max(rows * (blocks + _START_COST) / parts, _START_COST + 1) + _START_COST + _MERGE_COST:
        return {"longest": blocks * _BLOCK, "cost": -blocks % min(share, blocks), "least_share": share}
    return {"longest": blocks * _BLOCK, "cost": _START_COST, "least_share": _START_COST + 1}


def launcher(target: Target, q: Tensor, *lists: Tensor | None, softmax_scale: float, **_: Any) -> Run:
    rows, parts, device = len(q), count_parts(target, q.shape[1]), q.device
    blocks = sum(cdiv(each.slots.shape[1], _BLOCK) for each in lists_of(*lists))
    new_schedule, key = (
        scheduler(target, device, rows, parts, **_line(rows, blocks, parts)),
        (device, rows, parts, blocks),
    )

    def schedule() -> tuple[Tensor, Tensor]:
        stream, is_capturing = (
            current_raw_stream(device.index),
            torch.cuda.is_current_stream_capturing(),
        )
        kept = _kept.get(key)
        if kept and (kept[1] == stream or is_capturing):  # Another stream could overtake its making.
            return kept[0]
        made = new_schedule(None, None)
        if not kept and rows <= _MOST_ROWS_KEPT and not is_capturing:
            lasting = outside_graph_pools(device, lambda: [torch.empty_like(tensor) for tensor in made])
            _kept.setdefault(key, ((lasting[0].copy_(made[0]), lasting[1].copy_(made[1])), stream))
        return made

    def metadata() -> tuple[Any, None]:
        filled = target.lib.metadata()[0]
        filled.tile_scheduler_metadata, filled.num_splits = schedule()
        return filled, None

    lib = SimpleNamespace(metadata=metadata, decode=target.lib.decode)

    def run(q: Tensor, *tensors: Tensor | None) -> Tensor:
        return packed_decode(FLASH_MLA_HEADS, lib, q, *tensors[:4], softmax_scale=softmax_scale, sinks=tensors[4])

    return run
