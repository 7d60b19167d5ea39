"""The indexer as engines run it in prefill: the requests' keys gathered end to end, and a range for each row."""

import math
from typing import Any

import torch
from torch import Tensor

from hal import CacheInput
from hal.op.arguments import Arguments, Case
from hal.op.call import Call
from hal.op.contract import Built
from hal.op.inputs import Inputs, dtype_named
from hal.platforms.devices import platform_of
from ops import _pages
from ops._common import FP8, define_op, fresh, refuse_any
from ops._lengths import Rows
from ops.indexer.logits import SCALE_BYTES, check_queries, make_key_cache, scores_of
from ops.quant import QuantFp8


def indexer_cache_gather_reference(
    k_cache: CacheInput, page_table: Tensor, offsets: Tensor, *, count: int, fp8_dtype: torch.dtype | None = None
) -> QuantFp8:
    """`count` keys and their scales. Those from offsets[b] to offsets[b + 1] are request b's first; the rest are 0."""
    keys, scales = _outputs_gather(k_cache, count=count, fp8_dtype=fp8_dtype)
    (requests, table_width), page_size = page_table.shape, k_cache.shape[1]
    results = keys.view(torch.uint8).zero_(), scales.view(torch.uint8).zero_()
    if len(k_cache) and page_table.numel():
        rows, bounds = torch.arange(count, device=k_cache.device), fresh(offsets, torch.int64)
        request = (torch.searchsorted(bounds, rows, right=True) - 1).clamp(0, requests - 1)
        positions = rows - bounds[request]
        is_key = (positions >= 0) & (positions < table_width * page_size) & (rows < bounds[request + 1])
        pages = page_table[request, (positions // page_size).clamp(0, table_width - 1)].long()
        for result, part in zip(results, _pages.packed_parts(k_cache, keys.shape[1]), strict=True):
            result.copy_(part[pages.clamp(0, len(k_cache) - 1), positions % page_size].where(is_key[:, None], 0))
    return QuantFp8(keys, scales)


def indexer_prefill_logits_reference(
    q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor, starts: Tensor, ends: Tensor, *, width: int | None = None
) -> Tensor:
    """As `indexer_logits`, for each row's keys from its start to its end. Column 0 is the row's own start."""
    width = len(keys) if width is None else width
    firsts = starts.long().clamp(0, len(keys))
    lengths = (ends.long().clamp(max=len(keys)) - firsts).clamp(0, width)

    def read(some: Rows, positions: Tensor) -> tuple[Tensor, Tensor]:
        at = (firsts[some][:, None] + positions).clamp(max=len(keys) - 1)
        return keys.view(torch.uint8)[at], scales[at, 0]

    return scores_of(q, weights, read, lengths, min(width, len(keys)), width)


def _check_gather(
    args: Arguments, k_cache: Tensor, page_table: Tensor, offsets: Tensor, count: int, fp8_dtype: torch.dtype | None
) -> None:
    args.tensor("k_cache", k_cache, (..., "page_size", ...), torch.uint8)
    args.positive("k_cache", "page_size")
    if k_cache.shape[2] <= SCALE_BYTES:
        args.fail("k_cache", f"D + {SCALE_BYTES} bytes a token, with D of at least 1", k_cache.shape[2])
    _pages.check_packed(args, "k_cache", k_cache)
    args.case["D"] = k_cache.shape[2] - SCALE_BYTES
    args.tensor("page_table", page_table, "B P", torch.int32)
    args.tensor("offsets", offsets, (args.case["B"] + 1,), torch.int32)
    _check_size(args, "count", count, "N")
    if fp8_dtype is not None:
        args.dtype("fp8_dtype", fp8_dtype, FP8)


def _check_size(args: Arguments, name: str, value: int, size: str) -> None:
    """The option changes with every batch, so it counts as a size: plans round those up to a power of two."""
    args.integer(name, value, least=0)
    args.case[size] = args.case.pop(name)


def _check_gather_values(args: Arguments, k_cache: Tensor, page_table: Tensor, offsets: Tensor, **_: Any) -> None:
    lengths = offsets.long().diff(prepend=offsets.new_zeros(1))
    refuse_any(args, "offsets", offsets, lengths < 0, "entries that are not negative and never decrease")
    if len(k_cache):
        _pages.check_table(args, page_table, lengths[1:], k_cache.shape[1], len(k_cache))


def _outputs_gather(k_cache: Tensor, *_: Tensor, count: int, fp8_dtype: torch.dtype | None) -> QuantFp8:
    dtype = fp8_dtype or platform_of(k_cache.device).fp8_dtype
    keys = k_cache.new_empty(count, k_cache.shape[2] - SCALE_BYTES, dtype=dtype)
    return QuantFp8(keys, k_cache.new_empty(count, 1, dtype=torch.float32))


def _inputs_gather(
    make: Inputs,
    N: int = 16384,
    B: int = 1,
    D: int = 128,
    page_size: int = 64,
    P: int | None = None,
    fp8_dtype: str | None = None,
    ragged: bool = False,
) -> Built:
    """With `ragged`, the first request is empty, and the last keys belong to none."""
    offsets = torch.arange(B + 1, device=make.device) * N // max(B, 1)
    if ragged:
        offsets = (offsets - N // max(B, 1)).clamp(min=0)
    used = -(-N // max(B * page_size, 1))
    page_table = make.empty(B, used if P is None else P, dtype=torch.int32).fill_(-1)
    page_table[:, :used] = make.permutation(B, used)[:, : page_table.shape[1]]
    k_cache = make_key_cache(make, B * used, page_size, D, "float8_e4m3fn")
    k_cache.masked_fill_(k_cache == 0x80, 0)  # NaN in e4m3fnuz.
    return k_cache, page_table, offsets.int(), {"count": N, "fp8_dtype": fp8_dtype and dtype_named(fp8_dtype)}


indexer_cache_gather = define_op(
    inputs=_inputs_gather,
    tolerance=0.0,
    check=_check_gather,
    check_values=_check_gather_values,
    outputs=_outputs_gather,
    canonical=True,
    samples=[{"N": 200, "B": 3, "ragged": True}],
    edge_cases=[
        {"N": 0},
        {"N": 5, "B": 0},
        {"N": 90, "B": 7, "D": 24, "page_size": 5, "fp8_dtype": "float8_e4m3fnuz", "ragged": True},
        {"N": 200, "P": 2},
        {"N": 40, "B": 100, "page_size": 1},
    ],
    batch_dims=("B", "N", "P"),
    per_row=(),
    batch_invariant=indexer_cache_gather_reference,
    benchmarks=[{"N": 2048}, {"N": 2**18, "B": 8}],
    as_stored=("k_cache",),
)(indexer_cache_gather_reference)


def _check_logits(
    args: Arguments,
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    scales: Tensor,
    starts: Tensor,
    ends: Tensor,
    width: int | None,
) -> None:
    check_queries(args, q, weights)
    args.tensor("keys", keys, "N D", q.dtype)
    args.tensor("scales", scales, ("N", 1), torch.float32)
    args.tensor("starts", starts, "M", torch.int32)
    args.tensor("ends", ends, "M", torch.int32)
    if width is not None:
        _check_size(args, "width", width, "L")


def _check_logits_values(args: Arguments, scales: Tensor, starts: Tensor, ends: Tensor, **given: Any) -> None:
    count, width = len(scales), given["width"]
    firsts = starts.long().clamp(0, count)
    lasts = (firsts + (ends - firsts).clamp(0, width if width is not None else count)).clamp(max=count)
    covers = torch.bincount(firsts, minlength=count + 1) - torch.bincount(lasts, minlength=count + 1)
    is_used = covers.cumsum(0)[:count, None] > 0
    refuse_any(args, "scales", scales, (scales < 0) & is_used, "no negative scale in a row's range")


def _outputs_logits(q: Tensor, weights: Tensor, keys: Tensor, *_: Tensor, width: int | None) -> Tensor:
    return weights.new_empty(q.shape[0], keys.shape[0] if width is None else width)


def _inputs_logits(
    make: Inputs,
    M: int = 1,
    heads: int = 64,
    D: int = 128,
    N: int = 2048,
    L: int | None = None,
    requests: int = 1,
    dtype: str = "float8_e4m3fn",
    ragged: bool = False,
) -> Built:
    """The requests share the rows and the keys evenly. Each one's rows are its last tokens, four to a key."""
    rows, parts = torch.arange(M, device=make.device), max(requests, 1)
    request = rows * parts // max(M, 1)
    starts, rows_after = request * N // parts, -(-(request + 1) * M // parts) - 1 - rows
    ends = torch.maximum((request + 1) * N // parts - rows_after // 4, starts)
    scales = make.uniform(N, 1, low=0.1)
    if ragged and make.has_values:
        unusual = starts.new_tensor([[N // 2, N + 9], [-3, 1], [7, 2], [N + 5, N + 70]])[: max(M - 1, 0)]
        starts[1 : 1 + len(unusual)], ends[1 : 1 + len(unusual)] = unusual.T
        at = torch.arange(N, device=make.device)[:, None]
        scales[~((starts <= at) & (at < ends)).any(1)] = math.nan
    queries, keys = make.normal(M, heads, D, dtype=dtype), make.normal(N, D, dtype=dtype)
    return queries, make.normal(M, heads), keys, scales, starts.int(), ends.int(), {"width": L}


def _traffic_logits(call: Call) -> int:
    return sum(call.values[name].nbytes for name in ("q", "keys")) + call.pass_to(_outputs_logits).nbytes


_SMALL: Case = {"M": 6, "N": 150, "requests": 2, "ragged": True}

indexer_prefill_logits = define_op(
    inputs=_inputs_logits,
    tolerance=1e-3,
    check=_check_logits,
    check_values=_check_logits_values,
    outputs=_outputs_logits,
    samples=[_SMALL, _SMALL | {"L": 70, "dtype": "float8_e4m3fnuz"}, {"M": 4101, "N": 3001, "L": 1024, "requests": 3}],
    edge_cases=[
        {"M": 0},
        {"M": 2, "N": 0, "L": 5},
        {"M": 2, "N": 9, "L": 0},
        {"M": 5, "heads": 3, "D": 24, "N": 133, "L": 200, "ragged": True},
        {"M": 5, "heads": 32, "N": 200, "L": 64, "requests": 3, "ragged": True},
        {"M": 4500, "N": 2048, "requests": 2},
    ],
    batch_dims=("M", "N", "L"),
    per_row=("q", "weights", "starts", "ends"),
    traffic=_traffic_logits,
    benchmarks=[{"M": 256, "N": 32768}, {"M": 8192, "N": 2048}, {"M": 4096, "N": 8192}],
    as_stored=("q", "keys"),
)(indexer_prefill_logits_reference)
