"""DeepSeek's indexer: its paged fp8 cache, and each query's scores against it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hal import Cache, CacheInput
from hal.op.arguments import Arguments, Case
from hal.op.call import Call
from hal.op.contract import Built
from hal.op.inputs import Inputs
from ops import _pages
from ops._common import FP8, define_op, fresh, refuse_any
from ops._lengths import Rows, by_length

SCALE_BYTES = 4
_TOKENS_AT_A_TIME = 256


def indexer_logits_reference(
    q: Tensor, weights: Tensor, k_cache: CacheInput, page_table: Tensor, seq_lens: Tensor
) -> Tensor:
    """For each key of a row, its scale times the sum over heads of weights * relu(q . key); -inf past the last."""
    pages, page_size, _ = k_cache.shape
    width = page_table.shape[1] * page_size
    reach = width if pages else 0
    lengths, (values, scales) = seq_lens.long().clamp(0, reach), _pages.packed_parts(k_cache, q.shape[2])

    def read(some: Rows, positions: Tensor) -> tuple[Tensor, Tensor]:
        at = _pages.look_up(page_table[some], positions, k_cache), positions % page_size
        return values[at], scales[at].view(torch.float32)[..., 0]

    return scores_of(q, weights, read, lengths, reach, width)


def scores_of(
    q: Tensor,
    weights: Tensor,
    read: Callable[[Rows, Tensor], tuple[Tensor, Tensor]],
    lengths: Tensor,
    reach: int,
    width: int,
) -> Tensor:
    """`read` gives some rows' keys, as bytes, and their scales at some positions. No length is above `reach`."""
    queries = fresh(q, weights.dtype)

    def score(some: Rows, longest: int, block: int) -> Tensor:
        rows, head_weights = queries[some], weights[some][..., None]
        out = weights.new_full((rows.shape[0], width), -math.inf)
        for start in range(0, longest, block):
            positions = torch.arange(start, start + block, device=q.device)
            owned, (stored, factors) = positions < lengths[some][:, None], read(some, positions)
            keys = stored.view(q.dtype).to(rows.dtype).where(owned[..., None], 0)
            scores = ((rows @ keys.mT).relu() * head_weights).sum(1) * factors.where(owned, 0)
            out[:, start : start + block] = scores.where(owned, -math.inf)[:, : width - start]
        return out

    return by_length(score, lengths, reach, _TOKENS_AT_A_TIME, may_wait=weights.dtype == torch.float64)


def indexer_cache_write_reference(keys: Tensor, scales: Tensor, k_cache: Cache, slots: Tensor) -> None:
    """Store fp8 keys [M, D] and their scales [M, 1], as `quant_fp8` gives them. A slot of -1 skips its row."""
    _write(keys, scales, k_cache, slots)


def _write(keys: Tensor, scales: Tensor, k_cache: Tensor, slots: Tensor) -> None:
    rows = fresh(keys, keys.dtype), fresh(scales.detach(), torch.float32)
    for part, source in zip(_pages.packed_parts(k_cache, keys.shape[1]), rows, strict=True):
        _pages.write(part, slots, source.view(-1).view(torch.uint8).view(len(keys), part.shape[2]))


def _check_cache(args: Arguments, k_cache: Tensor) -> None:
    args.tensor("k_cache", k_cache, (..., "page_size", args.case["D"] + SCALE_BYTES), torch.uint8)
    args.positive("k_cache", "page_size")
    _pages.check_packed(args, "k_cache", k_cache)


def check_queries(args: Arguments, q: Tensor, weights: Tensor) -> None:
    args.tensor("q", q, "M heads D", FP8, dtype_as="dtype")
    args.positive("q", "heads", "D")
    args.tensor("weights", weights, "M heads", torch.float32)


def _check_logits(
    args: Arguments, q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor
) -> None:
    check_queries(args, q, weights)
    _check_cache(args, k_cache)
    args.tensor("page_table", page_table, "M P", torch.int32)
    args.tensor("seq_lens", seq_lens, "M", torch.int32)


def _check_logits_values(args: Arguments, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor, **_: Any) -> None:
    pages, page_size, token_bytes = k_cache.shape
    if not pages or not page_table.numel():
        return
    _pages.check_table(args, page_table, seq_lens, page_size, pages)
    stored = _pages.packed_parts(k_cache, token_bytes - SCALE_BYTES)[1][page_table.long().clamp(0, pages - 1)]
    scales = fresh(stored.flatten(1), torch.uint8).view(torch.float32)
    is_wrong = (scales < 0) & (torch.arange(scales.shape[1], device=scales.device) < seq_lens[:, None])
    refuse_any(args, "k_cache", scales, is_wrong, "no negative scale at a row's positions")


def _outputs_logits(q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, seq_lens: Tensor) -> Tensor:
    return weights.new_empty(q.shape[0], page_table.shape[1] * k_cache.shape[1])


def make_key_cache(make: Inputs, pages: int, page_size: int, head_dim: int, dtype: str) -> Tensor:
    keys, scales = make.normal(pages, page_size * head_dim, dtype=dtype), make.uniform(pages, page_size, low=0.1)
    return torch.cat([keys.view(torch.uint8), scales.view(torch.uint8)], 1).view(
        pages, page_size, head_dim + SCALE_BYTES
    )


def _inputs_logits(
    make: Inputs,
    M: int = 1,
    heads: int = 64,
    D: int = 128,
    page_size: int = 64,
    tokens: int | None = None,
    P: int | None = None,
    dtype: str = "float8_e4m3fn",
    ragged: bool = False,
    prefill: bool = False,
) -> Built:
    """With `prefill` the rows are one request's last tokens, four to a key. Otherwise each has its own pages."""
    if tokens is None:
        tokens = 2048 if P is None else min(P * page_size, 2048)
    used, requests = -(-tokens // max(page_size, 1)), 1 if prefill else M
    k_cache = make_key_cache(make, requests * used + 1, page_size, D, dtype)
    page_table = make.empty(M, used if P is None else P, dtype=torch.int32).zero_()
    page_table[:, :used] = 1 + make.permutation(requests, used)[:, : page_table.shape[1]]
    seq_lens = make.integers(M, low=tokens // 2 if ragged else tokens, high=tokens)
    if prefill:
        seq_lens -= torch.arange(M - 1, -1, -1, device=make.device, dtype=torch.int32) // 4
    if ragged and make.has_values:
        unusual = seq_lens.new_tensor([0, 1, tokens + 9 * (P is None), -3])[: max(M - 1, 0)]
        seq_lens[1 : 1 + len(unusual)] = unusual
        unowned = torch.arange(page_table.shape[1], device=make.device) * page_size >= seq_lens[:, None]
        k_cache[0] = 0xFF  # NaN as a scale.
        page_table[unowned] = page_table.new_tensor([0, -7, 2**31 - 1])[page_table[unowned] % 3]
    return (make.normal(M, heads, D, dtype=dtype), make.normal(M, heads), k_cache, page_table, seq_lens)


def _traffic_logits(call: Call) -> int:
    q, k_cache, seq_lens = (call.values[name] for name in ("q", "k_cache", "seq_lens"))
    keys = min(int(seq_lens.clamp(min=0).sum()) * k_cache.shape[2], k_cache.nbytes)
    return q.nbytes + keys + call.pass_to(_outputs_logits).nbytes


_SMALL: Case = {"M": 3, "tokens": 200, "ragged": True}
_PREFILL: Case = {"M": 4101, "tokens": 1100, "prefill": True, "ragged": True}
_FNUZ: Case = {"dtype": "float8_e4m3fnuz"}


indexer_logits = define_op(
    inputs=_inputs_logits,
    tolerance=1e-3,
    check=_check_logits,
    check_values=_check_logits_values,
    outputs=_outputs_logits,
    samples=[_SMALL, _SMALL | _FNUZ, {"M": 33, "tokens": 9000, "ragged": True}, _PREFILL],
    edge_cases=[
        {"M": 0, "tokens": 64},
        {"M": 2, "tokens": 0},
        {"M": 5, "heads": 3, "D": 24, "page_size": 5, "tokens": 133, "ragged": True},
        {"M": 5, "heads": 32, "tokens": 300, "ragged": True},
        {"M": 1, "tokens": 100, "P": 40},
        {"M": 4500, "tokens": 2048, "prefill": True},
    ],
    batch_dims=("M", "P"),
    per_row=("q", "weights", "page_table", "seq_lens"),
    traffic=_traffic_logits,
    benchmarks=[
        *({"M": rows, "tokens": tokens} for rows, tokens in ((1, 2048), (1, 65536), (32, 8192), (128, 16384))),
        *({"M": rows, "tokens": tokens, "prefill": True} for rows, tokens in ((8192, 2048), (4096, 8192))),
    ],
    as_stored=("k_cache", "q"),
)(indexer_logits_reference)


def _check_write(args: Arguments, keys: Tensor, scales: Tensor, k_cache: Tensor, slots: Tensor) -> None:
    args.tensor("keys", keys, "M D", FP8, dtype_as="dtype")
    args.positive("keys", "D")
    args.tensor("scales", scales, ("M", 1), torch.float32)
    _check_cache(args, k_cache)
    args.tensor("slots", slots, "M", (torch.int32, torch.int64), dtype_as="slot_dtype")


def _inputs_write(
    make: Inputs, M: int = 1, D: int = 128, page_size: int = 64, dtype: str = "float8_e4m3fn", slot_dtype: str = "int32"
) -> Built:
    pages = -(-M // max(page_size, 1)) + 1
    keys, scales = make.normal(M, D, dtype=dtype), make.uniform(M, 1, low=0.1)
    slots = _pages.make_slots(make, M, pages, page_size, slot_dtype)
    return (keys, scales, make_key_cache(make, pages, page_size, D, dtype), slots)


indexer_cache_write = define_op(
    inputs=_inputs_write,
    tolerance=0.0,
    check=_check_write,
    samples=[{"M": 5}],
    edge_cases=[{"M": 0}, {"M": 70, "D": 24, "page_size": 5, "slot_dtype": "int64", **_FNUZ}, {"M": 3000}],
    batch_dims=("M",),
    per_row=("keys", "scales", "slots"),
    batch_invariant=_write,
    traffic=_pages.bytes_written,
    benchmarks=[{"M": 32}, {"M": 2**20}],
    as_stored=("k_cache", "keys"),
)(indexer_cache_write_reference)
