"""The router: from a token's logits to its experts and their weights."""

import math
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn.functional import softplus

from hal import LargeInput, SmallWeight
from hal.backend.comparison import relative_error
from hal.errors import ArgumentError
from hal.op.arguments import Arguments, Case
from hal.op.call import Call
from hal.op.contract import Built, Results
from hal.op.inputs import Inputs
from ops._common import ACTIVATIONS, define_op, fresh, refuse_any, widened

Scoring = Literal["softmax", "sigmoid", "sqrt_softplus"]
SCORINGS: tuple[Scoring, ...] = get_args(Scoring)

_INDICES = (torch.int32, torch.int64)
_FLOAT32 = torch.finfo(torch.float32)
_CLOSE = 4e-6  # Kernels may rank scores either way that are closer than this, relative to their size.


class MoeRoute(NamedTuple):
    weights: Tensor
    ids: Tensor


def moe_route_reference(
    logits: Tensor,
    *,
    k: int,
    scoring: Scoring = "softmax",
    bias: SmallWeight | None = None,
    normalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
    tokens: Tensor | None = None,
    table: LargeInput | None = None,
) -> MoeRoute:
    """For logits [M, E], the k experts that are best by score + bias, or `table[tokens]`, and their scores."""
    scores = _scores(logits, scoring)
    if tokens is None or table is None:
        ids = _best(_within_best_groups(_keys(scores, bias), groups, top_groups), k)
    else:
        ids = table[tokens.clamp(0, len(table) - 1)].long().clamp(0, logits.shape[1] - 1)
    return MoeRoute(_weights(scores, ids, normalize, scale), fresh(ids, torch.int32))


def _scores(logits: Tensor, scoring: str) -> Tensor:
    # A CPU's vector and scalar code round differently. In fp32, that would part the scores of equal logits.
    wide = logits.double() if logits.is_cpu else widened(logits)
    if scoring == "sqrt_softplus":
        scores = softplus(wide, threshold=40).sqrt()
    else:
        scores = wide.softmax(1) if scoring == "softmax" else wide.sigmoid()
    return scores if logits.dtype == torch.float64 else scores.float()


def _keys(scores: Tensor, bias: Tensor | None) -> Tensor:
    """What experts are ranked by. NaN comes last, and all are finite, so that -inf can mean "not eligible"."""
    keys = scores.detach().float()
    return (keys if bias is None else keys + bias.detach().float()).nan_to_num(_FLOAT32.min)


def _best(keys: Tensor, count: int) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _group_keys(keys: Tensor, groups: int) -> Tensor:
    members = keys.unflatten(1, (groups, -1))
    return members.topk(min(2, members.shape[2])).values.sum(2)


def _within_best_groups(keys: Tensor, groups: int, top_groups: int) -> Tensor:
    if top_groups == groups:
        return keys
    group_of = torch.arange(keys.shape[1], device=keys.device) // (keys.shape[1] // groups)
    return keys.where((_best(_group_keys(keys, groups), top_groups)[..., None] == group_of).any(1), -math.inf)


def _weights(scores: Tensor, ids: Tensor, normalize: bool, scale: float) -> Tensor:
    chosen = scores.gather(1, ids)
    return (chosen / chosen.sum(1, keepdim=True).clamp(min=_FLOAT32.tiny) if normalize else chosen) * scale


def _check(args: Arguments, logits: Tensor, bias: Tensor | None, tokens: Any, table: Any, **options: Any) -> None:
    args.tensor("logits", logits, "M E", ACTIVATIONS, dtype_as="dtype")
    args.positive("logits", "E")
    experts, groups = logits.shape[1], options["groups"]
    args.integer("groups", groups, least=1)
    if experts % groups:
        args.fail("groups", f"a divisor of E={experts}", groups)
    args.integer("top_groups", options["top_groups"], least=1, most=groups)
    args.integer("k", options["k"], least=1, most=experts // groups * options["top_groups"])
    args.option("scoring", options["scoring"], str, SCORINGS)
    args.flag("normalize", options["normalize"])
    args.number("scale", options["scale"])
    if bias is not None:
        args.tensor("bias", bias, "E", ACTIVATIONS, dtype_as="bias_dtype")
    if (tokens is None) != (table is None):
        missing, given = ("tokens", "table") if tokens is None else ("table", "tokens")
        args.fail(missing, f"a tensor, since {given} is given", None)
    if table is not None:
        args.tensor("tokens", tokens, "M", _INDICES, dtype_as="token_dtype")
        args.tensor("table", table, "V k", _INDICES, dtype_as="table_dtype")
        args.positive("table", "V")


def _check_values(args: Arguments, logits: Tensor, tokens: Tensor | None, table: Tensor | None, **_: Any) -> None:
    if tokens is not None and table is not None:
        is_outside = (tokens < 0) | (tokens >= len(table))
        refuse_any(args, "tokens", tokens, is_outside, f"rows of table, from 0 to {len(table) - 1}")
        ids, experts = table[tokens], logits.shape[1]
        refuse_any(args, "table[tokens]", ids, (ids < 0) | (ids >= experts), f"experts from 0 to {experts - 1}")


def _outputs(logits: Tensor, *, k: int, **_: Any) -> MoeRoute:
    return MoeRoute(*(logits.new_empty(logits.shape[0], k, dtype=dtype) for dtype in (torch.float32, torch.int32)))


def _logits(make: Inputs, M: int, E: int, dtype: str, kind: str) -> Tensor:
    logits = make.normal(M, E, dtype=dtype, std=2.0)
    if kind == "tied":
        return logits.round()
    if kind == "low":  # Where 1 + exp(logit) rounds to 1.
        return logits - 30
    if kind == "nan":
        logits[:1], logits[1:2, ::3] = math.nan, math.nan
    elif kind != "normal":
        raise ArgumentError(f"moe_route: logits: expected normal, tied, low or nan, got {kind!r}")
    return logits


def _inputs(
    make: Inputs,
    M: int = 1,
    E: int = 256,
    k: int = 6,
    dtype: str = "float32",
    bias_dtype: str | None = None,
    V: int = 0,
    token_dtype: str = "int64",
    table_dtype: str = "int32",
    logits: str = "normal",
) -> Built:
    """V is the table's number of rows, or 0 for no table."""
    options: dict[str, Any] = {"k": k, "bias": bias_dtype and make.normal(E, dtype=bias_dtype, std=0.1)}
    if V:
        options["tokens"] = make.integers(M, high=V - 1, dtype=token_dtype)
        options["table"] = make.integers(V, k, high=max(E - 1, 0), dtype=table_dtype)
    return _logits(make, M, E, dtype, logits), options


def _is_close(first: Tensor, second: Tensor, scores: Tensor) -> Tensor:
    return (first - second).abs() <= _CLOSE * (second.abs() + scores.amax(1, keepdim=True))


def _chose_well(values: dict[str, Any], scores: Tensor, ids: Tensor, best: Tensor) -> Tensor:
    """For each row. The order is free, and so is the choice between scores that only rounding parts."""
    logits, bias, groups, top_groups = (values[name] for name in ("logits", "bias", "groups", "top_groups"))
    all_keys = _keys(scores, bias)
    keys = _within_best_groups(all_keys, groups, top_groups)
    got, want = (keys.gather(1, chosen).sort(1).values for chosen in (ids, best))
    may_be_chosen = keys.isfinite() & torch.ones_like(keys, dtype=torch.bool).scatter(1, ids, False)
    is_twin = logits[:, None] == logits.gather(1, ids)[..., None]
    if bias is not None:
        is_twin &= bias == bias[ids][..., None]
    is_lower = torch.arange(keys.shape[1], device=keys.device) < ids[..., None]
    is_right = _is_close(got, want, scores).all(1) & ~(is_twin & is_lower & may_be_chosen[:, None]).flatten(1).any(1)
    if top_groups == groups:
        return is_right
    last_in, first_out = _group_keys(all_keys, groups).topk(top_groups + 1).values[:, -2:].split(1, 1)
    return is_right | (_is_close(first_out, last_in, scores) & (first_out != last_in))[:, 0]


def _error(call: Call, results: Results, expected: Results) -> float:
    """That of the weights, once the ids are known to be right. A row with NaN needs only distinct ids in range."""
    values, weights, ids = call.values, results[0], results[1].long()
    scores, ordered = _scores(values["logits"].double(), values["scoring"]), ids.sort(1).values
    counts = ~scores.isnan().any(1)
    if values["table"] is not None:
        is_right = torch.equal(results[1], expected[1])
    else:
        is_valid = ((ids >= 0) & (ids < scores.shape[1])).all() and ordered.diff().all()
        is_right = bool(is_valid and _chose_well(values, scores, ids, expected[1].long())[counts].all())
    if not is_right:
        return math.inf
    return relative_error(weights[counts], _weights(scores, ids, values["normalize"], values["scale"])[counts])


def _traffic(call: Call) -> int:
    """Of a table, only the tokens' rows are read, and then only their logits."""
    logits, table, pairs = call.values["logits"], call.values["table"], call.case["M"] * call.case["k"]
    return 8 * pairs + (logits.nbytes if table is None else pairs * (table.element_size() + logits.element_size()))


_V4: Case = {"scoring": "sqrt_softplus", "bias_dtype": "float32", "scale": 1.5}
_V4_HASHED: Case = {"scoring": "sqrt_softplus", "V": 129280, "scale": 1.5}
_V3: Case = {"k": 8, "scoring": "sigmoid", "bias_dtype": "float32", "groups": 8, "top_groups": 4, "scale": 2.5}


moe_route = define_op(
    inputs=_inputs,
    tolerance=1e-5,
    check=_check,
    check_values=_check_values,
    outputs=_outputs,
    error=_error,
    samples=[
        {"M": 3, **_V4},
        {"M": 3, **_V4_HASHED, "V": 50},
        {"M": 3, **_V3},
        {"M": 3, "E": 128, "k": 8, "dtype": "bfloat16"},
    ],
    edge_cases=[
        {"M": 0},
        {"M": 2, "E": 1, "k": 1},
        {"M": 3, "E": 5, "k": 5, "normalize": False, "dtype": "float16"},
        {"M": 3, "E": 37, "k": 3, "logits": "tied"},
        {"M": 3, "E": 18, "k": 4, "groups": 6, "top_groups": 2, "scoring": "sigmoid", "logits": "tied"},
        {"M": 3, "E": 24, "k": 2, "scoring": "sqrt_softplus", "normalize": False, "logits": "low"},
        {"M": 3, "E": 12, "k": 3, "groups": 3, "top_groups": 2, "scoring": "sigmoid", "logits": "nan"},
        {"M": 3, "E": 10, "k": 3, "V": 7, "token_dtype": "int32", "table_dtype": "int64"},
        {"M": 37, **_V4_HASHED, "V": 50},
        {"M": 25000, "E": 384, **_V4},
    ],
    batch_dims=("M",),
    per_row=("logits", "tokens"),
    traffic=_traffic,
    benchmarks=[*({"M": rows, **_V4} for rows in (1, 32, 4096)), {"M": 32, **_V4_HASHED}, {"M": 32, **_V3}],
)(moe_route_reference)
