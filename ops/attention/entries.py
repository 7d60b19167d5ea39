"""The three caches that a fused op may store into: the packed attention cache, an unpacked one, and the indexer's."""

import math

import torch
from torch import Tensor

from hal import Platform
from hal.backend.comparison import same_bits
from hal.op.inputs import Inputs
from ops import _pages
from ops._rounding import distance_to_tie
from ops.attention.cache import DEFAULT_FP8, PACKED_BYTES, VALUE_BYTES, gathered, is_packed, write_rows
from ops.indexer import logits
from ops.quant import quantised


def is_indexers(cache: Tensor, head_dim: int) -> bool:
    return is_packed(cache) and cache.shape[2] == head_dim + logits.SCALE_BYTES


def default_fp8(cache: Tensor, head_dim: int, platform: Platform) -> torch.dtype:
    return platform.fp8_dtype if is_indexers(cache, head_dim) else DEFAULT_FP8


def store(rows: Tensor, cache: Tensor, slots: Tensor, fp8_dtype: torch.dtype) -> None:
    if is_indexers(cache, rows.shape[1]):
        logits.indexer_cache_write_reference(*quantised(rows.detach(), rows.shape[1], False, fp8_dtype), cache, slots)
    else:
        write_rows(rows, cache, slots, fp8_dtype=fp8_dtype)


def _parts(cache: Tensor, head_dim: int) -> tuple[Tensor, ...]:
    if not is_packed(cache):
        return (cache,)
    return _pages.packed_parts(cache, head_dim if is_indexers(cache, head_dim) else VALUE_BYTES)


def loaded(cache: Tensor, slots: Tensor, head_dim: int, fp8_dtype: torch.dtype) -> Tensor:
    """The rows in these slots, in float64."""
    if not is_indexers(cache, head_dim):
        return gathered(cache, slots, torch.float64, fp8_dtype)
    keys, scales = (_pages.read(part, slots) for part in _parts(cache, head_dim))
    return keys.view(fp8_dtype).double() * scales.view(torch.float32)


def error(found: Tensor, expected: Tensor, slots: Tensor, exact: Tensor, fp8_dtype: torch.dtype) -> float:
    """Of a cache that should hold the rows `exact` in these slots, rounded, and be as it was everywhere else."""
    is_kept, head_dim, elsewhere = _pages.is_slot(slots, found), exact.shape[1], found.clone()
    slots, exact = slots[is_kept], exact[is_kept]
    for part, right in zip(_parts(elsewhere, head_dim), _parts(expected, head_dim), strict=True):
        _pages.write(part, slots, _pages.read(right, slots))
    if not same_bits((elsewhere,), (expected,)):
        return math.inf
    if not len(slots):
        return 0.0
    return distance_to_tie(
        loaded(found, slots, head_dim, fp8_dtype), loaded(expected, slots, head_dim, fp8_dtype), exact
    )


def make_cache(
    make: Inputs, rows: int, page_size: int, head_dim: int, kind: str, slot_dtype: str
) -> tuple[Tensor, Tensor]:
    """A cache of noise and the slots of these rows. `kind` is "packed", "indexer", or an unpacked cache's dtype."""
    pages = -(-rows // max(page_size, 1)) + 1
    if width := {"packed": PACKED_BYTES, "indexer": head_dim + logits.SCALE_BYTES}.get(kind):
        cache = make.integers(pages, page_size, width, high=255, dtype=torch.uint8)
    else:
        cache = make.normal(pages, page_size, head_dim, dtype=kind)
    return cache, _pages.make_slots(make, rows, pages, page_size, slot_dtype)
