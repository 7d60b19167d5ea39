"""Dense and sparse MLA, on Hygon's FlashMLA."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

import hal
from backends.common import flash_mla
from backends.common.checks import (
    require,
    within_int32,
)
from backends.hcu import BELOW_OURS, backend, declare_for_bw
from ops.attention.sparse import lists_of

_SPARSE_HEADS = (*range(1, 17), 64, 128)
_OPTIONS_TO_TRY: list[dict[str, Any]] = [
    {"has_sinks": False},
    {"heads": 16},
    {"heads": 128},
    {"has_window_lens": True},
    {"has_compressed_lens": True},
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
