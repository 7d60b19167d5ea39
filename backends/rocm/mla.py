"""`mla_decode` on AITER's plain split-KV mode.

Its persistent mode is left alone: there `max_split_per_batch` is a budget for the whole batch, so it can
neither honour `max_splits` nor keep a request's bits from depending on its neighbours.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import hal
from backends._common import require
from backends.rocm.registry import declare

_MOST_SPLITS = 8  # Random NaN is reported upstream at 16.
_MOST_TABLE_TOKENS = 2**22
# The most queries a request, by heads. A kernel that is missing aborts. With 16 heads bf16 goes up to 8, but is
# reported wrong above 4; and faults are reported for 32 heads on gfx950 and 64 on gfx942.
_MOST_QUERIES = {8: 1, 16: 4, 128: 8}
_ALSO_IN_BF16 = {"gfx942": {32: 8}, "gfx950": {64: 8}}


def takes(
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
    queries, heads, depth = q.shape[1:]
    is_fp8 = q.dtype == platform.fp8_dtype
    most_queries = _MOST_QUERIES | ({} if is_fp8 else _ALSO_IN_BF16[platform.arch])
    return require(
        (
            q.dtype == kv_cache.dtype and (is_fp8 or q.dtype == torch.bfloat16),
            f"q and kv_cache both bf16 or both {platform.fp8_dtype}",
        ),
        (is_fp8 or (q_scale is None and kv_scale is None), "no scales with bf16"),
        (depth == 576 and v_dim == 512, "D = 576 and v_dim = 512"),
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


@declare("mla_decode", "aiter", needs={"decode": "aiter.mla:mla_decode_fwd"}, accepts=takes)
def decode(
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
) -> Tensor:
    requests, queries, heads, depth = q.shape
    lengths = seq_lens.clamp(0, page_table.shape[1] * kv_cache.shape[1])
    counting = torch.arange(requests + 1, dtype=torch.int32, device=q.device)
    splits = max(1, min(lib.platform.cores // requests, _MOST_SPLITS, max_splits or _MOST_SPLITS))
    out = q.new_empty(requests, queries, heads, v_dim, dtype=torch.bfloat16)
    lib.decode(
        q.flatten(0, 1),
        kv_cache.view(-1, 1, 1, depth),  # Pages of one token: the only size that every kernel takes.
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
    return out.masked_fill_(sees_nothing[:, :, None, None], 0)  # It leaves NaN there.
