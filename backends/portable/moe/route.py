"""`moe_route`. A program ranks a row: with up to 1024 experts it is one warp, whose reductions need no barrier."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2, clamp
from backends.portable.runtime.device import begin, ordered
from backends.portable.runtime.launch import Launch

_TAKEN, _LARGEST, _TINY = tl.constexpr(-(2**31)), tl.constexpr(3.4028234e38), tl.constexpr(1.1754944e-38)
_TABLE_THREADS = 128


@triton.jit
def _softplus(x):
    """log(1 + z) as 2 atanh(z / (2 + z)), whose series keeps a small z that 1 + z would round away."""
    z = tl.exp(-tl.abs(x))
    ratio = z / (2 + z)
    square = ratio * ratio
    series = square * (2 / 13) + 2 / 11
    for power in tl.static_range(9, 0, -2):
        series = series * square + 2 / power
    return tl.where(x < 0, 0.0, x) + ratio * series


@triton.jit
def _scores(x, whole_row, SCORING: tl.constexpr):
    if SCORING == "softmax":
        largest = tl.max(whole_row)
        return tl.exp(x - largest) / tl.sum(tl.exp(whole_row - largest))
    elif SCORING == "sigmoid":
        return 1 / (1 + tl.exp(-x))
    else:
        return tl.sqrt(_softplus(x))


@triton.jit
def _is_in_a_best_group(keys, GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP: tl.constexpr):
    """Of keys that are -inf where they pad a group, or the groups, to a power of two."""
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))
    members = keys.reshape(groups.numel, keys.numel // groups.numel)
    totals = tl.max(members, 1)
    if SIZE > 1:
        is_best = members == totals[:, None]
        second = tl.max(tl.where(is_best, -float("inf"), members), 1)
        totals += tl.where(tl.sum(is_best.to(tl.int32), 1) > 1, totals, second)
    own, other = totals[:, None], totals[None, :]
    is_behind = (other > own) | ((other == own) & (groups[None, :] < groups[:, None]))
    return tl.broadcast_to((tl.sum(is_behind.to(tl.int32), 1) < TOP)[:, None], members.shape).reshape(keys.numel)


@triton.jit
def _best(ranks, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """Their lanes. On int32, since GPUs reduce those across a warp in one instruction."""
    chosen, lanes = tl.zeros((BLOCK_K,), tl.int32), tl.arange(0, ranks.numel)
    for place in tl.range(K, loop_unroll_factor=min(K, 8)):
        lane = tl.min(tl.where(ranks == tl.max(ranks), lanes, 2**30))
        chosen = tl.where(tl.arange(0, BLOCK_K) == place, lane, chosen)
        ranks = tl.where(lanes == lane, _TAKEN, ranks)
    return chosen


@triton.jit
def _expert_at(lanes, GROUPS: tl.constexpr, SIZE: tl.constexpr, BLOCK_GROUP: tl.constexpr):
    return lanes if SIZE == BLOCK_GROUP or GROUPS == 1 else lanes // BLOCK_GROUP * SIZE + lanes % BLOCK_GROUP


@triton.jit
def _store(weights, ids, scores, chosen, at, mask, scale, NORMALIZE: tl.constexpr, BLOCK_K: tl.constexpr):
    if NORMALIZE:
        by_row = tl.where(mask, scores, 0.0).reshape(scores.numel // BLOCK_K, BLOCK_K)
        scores = (by_row / tl.maximum(tl.sum(by_row, 1, keep_dims=True), _TINY)).reshape(scores.numel)
    tl.store(weights + at, scores * scale, mask)
    tl.store(ids + at, chosen, mask)


@triton.jit
def hal_moe_route(
    logits,
    bias,
    weights,
    ids,
    scale,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    E: tl.constexpr,
    K: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PROLOGUE: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    SIZE: tl.constexpr = E // GROUPS
    row, places, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_E)
    experts = _expert_at(lanes, GROUPS, SIZE, BLOCK_GROUP)
    is_expert = ((lanes % BLOCK_GROUP < SIZE) & (experts < E)) | (E == BLOCK_E)
    if PREFETCH is not None and bias is not None and row == 0:
        PREFETCH(bias + tl.minimum(tl.arange(0, 32) * 32, E - 1))
    begin(PROLOGUE)
    x = tl.load(logits + row * E + experts, is_expert, other=-float("inf")).to(tl.float32)
    scores = _scores(x, x, SCORING)
    keys = scores if bias is None else scores + tl.load(bias + experts, is_expert, other=0.0).to(tl.float32)
    keys = tl.where(keys > -_LARGEST, keys, -_LARGEST)  # NaN comes last.
    if GROUPS > 1:
        is_expert &= _is_in_a_best_group(tl.where(is_expert, keys, -float("inf")), GROUPS, SIZE, TOP_GROUPS)
    best = _best(tl.where(is_expert, ordered(keys), _TAKEN), K, BLOCK_K)
    chosen = _expert_at(best, GROUPS, SIZE, BLOCK_GROUP)
    _store(weights, ids, tl.gather(scores, best, 0), chosen, row * K + places, places < K, scale, NORMALIZE, BLOCK_K)


@triton.jit
def _clamped(index, count):
    return tl.minimum(tl.maximum(index, 0), count - 1)


@triton.jit(do_not_specialize=["M", "V", "row_stride", "column_stride"])
def hal_moe_route_by_table(
    logits,
    tokens,
    table,
    weights,
    ids,
    scale,
    M,
    V,
    row_stride,
    column_stride,
    E: tl.constexpr,
    K: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PROLOGUE: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    # Flat, since Triton would give the loads of a [ROWS, BLOCK_K] tile another layout than its stores.
    first, lanes = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS * BLOCK_K)
    rows, places = first + lanes // BLOCK_K, lanes % BLOCK_K
    read, columns = tl.minimum(rows, M - 1), table + tl.minimum(places, K - 1).to(tl.int64) * column_stride
    if PREFETCH is not None:  # A token that is still being written spoils only the prefetch.
        PREFETCH(columns + _clamped(tl.load(tokens + read, volatile=True), V).to(tl.int64) * row_stride)
    begin(PROLOGUE)
    chosen = _clamped(tl.load(columns + _clamped(tl.load(tokens + read), V).to(tl.int64) * row_stride), E).to(tl.int32)
    whole = 0.0
    if SCORING == "softmax":
        experts = tl.arange(0, BLOCK_E)
        whole = tl.load(logits + first * E + experts, experts < E, other=-float("inf")).to(tl.float32)
    scores = _scores(tl.load(logits + read * E + chosen).to(tl.float32), whole, SCORING)
    _store(weights, ids, scores, chosen, rows * K + places, (rows < M) & (places < K), scale, NORMALIZE, BLOCK_K)


def _by_table(target: Target, rows: int, table: Tensor, sizes: dict[str, Any]) -> Run:
    """Only softmax reads more of a row than its k logits. Otherwise rows share a program, and a thread has one."""
    share = 1 if sizes["SCORING"] == "softmax" else max(_TABLE_THREADS // sizes["BLOCK_K"], 1)
    sizes = sizes | {"M": rows, "V": len(table), "ROWS": share, "BLOCK_E": ceil_pow2(sizes["E"])}
    strides = {"row_stride": table.stride(0), "column_stride": table.stride(1)}
    launch = Launch(hal_moe_route_by_table, target, cdiv(rows, share), **sizes, **strides)
    return lambda logits, _, tokens, table, weights, ids: launch(logits, tokens, table, weights, ids)


def launcher(target: Target, logits: Tensor, *, k: int, table: Tensor | None, **options: Any) -> Run:
    (rows, experts), top_groups = logits.shape, options["top_groups"]
    sizes = {"scale": float(options["scale"]), "E": experts, "K": k, "BLOCK_K": ceil_pow2(k)}
    sizes |= {"SCORING": options["scoring"], "NORMALIZE": options["normalize"]}
    if table is not None:
        return _by_table(target, rows, table, sizes)
    groups = 1 if top_groups == options["groups"] else options["groups"]
    block_group = ceil_pow2(experts // groups)
    block_e = ceil_pow2(groups) * block_group
    sizes |= {"GROUPS": groups, "TOP_GROUPS": top_groups, "BLOCK_GROUP": block_group, "BLOCK_E": block_e}
    launch = Launch(hal_moe_route, target, rows, **sizes, num_warps=clamp(block_e // 1024, 1, 8))
    return lambda logits, bias, _, __, weights, ids: launch(logits, bias, weights, ids)
