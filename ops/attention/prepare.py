"""What DeepSeek-V4 does to q and kv between their projections and the attention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hal import Cache, SmallWeight
from hal.backend.comparison import relative_error
from hal.op.arguments import Arguments, Case
from hal.op.call import Call
from hal.op.contract import Built, Results
from hal.op.inputs import Inputs
from ops._common import ACTIVATIONS, FP8, define_op, fresh, widened
from ops._rows import rounding_tolerance
from ops.attention import entries
from ops.attention.cache import DEFAULT_FP8, PACKED_D, check_cache
from ops.norm import normalised
from ops.rope import INDICES, bytes_apart_from_table, check_positions, check_rotary, make_rotary, rotated


def qkv_prepare_reference(
    q: Tensor,
    kv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    cache: Cache,
    slots: Tensor,
    *,
    kv_weight: SmallWeight | None = None,
    eps: float = 1e-6,
    fp8_dtype: torch.dtype = DEFAULT_FP8,
) -> Tensor:
    """Returns q [M, heads, D] with each head normed and rotated. Stores kv [M, D], rotated, and normed if weighted."""
    entries.store(_keys(kv, positions, cos_sin, kv_weight, eps), cache, slots, fp8_dtype)
    return fresh(rotated(normalised(widened(q), None, eps), positions, cos_sin), q.dtype)


def _keys(kv: Tensor, positions: Tensor, cos_sin: Tensor, kv_weight: Tensor | None, eps: float) -> Tensor:
    return rotated(kv if kv_weight is None else normalised(widened(kv), kv_weight, eps), positions, cos_sin)


def _check(args: Arguments, q: Tensor, kv: Tensor, positions: Tensor, cos_sin: Tensor, **given: Any) -> None:
    args.tensor("q", q, "M heads D", ACTIVATIONS, dtype_as="dtype")
    args.positive("q", "heads", "D")
    args.tensor("kv", kv, "M D", q.dtype)
    check_rotary(args, positions, cos_sin, args.case["D"])
    check_cache(args, "cache", given["cache"], "page_size", (torch.uint8, q.dtype))
    args.tensor("slots", given["slots"], "M", INDICES, dtype_as="slot_dtype")
    args.case["weight_dtype"] = "none"
    if given["kv_weight"] is not None:
        args.tensor("kv_weight", given["kv_weight"], "D", ACTIVATIONS, dtype_as="weight_dtype")
    args.number("eps", given["eps"], least=0)
    args.dtype("fp8_dtype", given["fp8_dtype"], FP8)


def _inputs(
    make: Inputs,
    M: int = 1,
    heads: int = 64,
    D: int = PACKED_D,
    R: int = 64,
    max_positions: int = 256,
    page_size: int = 64,
    dtype: str = "bfloat16",
    packed: bool = True,
    weight_dtype: str = "same",
    position_dtype: str = "int64",
    slot_dtype: str = "int64",
    page_gap: int = 0,
) -> Built:
    q, kv = make.normal(M, heads, D, dtype=dtype, std=2.0), make.normal(M, D, dtype=dtype, std=2.0)
    kv[1:2, : D // 2] = 0
    cache, slots = entries.make_cache(make, M, page_size, D, "packed" if packed else dtype, slot_dtype)
    if page_gap:
        cache = pad(cache.flatten(1), (0, page_gap))[:, :-page_gap].unflatten(1, cache.shape[1:])
    weight_dtype = dtype if weight_dtype == "same" else weight_dtype
    weight = None if weight_dtype == "none" else make.normal(D, dtype=weight_dtype, mean=1.0, std=0.3)
    return q, kv, *make_rotary(make, M, max_positions, R, position_dtype), cache, slots, {"kv_weight": weight}


def _error(call: Call, results: Results, expected: Results) -> float:
    given = call.values
    keys = _keys(given["kv"].double(), given["positions"], given["cos_sin"], given["kv_weight"], given["eps"])
    stored = entries.error(results[1], expected[1], given["slots"], keys, given["fp8_dtype"])
    return max(relative_error(results[0], expected[0]), stored)


def _traffic(call: Call) -> int:
    return bytes_apart_from_table(call) + call.values["q"].nbytes + call.row_count * call.values["cache"][:1, :1].nbytes


_SMALL: Case = {"M": 5, "heads": 4, "max_positions": 16, "page_size": 4}


qkv_prepare = define_op(
    inputs=_inputs,
    tolerance=rounding_tolerance,
    check=_check,
    check_values=check_positions,
    outputs=lambda q, *_, **__: q.new_empty(q.shape),
    error=_error,
    samples=[
        _SMALL,
        _SMALL | {"packed": False},
        _SMALL | {"page_gap": 544},  # The engines pad a page to a multiple of 576 bytes.
        {"M": 1100, "max_positions": 8192},
    ],
    edge_cases=[
        {"M": 0},
        _SMALL | {"heads": 1, "page_size": 1, "dtype": "float32", "weight_dtype": "none", "position_dtype": "int32"},
        _SMALL | {"heads": 19, "R": 128, "dtype": "float16", "fp8_dtype": "float8_e4m3fnuz", "slot_dtype": "int32"},
        _SMALL | {"heads": 3, "D": 37, "R": 10, "packed": False, "weight_dtype": "float32", "eps": 0.5},
        {"M": 4500, "heads": 16},
    ],
    batch_dims=("M",),
    per_row=("q", "kv", "positions", "slots"),
    traffic=_traffic,
    benchmarks=[*({"M": rows, "max_positions": 8192} for rows in (1, 32, 4096)), {"M": 32, "heads": 16}],
    as_stored=("cache",),
)(qkv_prepare_reference)
