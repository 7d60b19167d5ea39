"""Dense and sparse MLA, on Hygon's FlashMLA."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

import hal
from backends import _shared_adapters as shared
from backends import _shared_sparse as sparse
from backends._common import require, within_int32
from backends.hcu.registry import declare_for_bw

_SPARSE_HEADS = (*range(1, 17), 64, 128)
_OPTIONS_TO_TRY: list[dict[str, Any]] = [{"has_sinks": False}, {"heads": 16}, {"heads": 128}]


def _with_small_caches(takes: Callable[..., str | None]) -> Callable[..., str | None]:
    def accepts(platform: hal.Platform, q: Tensor, *caches_and_slots: Tensor | None, **options: Any) -> str | None:
        caches = [cache for cache, _ in sparse.filled_lists(*caches_and_slots)]
        return takes(_SPARSE_HEADS, platform, q, *caches_and_slots, **options) or require(within_int32(*caches))

    return accepts


declare_for_bw("mla_decode", "flash_mla", needs=shared.FLASH_MLA_NEEDS, accepts=shared.flash_mla_takes)(
    shared.flash_mla_decode
)
declare_for_bw(
    "sparse_mla_decode",
    "flash_mla",
    needs=shared.FLASH_MLA_NEEDS,
    accepts=_with_small_caches(sparse.packed_takes),
    strided=sparse.CACHES,
    may_refuse=_OPTIONS_TO_TRY,
)(functools.partial(sparse.packed_decode, _SPARSE_HEADS))

# The decode entry takes bf16 caches too, but then reads its split count back from the device on every call.
declare_for_bw(
    "sparse_mla_decode",
    "flash_mla_prefill",
    needs=sparse.PLAIN_NEEDS,
    accepts=_with_small_caches(sparse.plain_takes),
    may_refuse=_OPTIONS_TO_TRY,
)(functools.partial(sparse.plain_decode, _SPARSE_HEADS))
