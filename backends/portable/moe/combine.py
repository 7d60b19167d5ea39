"""The last launch of `fused_moe`: a row's weighted sum of its experts' results, in fp32 and in its ids' order."""

import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Target, cdiv, ceil_pow2
from backends.portable.runtime.device import begin, rounded
from backends.portable.runtime.launch import Launch

_FILLS_THE_GPU = 64  # Rows.


@triton.jit(do_not_specialize=["E"])
def hal_fused_moe_combine(
    results,
    places,
    weights,
    ids,
    addend,
    out,
    E,
    H: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    row = (tl.program_id(0) // tl.cdiv(H, BLOCK)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(H, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    is_column = (columns < H) | (H % BLOCK == 0)
    begin(PROLOGUE)
    total = tl.zeros((BLOCK,), tl.float32)
    if addend is not None:
        total = tl.load(addend + row * H + columns, is_column).to(tl.float32)
    for index in tl.static_range(K):
        pair = row * K + index
        expert = tl.load(ids + pair)
        is_expert = (expert >= 0) & (expert < E)
        place = pair if places is None else tl.load(places + pair).to(tl.int64)
        result = tl.load(results + place * H + columns, tl.where(is_expert, is_column, False), other=0.0).to(tl.float32)
        total = tl.fma(result, 1.0 if weights is None else tl.where(is_expert, tl.load(weights + pair), 0.0), total)
    tl.store(out + row * H + columns, rounded(total, out.dtype.element_ty), is_column)


def combining(target: Target, ids: Tensor, experts: int, hidden: int) -> Launch:
    """Takes results [M * k, H], places, weights, ids, addend and out, all contiguous.

    Without `places`, the results are in the order of the ids; without `weights`, they are weighted already.
    """
    rows, k = ids.shape
    block, warps = (1024, 4) if rows > _FILLS_THE_GPU else (256, 2)
    sizes = {"E": experts, "H": hidden, "K": k, "BLOCK": min(block, ceil_pow2(hidden))}
    return Launch(hal_fused_moe_combine, target, rows * cdiv(hidden, block), **sizes, num_warps=warps)
