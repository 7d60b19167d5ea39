"""Makes the routes of `fused_moe` fit AITER's sort, in one launch.

That sort reads out of bounds at an id of no expert, and counts an id once that a row names twice. So such ids become E,
which a mask leaves out, and an expert's first place in a row gets all its weight. With a mask, AITER takes the last
column for one that names no expert, so there is one more.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Target, cdiv, ceil_pow2
from backends.portable.runtime.launch import Launch

_BLOCK_M = 8


@triton.jit(do_not_specialize=["M"])
def hal_fused_moe_routes(
    weights,
    ids,
    new_weights,
    new_ids,
    mask,
    M,
    E: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    if tl.program_id(0) == 0:
        experts = tl.arange(0, BLOCK_E)
        tl.store(mask + experts, (experts < E).to(tl.int32), experts <= E)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    places = tl.arange(0, BLOCK_K)[None, :]
    is_given = (rows < M) & (places < K)
    expert = tl.load(ids + rows * K + places, is_given, other=-1)
    weight = tl.load(weights + rows * K + places, is_given, other=0.0)
    is_same = expert[:, :, None] == expert[:, None, :]
    is_first = tl.min(tl.where(is_same, places[:, None, :], BLOCK_K), 2) == places
    is_kept = is_first & (expert >= 0) & (expert < E)
    total = tl.sum(tl.where(is_same, weight[:, None, :], 0.0), 2)
    at, is_stored = rows * (K + 1) + places, (rows < M) & (places <= K)
    tl.store(new_weights + at, tl.where(is_kept, total, 0.0), is_stored)
    tl.store(new_ids + at, tl.where(is_kept, expert, E).to(tl.int32), is_stored)


def launcher(target: Target, ids: Tensor, experts: int) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    """From weights and ids to AITER's weights, ids and mask."""
    rows, k = ids.shape
    blocks = {"BLOCK_M": _BLOCK_M, "BLOCK_K": ceil_pow2(k + 1), "BLOCK_E": ceil_pow2(experts + 1)}
    launch = Launch(hal_fused_moe_routes, target, cdiv(rows, _BLOCK_M), M=rows, E=experts, K=k, **blocks)

    def run(weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        new_ids, mask = (ids.new_empty(shape, dtype=torch.int32) for shape in ((rows, k + 1), (experts + 1,)))
        routes = weights.new_empty(rows, k + 1), new_ids, mask
        launch(weights, ids, *routes)
        return routes

    return run
