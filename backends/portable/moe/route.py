"""`moe_route`: a program takes a row. With up to 1024 experts it is one warp, whose reductions need no barrier."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, ceil_pow2, clamp
from backends.portable.runtime.device import begin, ordered
from backends.portable.runtime.launch import Launch

_TAKEN, _LARGEST, _TINY = tl.constexpr(-(2**31)), tl.constexpr(3.4028234e38), tl.constexpr(1.1754944e-38)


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
def _scores(x, row_max, row_sum, SCORING: tl.constexpr):
    if SCORING == "softmax":
        return tl.exp(x - row_max) / row_sum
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
def _clamped(index, count):
    return tl.minimum(tl.maximum(index, 0), count - 1)


@triton.jit(do_not_specialize=["V", "table_row_stride", "table_column_stride"])
def hal_moe_route(
    logits,
    bias,
    tokens,
    table,
    weights,
    ids,
    V,
    table_row_stride,
    table_column_stride,
    scale,
    E: tl.constexpr,
    K: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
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
    if table is not None:
        columns = table + tl.minimum(places, K - 1).to(tl.int64) * table_column_stride
        if PREFETCH is not None:  # A token that is still being written spoils only the prefetch.
            PREFETCH(columns + _clamped(tl.load(tokens + row, volatile=True), V).to(tl.int64) * table_row_stride)
    begin(PROLOGUE)
    row_max, row_sum = 0.0, 1.0
    if table is None or SCORING == "softmax":
        x = tl.load(logits + row * E + experts, is_expert, other=-float("inf")).to(tl.float32)
    if SCORING == "softmax":
        row_max = tl.max(x)
        row_sum = tl.sum(tl.exp(x - row_max))

    if table is None:
        scores = _scores(x, row_max, row_sum, SCORING)
        keys = scores
        if bias is not None:
            keys += tl.load(bias + experts, is_expert, other=0.0).to(tl.float32)
        keys = tl.where(keys > -_LARGEST, keys, -_LARGEST)  # NaN comes last.
        if GROUPS > 1:
            is_expert &= _is_in_a_best_group(tl.where(is_expert, keys, -float("inf")), GROUPS, SIZE, TOP_GROUPS)
        best = _best(tl.where(is_expert, ordered(keys), _TAKEN), K, BLOCK_K)
        chosen, scores = _expert_at(best, GROUPS, SIZE, BLOCK_GROUP), tl.gather(scores, best, 0)
    else:
        named = tl.load(columns + _clamped(tl.load(tokens + row), V).to(tl.int64) * table_row_stride)
        chosen = _clamped(named, E).to(tl.int32)
        scores = _scores(tl.load(logits + row * E + chosen).to(tl.float32), row_max, row_sum, SCORING)

    if NORMALIZE:
        scores /= tl.maximum(tl.sum(tl.where(places < K, scores, 0.0)), _TINY)
    tl.store(weights + row * K + places, scores * scale, places < K)
    tl.store(ids + row * K + places, chosen, places < K)


def launcher(target: Target, logits: Tensor, *, k: int, table: Tensor | None, **options: Any) -> Run:
    (rows, experts), top_groups = logits.shape, options["top_groups"]
    groups = 1 if table is not None or top_groups == options["groups"] else options["groups"]
    block_group, (row_stride, column_stride) = ceil_pow2(experts // groups), (0, 0) if table is None else table.stride()
    block_e = ceil_pow2(groups) * block_group
    return Launch(
        hal_moe_route,
        target,
        rows,
        V=0 if table is None else len(table),
        table_row_stride=row_stride,
        table_column_stride=column_stride,
        scale=float(options["scale"]),
        E=experts,
        K=k,
        SCORING=options["scoring"],
        NORMALIZE=options["normalize"],
        GROUPS=groups,
        TOP_GROUPS=top_groups,
        BLOCK_GROUP=block_group,
        BLOCK_E=block_e,
        BLOCK_K=ceil_pow2(k),
        num_warps=clamp(block_e // 1024, 1, 8),
    )
