"""Attention on FlashMLA, whose interface DeepSeek's and Hygon's builds share.

Each sparse function takes first the head counts that the build has kernels for, in ascending order. Other counts, and
lists that are not whole tiles, are padded.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import hal
from backends.common.checks import require, within_int32
from hal.base.layout import contiguous_copy
from ops.attention.cache import PACKED_DIMS, is_packed, is_v32
from ops.attention.sparse import LENGTHS, V32_CACHE, V32_OPTIONS, WIDE_SLOTS, SlotList, lists_of, value_width

CACHES = {"window_cache", "compressed_cache"}
SPARSE_EXTRAS = LENGTHS | WIDE_SLOTS | V32_CACHE | V32_OPTIONS
DECODE_NEEDS = {"metadata": "flash_mla:get_mla_metadata", "decode": "flash_mla:flash_mla_with_kvcache"}
PREFILL_NEEDS = {"prefill": "flash_mla:flash_mla_sparse_fwd"}

_PACKED_TILE, _PLAIN_TILE, _V_DIM = 64, 128, 512


@functools.cache
def _with_v4_kernels(entry: Callable[..., Any]) -> Callable[..., Any]:
    """SGLang's build keeps the Hopper, dense and V4 kernels, which upstream has dropped, behind a flag."""
    return functools.partial(entry, use_legacy=True) if "use_legacy" in inspect.signature(entry).parameters else entry


def dense_takes(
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


def dense_decode(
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
    return dense_on_schedule(lib, q, kv_cache, page_table, lengths, schedule, softmax_scale, v_dim)


def dense_on_schedule(
    lib: SimpleNamespace,
    q: Tensor,
    kv_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    schedule: Any,
    softmax_scale: float,
    v_dim: int,
) -> Tensor:
    out, _lse = _with_v4_kernels(lib.decode)(
        q, kv_cache.unsqueeze(2), page_table, lengths, v_dim, schedule, softmax_scale=softmax_scale, causal=True
    )
    return out.contiguous()


def has_aligned_pages(cache: Tensor) -> bool:
    """For a packed cache, whose pages may lie apart."""
    return cache.stride(1) == cache.shape[2] and cache.stride(0) % 16 == 0 and cache.data_ptr() % 16 == 0


def has_512_wide_values(q: Tensor, **options: Any) -> tuple[bool, str]:
    return q.shape[2] in PACKED_DIMS and value_width(q, **options) == _V_DIM, "D = 512, or D = 576 with v_dim = 512"


def _queries_take(head_counts: Sequence[int], q: Tensor, *, softmax_scale: float, **options: Any) -> str | None:
    return require(
        (q.dtype == torch.bfloat16, "a bf16 q"),
        (q.shape[1] <= head_counts[-1], f"at most {head_counts[-1]} heads"),
        has_512_wide_values(q, **options),
        (softmax_scale > 0, "a positive softmax_scale"),
        within_int32(q),
    )


def packed_takes(
    head_counts: Sequence[int],
    platform: hal.Platform,
    q: Tensor,
    *caches_and_slots: Tensor | None,
    **options: Any,
) -> str | None:
    caches = [each.cache for each in lists_of(*caches_and_slots)]
    return _queries_take(head_counts, q, **options) or require(
        (caches, "at least one slot a row"),
        (all(map(is_packed, caches)), "packed caches"),
        (len(caches) == 1 or not any(map(is_v32, caches)), "one list with 656-byte tokens"),
        (all(map(has_aligned_pages, caches)), "pages that start at multiples of 16 bytes"),
        (len(q) <= 2048, "at most 2048 rows, whose schedule must fit in shared memory"),
    )


def plain_takes(
    head_counts: Sequence[int],
    platform: hal.Platform,
    q: Tensor,
    *caches_and_slots: Tensor | None,
    **options: Any,
) -> str | None:
    caches = [each.cache for each in lists_of(*caches_and_slots)]
    is_one_plain_cache = len(caches) == 1 and not is_packed(caches[0])
    return _queries_take(head_counts, q, **options) or require((is_one_plain_cache, "one cache, not packed"))


def _padded_heads(head_counts: Sequence[int], q: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
    missing = next(count for count in head_counts if count >= q.shape[1]) - q.shape[1]
    if not missing:
        return q, sinks
    return pad(q, (0, 0, 0, missing)), None if sinks is None else pad(sinks, (0, missing))


def _own_heads(out: Tensor, q: Tensor) -> Tensor:
    return out if out.shape[1] == q.shape[1] else contiguous_copy(out[:, : q.shape[1]])


def _whole_tiles(listed: SlotList, tile: int) -> Tensor:
    """With holes past the lengths too: FlashMLA may fetch what lies there, and a NaN would spoil the row."""
    slots = listed.with_holes().int()
    missing = -slots.shape[1] % tile
    return (pad(slots, (0, missing), value=-1) if missing else slots).unsqueeze(1)


def _length(name: str, listed: SlotList) -> dict[str, Tensor]:
    return {} if listed.lens is None else {name: listed.lens.clamp(0, listed.slots.shape[1])}


def packed_decode(
    head_counts: Sequence[int],
    lib: SimpleNamespace,
    q: Tensor,
    *caches_and_slots: Tensor | None,
    softmax_scale: float,
    sinks: Tensor | None,
    **extras: Any,
) -> Tensor:
    """`lib` is that of `dense_decode`. It makes its schedule anew on each call."""
    main, *others = lists_of(*caches_and_slots, **extras)
    keywords = {} if is_v32(main.cache) else _length("topk_length", main)  # That kernel takes only the holes.
    for extra in others:
        keywords |= {"extra_k_cache": extra.cache.unsqueeze(2), **_length("extra_topk_length", extra)}
        keywords["extra_indices_in_kvcache"] = _whole_tiles(extra, _PACKED_TILE)
    queries, sinks = _padded_heads(head_counts, q, sinks)
    schedule, _splits = lib.metadata()
    out, _lse = _with_v4_kernels(lib.decode)(
        queries.unsqueeze(1),
        main.cache.unsqueeze(2),
        None,
        None,
        _V_DIM,
        schedule,
        softmax_scale=softmax_scale,
        is_fp8_kvcache=True,
        indices=_whole_tiles(main, _PACKED_TILE),
        attn_sink=sinks,
        **keywords,
    )
    return _own_heads(out.squeeze(1), q)


def plain_decode(
    head_counts: Sequence[int],
    lib: SimpleNamespace,
    q: Tensor,
    *caches_and_slots: Tensor | None,
    softmax_scale: float,
    sinks: Tensor | None,
    **extras: Any,
) -> Tensor:
    """On the prefill kernel, which does not split a row's list."""
    (listed,) = lists_of(*caches_and_slots, **extras)
    queries, sinks = _padded_heads(head_counts, q, sinks)
    rows, indices = listed.cache.view(-1, 1, q.shape[2]), _whole_tiles(listed, _PLAIN_TILE)
    keywords = {"attn_sink": sinks, **_length("topk_length", listed)}
    return _own_heads(_with_v4_kernels(lib.prefill)(queries, rows, indices, softmax_scale, **keywords)[0], q)
