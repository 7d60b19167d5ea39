"""`sparse_mla_decode` on AITER, which takes each list flat, with where each row starts."""

from types import SimpleNamespace

import torch
from torch import Tensor

import hal
from backends._common import require, within_int32
from backends._shared_sparse import CACHES, filled_lists, has_aligned_pages
from backends.rocm.registry import declare
from hal.layout import is_dense
from ops.sparse import PACKED_D, is_packed

_NEEDS = {"decode": "aiter.ops.triton.attention.pa_decode_sparse:pa_decode_sparse"}
# Its exp is 0. With -inf, a row of holes would subtract -inf from -inf.
_NO_SINK = -1e30


def _flat(slots: Tensor) -> tuple[Tensor, Tensor]:
    starts = torch.arange(0, slots.numel() + 1, slots.shape[1], dtype=torch.int32, device=slots.device)
    return slots.view(-1), starts


def _sizes_take(q: Tensor, lists: list[tuple[Tensor, Tensor]], softmax_scale: float) -> str | None:
    return require(
        (lists, "at least one slot a row"),
        (q.shape[2] == PACKED_D, f"D = {PACKED_D}"),
        (softmax_scale > 0, "a positive softmax_scale"),
        within_int32(q, *(slots for _, slots in lists)),
    )


def _pool_takes(
    platform: hal.Platform, q: Tensor, *caches_and_slots: Tensor | None, softmax_scale: float, sinks: Tensor | None
) -> str | None:
    lists = filled_lists(*caches_and_slots)
    return _sizes_take(q, lists, softmax_scale) or require(
        (q.element_size() == 2, "a bf16 or fp16 q"),
        (len(lists) == 1 and not is_packed(lists[0][0]), "one cache, not packed"),
        within_int32(lists[0][0]),
    )


@declare("sparse_mla_decode", "aiter", needs=_NEEDS, accepts=_pool_takes, may_refuse=[{"has_sinks": False}])
def over_one_pool(
    lib: SimpleNamespace, q: Tensor, *caches_and_slots: Tensor | None, softmax_scale: float, sinks: Tensor | None
) -> Tensor:
    ((cache, slots),) = filled_lists(*caches_and_slots)
    if sinks is None:
        sinks = q.new_full((q.shape[1],), _NO_SINK, dtype=torch.float32)
    return lib.decode(q, cache.flatten(0, 1), *_flat(slots), sinks, softmax_scale)


def _pages_take(
    platform: hal.Platform, q: Tensor, *caches_and_slots: Tensor | None, softmax_scale: float, sinks: Tensor | None
) -> str | None:
    lists = filled_lists(*caches_and_slots)
    are_readable = all(has_aligned_pages(cache) if is_packed(cache) else is_dense(cache) for cache, _ in lists)
    return _sizes_take(q, lists, softmax_scale) or require(
        (q.dtype == torch.bfloat16, "a bf16 q"),
        (are_readable, "pages that start at multiples of 16 bytes, and lie back to back unless packed"),
    )


@declare(
    "sparse_mla_decode",
    "aiter_paged",
    needs=_NEEDS,
    accepts=_pages_take,
    archs={"gfx950"},
    strided=CACHES,
    may_refuse=[{"packed": False}, {"has_sinks": False}],
    priority=110,
)
def over_pages(
    lib: SimpleNamespace, q: Tensor, *caches_and_slots: Tensor | None, softmax_scale: float, sinks: Tensor | None
) -> Tensor:
    (cache, slots), *others = filled_lists(*caches_and_slots)
    extra = {}
    for extra_cache, extra_slots in others:
        indices, starts = _flat(extra_slots)
        extra = {"extra_cache": extra_cache, "extra_indices": indices, "extra_indptr": starts}
    return lib.decode(q, cache, *_flat(slots), sinks, softmax_scale, **extra)
