"""Dense MLA on AITER's plain split-KV mode, and sparse MLA, for which it takes each list flat with its rows' starts.
Also `paged_attention` on its unified attention.

The dense kernel's persistent mode is left alone: there `max_split_per_batch` is a budget for the whole batch, so it can
neither honour `max_splits` nor keep a request's bits from depending on its neighbours.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import hal
from backends.common import paged_attention as paged
from backends.common.checks import require, within_int32
from backends.common.flash_mla import CACHES, SPARSE_EXTRAS, has_aligned_pages
from backends.portable.attention import COMPRESS
from backends.rocm import ABOVE_OURS, BELOW_OURS, declare
from backends.rocm._builds import release
from backends.rocm._formats import declare_ours_for_shuffled_pages
from hal.base.layout import is_dense
from ops.attention.cache import PACKED_D, V32_D, V32_QUANTISED, is_packed
from ops.attention.sparse import LENGTHS, WIDE_SLOTS, SlotList, lists_of, value_width

_MOST_SPLITS = 8  # Random NaN is reported upstream at 16.
_MOST_TABLE_TOKENS = 2**22
# The most queries a request, by heads. A kernel that is missing aborts. With 16 heads bf16 goes up to 8, but is
# reported wrong above 4; and faults are reported for 32 heads on gfx950 and 64 on gfx942.
_MOST_QUERIES = {8: 1, 16: 4, 128: 8}
_ALSO_IN_BF16 = {"gfx942": {32: 8}, "gfx950": {64: 8}}
_FIRST_WITH_8_HEADS = {
    ("gfx942", torch.bfloat16): (0, 1, 14),
    ("gfx942", torch.float8_e4m3fnuz): (0, 1, 15),
    ("gfx950", torch.bfloat16): (0, 1, 14),
    ("gfx950", torch.float8_e4m3fn): (0, 1, 14),
}
# Listing the tokens takes some 20 launches. They are repaid only where its splits fill the GPU, and there are so many
# heads that our kernel reads the cache several times.
_DENSE_LEADS_FROM_REQUESTS, _DENSE_LEADS_FROM_QUERY_ROWS = 32, 128


def _dense_takes(
    platform: hal.Platform,
    q: Tensor,
    kv_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    v_dim: int,
    q_scale: Tensor | None,
    kv_scale: Tensor | None,
    **_: Any,
) -> str | None:
    queries, heads, head_dim = q.shape[1:]
    is_fp8 = q.dtype == platform.fp8_dtype
    most_queries = _MOST_QUERIES | ({} if is_fp8 else _ALSO_IN_BF16[platform.arch])
    return require(
        (
            q.dtype == kv_cache.dtype and (is_fp8 or q.dtype == torch.bfloat16),
            f"q and kv_cache both bf16 or both {platform.fp8_dtype}",
        ),
        (is_fp8 or (q_scale is None and kv_scale is None), "no scales with bf16"),
        (head_dim == 576 and v_dim == 512, "D = 576 and v_dim = 512"),
        (queries <= most_queries.get(heads, 0), f"heads and at most so many queries: {most_queries}"),
        (len(kv_cache) and page_table.shape[1], "at least one page"),
        (kv_cache.nbytes < 2**32, "a cache under 4 GiB, past which it misreads"),
        (
            page_table.numel() * kv_cache.shape[1] <= _MOST_TABLE_TOKENS,
            "a page table of at most 2^22 tokens, which it gets listed one by one",
        ),
    )


def _token_list(page_table: Tensor, lengths: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """Where each request starts, and all requests' slots back to back, padded since the host knows no length."""
    ends = lengths.cumsum(0, dtype=torch.int32)
    starts = pad(ends, (1, 0))
    index = torch.arange(page_table.numel() * page_size, dtype=torch.int32, device=lengths.device)
    is_listed = index < ends[-1]
    request = torch.searchsorted(ends, index, right=True, out_int32=True).where(is_listed, 0)
    position = (index - starts[request]).where(is_listed, 0)
    return starts, (page_table[request, position // page_size] * page_size + position % page_size).where(is_listed, 0)


def _dense_priority(platform: hal.Platform, q: Tensor, *_: Tensor, **__: Any) -> int:
    requests, queries, heads, _head_dim = q.shape
    leads = requests >= _DENSE_LEADS_FROM_REQUESTS and queries * heads >= _DENSE_LEADS_FROM_QUERY_ROWS
    return ABOVE_OURS if leads else BELOW_OURS


def _require_8_heads(lib: SimpleNamespace, dtype: torch.dtype) -> None:
    """Raises where the build would abort, so that the probe can route such calls around it."""
    first = _FIRST_WITH_8_HEADS.get((lib.platform.arch, dtype))
    if first is None or release(lib.aiter) < first:
        since = f" before AITER {'.'.join(map(str, first))}" if first else ""
        raise NotImplementedError(f"there is no kernel for 8 heads in {dtype} on {lib.platform.arch}{since}")


@declare(
    "mla_decode",
    "aiter",
    needs={"decode": "aiter.mla:mla_decode_fwd", "aiter": "aiter"},
    accepts=_dense_takes,
    priority=_dense_priority,
    may_refuse=[{"heads": 8, "dtype": dtype} for dtype in ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz")],
    writes_out=True,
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
    q_scale: Tensor | None,
    kv_scale: Tensor | None,
    max_splits: int | None,
    out: Tensor,
) -> None:
    requests, queries, heads, head_dim = q.shape
    if heads == 8:
        _require_8_heads(lib, q.dtype)
    lengths = seq_lens.clamp(0, page_table.shape[1] * kv_cache.shape[1])
    counting = torch.arange(requests + 1, dtype=torch.int32, device=q.device)
    splits = max(1, min(lib.platform.num_sms // requests, _MOST_SPLITS, max_splits or _MOST_SPLITS))
    lib.decode(
        q.flatten(0, 1),
        kv_cache.view(-1, 1, 1, head_dim),  # Pages of one token: the only size that every kernel takes.
        out.flatten(0, 1),
        counting * queries,
        *_token_list(page_table, lengths, kv_cache.shape[1]),
        torch.ones_like(lengths),
        queries,
        sm_scale=softmax_scale,
        num_kv_splits=splits,
        num_kv_splits_indptr=counting * splits,  # Without it, the count is only a suggestion.
        q_scale=None if q_scale is None else q_scale.view(1),
        kv_scale=None if kv_scale is None else kv_scale.view(1),
    )
    sees_nothing = lengths[:, None] <= torch.arange(queries - 1, -1, -1, device=q.device)
    out.masked_fill_(sees_nothing[:, :, None, None], 0)  # It leaves NaN there.


_SPARSE_NEEDS = {"decode": "aiter.ops.triton.attention.pa_decode_sparse:pa_decode_sparse"}
# Its exp is 0. With -inf, a row of holes would subtract -inf from -inf.
_NO_SINK = -1e30
# Taking the holes out costs 7 launches a list, which only a call of so many rows times heads repays.
_COMPACTING_PAYS_FROM = 256 * 64


def _reads_holes(platform: hal.Platform, q: Tensor) -> bool:
    """That kernel fetches slot 0 for a hole and weighs it with 0, so NaN or infinity there would spoil the row."""
    return platform.arch == "gfx950" and q.dtype == torch.bfloat16


def _flat(lib: SimpleNamespace, q: Tensor, listed: SlotList) -> tuple[Tensor, Tensor]:
    """All rows' slots back to back, and where each row starts."""
    slots = listed.with_holes().int()
    flat, count, width = slots.view(-1), slots.numel(), slots.shape[1]
    if listed.lens is None and not _reads_holes(lib.platform, q):
        return flat, torch.arange(0, count + 1, width, dtype=torch.int32, device=slots.device)
    is_listed = flat >= 0
    before = pad(is_listed.cumsum(0), (1, 0))
    compacted = flat.new_zeros(count + 1).scatter_(0, before[:-1].where(is_listed, count), flat)  # Holes go last.
    return compacted[:count], before[::width].to(torch.int32, memory_format=torch.contiguous_format)


def _sparse_priority(bonus: int) -> Callable[..., int]:
    def priority(platform: hal.Platform, q: Tensor, *_: Tensor | None, **given: Any) -> int:
        compacts = _reads_holes(platform, q) or LENGTHS & given.keys()
        trails = compacts and len(q) * q.shape[1] < _COMPACTING_PAYS_FROM
        return (BELOW_OURS if trails else ABOVE_OURS) + bonus

    return priority


def _sizes_take(q: Tensor, lists: list[SlotList], softmax_scale: float) -> str | None:
    return require(
        (lists, "at least one slot a row"),
        (q.shape[2] == PACKED_D, f"D = {PACKED_D}"),
        (softmax_scale > 0, "a positive softmax_scale"),
        within_int32(q, *(each.slots for each in lists)),
    )


def _pool_takes(
    platform: hal.Platform, q: Tensor, *caches_and_slots: Tensor | None, softmax_scale: float, **_: Any
) -> str | None:
    lists = lists_of(*caches_and_slots)
    return _sizes_take(q, lists, softmax_scale) or require(
        (q.element_size() == 2, "a bf16 or fp16 q"),
        (len(lists) == 1 and not is_packed(lists[0].cache), "one cache, not packed"),
        within_int32(lists[0].cache),
    )


@declare(
    "sparse_mla_decode",
    "aiter",
    needs=_SPARSE_NEEDS,
    accepts=_pool_takes,
    extras=LENGTHS | WIDE_SLOTS,
    priority=_sparse_priority(0),
    may_refuse=[{"has_sinks": False}],
)
def over_one_pool(
    lib: SimpleNamespace,
    q: Tensor,
    *caches_and_slots: Tensor | None,
    softmax_scale: float,
    sinks: Tensor | None,
    **extras: Any,
) -> Tensor:
    (listed,) = lists_of(*caches_and_slots, **extras)
    if sinks is None:
        sinks = q.new_full((q.shape[1],), _NO_SINK, dtype=torch.float32)
    return lib.decode(q, listed.cache.flatten(0, 1), *_flat(lib, q, listed), sinks, softmax_scale)


def _has_readable_pages(lists: list[SlotList]) -> tuple[bool, str]:
    are_readable = all(has_aligned_pages(cache) if is_packed(cache) else is_dense(cache) for cache, *_ in lists)
    return are_readable, "pages that start at multiples of 16 bytes, and lie back to back unless packed"


def _pages_take(
    platform: hal.Platform, q: Tensor, *caches_and_slots: Tensor | None, softmax_scale: float, **_: Any
) -> str | None:
    lists = lists_of(*caches_and_slots)
    return _sizes_take(q, lists, softmax_scale) or require(
        (q.dtype == torch.bfloat16, "a bf16 q"), _has_readable_pages(lists)
    )


@declare(
    "sparse_mla_decode",
    "aiter_paged",
    needs={**_SPARSE_NEEDS, "takes_pages": "backends.rocm._builds:sparse_decode_of_aiter_0_1_20"},
    accepts=_pages_take,
    archs={"gfx950"},
    strided=CACHES,
    extras=LENGTHS | WIDE_SLOTS,
    may_refuse=[{"packed": False}, {"has_sinks": False}],
    priority=_sparse_priority(1),
)
def over_pages(
    lib: SimpleNamespace,
    q: Tensor,
    *caches_and_slots: Tensor | None,
    softmax_scale: float,
    sinks: Tensor | None,
    **extras: Any,
) -> Tensor:
    main, *others = lists_of(*caches_and_slots, **extras)
    extra = {}
    for other in others:
        indices, starts = _flat(lib, q, other)
        extra = {"extra_cache": other.cache, "extra_indices": indices, "extra_indptr": starts}
    return lib.decode(q, main.cache, *_flat(lib, q, main), sinks, softmax_scale, **extra)


def _v32_takes(
    platform: hal.Platform,
    q: Tensor,
    *caches_and_slots: Tensor | None,
    softmax_scale: float,
    sinks: Tensor | None,
    **extras: Any,
) -> str | None:
    lists = lists_of(*caches_and_slots)
    return require(
        (q.dtype == torch.bfloat16, "a bf16 q"),
        (q.shape[2] == V32_D and value_width(q, **extras) == V32_QUANTISED, "D = 576 and v_dim = 512"),
        (len(lists) == 1 and sinks is None, "one list with at least one slot a row, and no sinks"),
        (softmax_scale > 0, "a positive softmax_scale"),
    ) or require(_has_readable_pages(lists), within_int32(q, lists[0].slots))


@declare(
    "sparse_mla_decode",
    "aiter_v32",
    needs={"attend": "aiter.ops.triton.attention.sparse_mla:sparse_mla_fwd"},
    accepts=_v32_takes,
    archs={"gfx950"},
    strided=CACHES,
    extras=SPARSE_EXTRAS,
    priority=_sparse_priority(0),
    writes_out=True,
)
def over_v32_pages(
    lib: SimpleNamespace,
    q: Tensor,
    *caches_and_slots: Tensor | None,
    softmax_scale: float,
    out: Tensor,
    **extras: Any,
) -> None:
    (listed,) = lists_of(*caches_and_slots, **extras)
    slots, starts = _flat(lib, q, listed)
    lib.attend(q, listed.cache, starts, slots, softmax_scale, has_invalid=False, out=out)
    out.masked_fill_((starts.diff() == 0)[:, None, None], 0)  # What it makes of an empty list is not known.


declare_ours_for_shuffled_pages(COMPRESS, "cache")


def _paged_takes(platform: hal.Platform, q: Tensor, *tensors: Tensor, **options: Any) -> str | None:
    k_cache, v_cache, page_table, *_ = tensors
    scales = [options[name] for name in ("k_scale", "v_scale") if options[name] is not None]
    return require(
        *paged.usual_needs(q, k_cache, v_cache, page_table, options["softmax_scale"]),
        (k_cache.dtype in (q.dtype, platform.fp8_dtype), "caches of q's dtype or this GPU's fp8"),
        (all(scale.numel() == 1 for scale in scales), "one scale for each cache"),
        (32 <= q.shape[2] <= 256, "D from 32 to 256"),
        (k_cache.shape[1] in (16, 32, 64, 128), "pages of 16, 32, 64 or 128 tokens"),
    )


@declare(
    "paged_attention",
    "aiter",
    needs={
        "attend": tuple(
            f"aiter.ops.triton{folder}.unified_attention:unified_attention" for folder in (".attention", "")
        )
    },
    accepts=_paged_takes,
    priority=lambda platform, q, *tensors, **_: ABOVE_OURS if paged.is_prefill(q, tensors[2]) else BELOW_OURS,
    strided=paged.STRIDED,
    writes_out=True,
)
def _paged(
    lib: SimpleNamespace, q: Tensor, k_cache: Tensor, v_cache: Tensor, *tensors: Tensor, out: Tensor, **options: Any
) -> None:
    batch = paged.Batch.of(q, k_cache, *tensors)
    keywords = batch.as_varlen(options["softmax_scale"], options["window"])
    keywords |= {"q_descale": None, "k_descale": options["k_scale"], "v_descale": options["v_scale"]}
    lib.attend(q, k_cache, v_cache, out, **keywords, softcap=0.0, sinks=options["sinks"])
    paged.zero_rows(out, batch.is_void)
