"""Causal grouped-query attention over paged K and V caches, for decode, prefill and a mix of both."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hal import LargeInput
from hal.op.arguments import Arguments, Case
from hal.op.call import Call
from hal.op.contract import Built
from hal.op.inputs import Inputs
from ops import _pages
from ops._common import ACTIVATIONS, define_op, fresh, is_readable, refuse_any, widened
from ops.attention.kv_cache import check_caches, make_caches

_KEYS_AT_A_TIME, _QUERIES_AT_A_TIME = 512, 128


def paged_attention_reference(
    q: Tensor,
    k_cache: LargeInput,
    v_cache: LargeInput,
    page_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor,
    *,
    softmax_scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor:
    """Causal attention of q [T, heads, D], which holds each request's last tokens, over that request's pages."""
    tensors = q, k_cache, v_cache, page_table, seq_lens, query_starts
    return _attention(_QUERIES_AT_A_TIME, *tensors, softmax_scale, window, sinks, k_scale, v_scale)


def _attention(
    at_a_time: int,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor,
    softmax_scale: float,
    window: int | None,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> Tensor:
    pages, page_size, kv_heads, _ = k_cache.shape
    width = page_table.shape[1] * page_size if pages and len(seq_lens) else 0
    if not width or not len(q):
        return torch.zeros_like(q, memory_format=torch.contiguous_format)
    requests, ends = as_decode(len(q), seq_lens.clamp(0, width), query_starts)
    scaled = (widened(q) * softmax_scale).unflatten(1, (kv_heads, -1))

    def read(cache: Tensor, scale: Tensor | None, table: Tensor, positions: Tensor, is_seen: Tensor) -> Tensor:
        rows = cache[_pages.look_up(table, positions, cache), positions % page_size].to(scaled.dtype)
        rows = rows.where(is_seen.any(1)[..., None, None], 0)
        return rows if scale is None else rows * scale.reshape(-1, 1)

    def attend(some: slice, tables: int, first: int, last: int) -> Tensor:
        """Online softmax for some tokens, which have one page table in all or one each."""
        rows, table = scaled[some].unflatten(0, (tables, -1)).clone(), page_table[requests[some][:tables]]
        row_max = rows.new_full((*rows.shape[:-1], 1), torch.finfo(rows.dtype).min)
        row_sum, accumulator = torch.zeros_like(row_max), torch.zeros_like(rows)
        if sinks is not None:
            logits = sinks.to(rows.dtype).reshape(kv_heads, -1, 1)
            row_max = torch.maximum(row_max, logits.detach())
            row_sum = (logits - row_max).exp()
        for start in range(first, last, _KEYS_AT_A_TIME):
            positions = torch.arange(start, min(start + _KEYS_AT_A_TIME, last), device=q.device)
            ages = ends[some].view(tables, -1, 1) - 1 - positions
            is_seen = (ages >= 0) & (ages < (window or width))
            scores = torch.einsum("bnkgd,btkd->bnkgt", rows, read(k_cache, k_scale, table, positions, is_seen))
            scores = scores.where(is_seen[:, :, None, None], -math.inf)
            new_max = torch.maximum(row_max, scores.detach().amax(-1, keepdim=True))
            weights, decay = (scores - new_max).exp(), (row_max - new_max).exp()
            values = torch.einsum("bnkgt,btkd->bnkgd", weights, read(v_cache, v_scale, table, positions, is_seen))
            row_sum, accumulator = row_sum * decay + weights.sum(-1, keepdim=True), accumulator * decay + values
            row_max = new_max
        return (accumulator / row_sum.where(row_sum != 0, 1)).flatten(0, 1)

    if q.dtype == torch.float64 or is_readable(ends):
        parts = [attend(*piece) for piece in _by_request(requests.tolist(), ends.tolist(), window, at_a_time)]
    else:  # In whole blocks, so that the table's width changes no bit.
        whole = -(-width // _KEYS_AT_A_TIME) * _KEYS_AT_A_TIME
        pieces = (slice(start, min(start + at_a_time, len(q))) for start in range(0, len(q), at_a_time))
        parts = [attend(some, some.stop - some.start, 0, whole) for some in pieces]
    return fresh(torch.cat(parts).flatten(1, 2), q.dtype)


def as_decode(count: int, seq_lens: Tensor, query_starts: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's request, and that request's length up to the token itself. Of a row of no request, that is 0."""
    tokens, starts = torch.arange(count, device=seq_lens.device), query_starts.long().clamp(0, count)
    requests = (torch.searchsorted(starts, tokens, right=True) - 1).clamp(0, len(seq_lens) - 1)
    ends = seq_lens[requests] - (starts[requests + 1] - 1 - tokens)
    return requests, ends.clamp(min=0).where((starts[0] <= tokens) & (tokens < starts[-1]), 0)


def _by_request(
    requests: list[int], ends: list[int], window: int | None, at_a_time: int
) -> Iterator[tuple[slice, int, int, int]]:
    """Runs of one request's tokens, each with the positions that it sees."""
    for _, run in itertools.groupby(range(len(ends)), lambda token: (requests[token], token // at_a_time)):
        tokens = list(run)
        some = slice(tokens[0], tokens[-1] + 1)
        yield some, 1, max(min(ends[some]) - window, 0) if window else 0, max(ends[some])


def _check(
    args: Arguments,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor,
    **given: Any,
) -> None:
    args.tensor("q", q, "T heads D", ACTIVATIONS, dtype_as="dtype")
    args.positive("q", "heads", "D")
    check_caches(args, q.dtype, k_cache, v_cache, k_scale=given["k_scale"], v_scale=given["v_scale"])
    if q.shape[1] % k_cache.shape[2]:
        args.fail("q", f"a multiple of the caches' {k_cache.shape[2]} KV heads", f"{q.shape[1]} heads")
    args.tensor("page_table", page_table, "B P", torch.int32)
    args.tensor("seq_lens", seq_lens, "B", torch.int32)
    args.tensor("query_starts", query_starts, (seq_lens.shape[0] + 1,), torch.int32)
    args.number("softmax_scale", given["softmax_scale"])
    if given["window"] is not None:
        args.integer("window", given["window"], least=1)
    if given["sinks"] is not None:
        args.tensor("sinks", given["sinks"], "heads", ACTIVATIONS, dtype_as="sink_dtype")


def _check_values(
    args: Arguments, q: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor, query_starts: Tensor, **_: Any
) -> None:
    is_wrong = (query_starts < query_starts.cummax(0).values.clamp(min=0)) | (query_starts > len(q))
    refuse_any(args, "query_starts", query_starts, is_wrong, f"entries from 0 to {len(q)} that never decrease")
    if len(k_cache):
        _pages.check_table(args, page_table, seq_lens, k_cache.shape[1], len(k_cache))


def _outputs(q: Tensor, *_: Any, **__: Any) -> Tensor:
    return q.new_empty(q.shape)


def _inputs(
    make: Inputs,
    T: int = 1,
    B: int | None = None,
    heads: int = 32,
    kv_heads: int = 8,
    D: int = 128,
    page_size: int = 16,
    tokens: int | None = None,
    P: int | None = None,
    dtype: str = "bfloat16",
    kv_dtype: str | None = None,
    head_scales: bool = False,
    sink_dtype: str | None = None,
    ragged: bool = False,
) -> Built:
    """B requests of `tokens` tokens share the T queries evenly. By default each has one, as in decode."""
    B = T if B is None else B
    if tokens is None:
        tokens = max(4096, -(-T // max(B, 1)))
        tokens = tokens if P is None else min(P * page_size, tokens)
    used = -(-tokens // max(page_size, 1))
    q = make.normal(T, heads, D, dtype=dtype)
    *caches, options = make_caches(make, (B * used + 1, page_size, kv_heads, D), kv_dtype or dtype, head_scales)
    page_table = make.empty(B, used if P is None else P, dtype=torch.int32).zero_()
    page_table[:, :used] = 1 + make.permutation(B, used)[:, : page_table.shape[1]]
    seq_lens = make.integers(B, low=tokens // 2 if ragged else tokens, high=tokens)
    query_starts = (torch.arange(B + 1, device=make.device) * T // max(B, 1)).int()
    if ragged and make.has_values and B:
        _roughen(q, caches, page_table, seq_lens, query_starts, too_long=tokens + 9 * (P is None))
    if sink_dtype:
        options["sinks"] = make.normal(heads, dtype=sink_dtype, mean=2.0, std=2.0)
    return q, *caches, page_table, seq_lens, query_starts, {"softmax_scale": max(D, 1) ** -0.5, **options}


def _roughen(
    q: Tensor, caches: list[Tensor], page_table: Tensor, seq_lens: Tensor, query_starts: Tensor, too_long: int
) -> None:
    """A prefill beside decodes, odd lengths, padding at both ends of q, and NaN or nonsense in all unowned pages."""
    count, page_size, device = len(seq_lens), caches[0].shape[1], q.device
    unusual = seq_lens.new_tensor([1, 0, too_long, -3])[: max(count - 2, 0)]
    seq_lens[1 : 1 + len(unusual)] = unusual
    if len(q) > count + 2:
        query_starts.copy_(torch.arange(len(q) - 1 - count, len(q), device=device))
        query_starts[0] = 1
        q[0] = q[-1] = math.nan
    if count > 7:
        query_starts[6] = query_starts[7]
    is_unowned = torch.arange(page_table.shape[1], device=device) * page_size >= seq_lens[:, None]
    for cache in caches:
        cache[0] = cache[page_table[is_unowned].long()] = torch.tensor(math.nan, device=device).to(cache.dtype)
    page_table.copy_(page_table.new_tensor([2**31 - 1, -7, 0])[page_table.long() % 3].where(is_unowned, page_table))


def _select(call: Call, rows: Tensor) -> dict[str, Tensor]:
    """Each token as a decode of its own, so that a test of batch invariance also compares the phases."""
    page_table, seq_lens, query_starts = (call.values[name] for name in ("page_table", "seq_lens", "query_starts"))
    if not len(seq_lens):
        return {}
    lengths = seq_lens.clamp(0, page_table.shape[1] * call.case["page_size"])
    requests, ends = (part[rows] for part in as_decode(call.row_count, lengths, query_starts))
    starts = torch.arange(len(ends) + 1, dtype=torch.int32, device=call.device)
    return {"page_table": page_table[requests], "seq_lens": ends.int(), "query_starts": starts}


def _traffic(call: Call) -> int:
    seq_lens, window = call.values["seq_lens"], call.values["window"]
    seen = seq_lens if window is None else seq_lens.minimum(call.values["query_starts"].diff().long() + window - 1)
    return 2 * call.values["q"].nbytes + 2 * int(seen.sum()) * call.values["k_cache"][:1, :1].nbytes


_SMALL: Case = {"T": 9, "B": 3, "heads": 4, "kv_heads": 2, "D": 64, "tokens": 260, "ragged": True}
_NARROW: Case = {"heads": 2, "kv_heads": 1, "D": 64, "ragged": True}
LLAMA_3_8B: Case = {"heads": 32, "kv_heads": 8}
QWEN3_32B: Case = {"heads": 64, "kv_heads": 8}
_WORKLOADS: list[Case] = [
    *({"T": rows, "tokens": tokens} for rows, tokens in ((1, 8192), (32, 8192), (128, 2048))),
    {"T": 8192, "B": 1, "tokens": 8192},
]


paged_attention = define_op(
    inputs=_inputs,
    tolerance=1e-2,
    check=_check,
    check_values=_check_values,
    outputs=_outputs,
    samples=[
        _SMALL,
        _SMALL | {"dtype": "float16", "window": 20},
        _SMALL | {"sink_dtype": "bfloat16"},
        _SMALL | {"kv_dtype": "float8_e4m3fn"},
        _SMALL | {"kv_dtype": "float8_e4m3fnuz", "head_scales": True},
        _SMALL | {"dtype": "float32"},
        _SMALL | {"page_size": 128},
        _SMALL | {"page_size": 64, "T": 5, "B": 5},
        _NARROW | {"T": 2, "tokens": 1300, "P": 256},
        {"T": 12, "tokens": 1500, "ragged": True},
        {"T": 700, "B": 9, "tokens": 1500, "ragged": True},
    ],
    edge_cases=[
        _SMALL | {"T": 0},
        _SMALL | {"B": 0},
        _SMALL | {"tokens": 0},
        {"T": 50, "B": 8, "heads": 6, "kv_heads": 2, "D": 24, "page_size": 5, "tokens": 40, "ragged": True},
        {"T": 3, "heads": 71, "kv_heads": 1, "D": 32, "page_size": 1, "tokens": 30, "window": 1},
        _NARROW | {"T": 7, "B": 1, "D": 8, "tokens": 1900, "window": 700, "sink_dtype": "float32"},
        _NARROW | {"T": 40, "B": 2, "D": 256, "page_size": 256, "tokens": 300},
        {"T": 600, "heads": 16, "kv_heads": 2, "D": 96, "page_size": 64, "tokens": 700, "ragged": True},
        {"T": 2100, "B": 8, "heads": 14, "kv_heads": 2, "D": 192, "tokens": 9000, "window": 4096, "ragged": True},
        {"T": 40, "B": 8, "heads": 64, "tokens": 20000, "kv_dtype": "float8_e4m3fn", "ragged": True},
    ],
    batch_dims=("T", "B", "P"),
    per_row=("q",),
    select=_select,
    batch_invariant=functools.partial(_attention, 1),
    reference_competes=False,
    traffic=_traffic,
    benchmarks=[model | workload for model in (LLAMA_3_8B, QWEN3_32B) for workload in _WORKLOADS],
    as_stored=("k_cache", "v_cache"),
)(paged_attention_reference)
