"""The launches that `fused_moe` puts around a library's two GEMMs, besides the sort and the sum."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Target, allocator, cdiv, ceil_pow2
from backends.portable.activation.swiglu import gated
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin, rounded
from backends.portable.runtime.launch import Launch

GROUP, LOCKS = tl.constexpr(128), tl.constexpr(2048)
_FILLS_THE_GPU = 2**21  # Values.


@triton.jit(do_not_specialize=["pairs"])
def hal_fused_moe_pad_tiles(
    order,
    offsets,
    padded,
    experts,
    places,
    total,
    locks,
    pairs,
    E: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    tile, each, lanes = tl.program_id(0), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK)
    begin(PROLOGUE)
    starts, ends = tl.load(offsets + each, each < E, other=0), tl.load(offsets + each + 1, each < E, other=0)
    counts = tl.cdiv(ends - starts, TILE)
    nth = tile - (tl.cumsum(counts, 0) - counts)
    is_own = (nth >= 0) & (nth < counts)
    sources = tl.sum(tl.where(is_own, starts + nth * TILE, 0)) + lanes
    is_pair = (sources < tl.sum(tl.where(is_own, ends, 0))) & (lanes < TILE)
    expert, found = tl.sum(tl.where(is_own, each, 0)), tl.load(order + sources, is_pair, other=pairs)
    rows = tile * TILE + lanes
    tl.store(padded + rows, found, lanes < TILE)
    if places is not None:
        tl.store(experts + rows, tl.where(is_pair, expert, -1), lanes < TILE)
        tl.store(places + found, rows, is_pair)
    else:
        tl.store(experts + tile, expert)
        if tile == 0:
            tl.store(total, tl.sum(counts) * TILE)
            tl.store(locks + tl.arange(0, LOCKS), 0)


def padding(target: Target, ids: Tensor, experts: int, tile: int) -> tuple[Launch, int]:
    """A launch that makes each expert of a sort start a tile, and the most tiles that it can fill.

    It takes `order` and `offsets`, and writes `padded`: each row's pair, or M * k for none. For a library that takes
    gathered rows, it also writes each row's expert or -1, and each pair's place. Without `places`, it writes each
    tile's expert and the `total` of rows in use, and clears the LOCKS `locks`.
    """
    pairs = ids.numel()
    tiles = (pairs + (tile - 1) * min(experts, pairs)) // tile
    sizes = {"E": experts, "TILE": tile, "BLOCK_E": ceil_pow2(experts), "BLOCK": ceil_pow2(tile)}
    return Launch(hal_fused_moe_pad_tiles, target, tiles, pairs=pairs, **sizes), tiles


@triton.jit(do_not_specialize=["M", "key_count", "row_stride", "group_stride"])
def hal_fused_moe_gemm_input(
    source,
    keys,
    values,
    scales,
    M,
    key_count,
    row_stride,
    group_stride,
    limit,
    K: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    SWIGLU: tl.constexpr,
    ENCODING: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    GROUPS: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    index = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    rows, groups = (index // (K // GROUP)).to(tl.int64), index % (K // GROUP)
    columns, is_used, origins = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], rows < M, rows
    begin(PROLOGUE)
    if keys is not None:
        key = tl.load(keys + rows, is_used, other=-1)
        is_used = (key >= 0) & (key < key_count)
        if PAIRS_A_ROW:
            origins = (key // PAIRS_A_ROW).to(tl.int64)
    inputs = source + origins[:, None] * (2 * K if SWIGLU else K) + columns
    result = tl.load(inputs, is_used[:, None], other=0.0).to(tl.float32)
    if SWIGLU:
        result = gated(result, tl.load(inputs + K, is_used[:, None], other=0.0), limit)
    if scales is None:
        result = rounded(result, values.dtype.element_ty)
    else:
        result, scale = fp8.quantised(result, ENCODING, POWER_OF_TWO)
        tl.store(scales + rows * row_stride + groups.to(tl.int64) * group_stride, scale, rows < M)
    tl.store(values + rows[:, None] * K + columns, result, is_used[:, None])


def gemm_input(
    target: Target,
    x: Tensor,
    shape: tuple[int, int],
    *,
    key_count: int = 0,
    pairs_a_row: int = 0,
    swiglu: bool = False,
    limit: float | None = None,
    scale_order: str | None = None,
    power_of_two: bool = False,
) -> Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | None]]:
    """From rows and their keys to a GEMM's input of this shape, and its scales.

    A row whose key is outside 0 .. key_count - 1 is left undefined, but for a valid scale. With `pairs_a_row`, the keys
    are pairs, and their tokens are gathered. With a `scale_order` of "rows" or "columns", the result is in fp8.
    """
    rows, width = shape
    in_a_row, by_rows = width // GROUP.value, scale_order == "rows"
    # The interpreter's time goes by the number of programs.
    groups = 512 if target.platform.simulated else 32 if rows * width > _FILLS_THE_GPU else 8
    launch = Launch(
        hal_fused_moe_gemm_input,
        target,
        cdiv(rows * in_a_row, groups),
        M=rows,
        key_count=key_count,
        row_stride=in_a_row if by_rows else 1,
        group_stride=1 if by_rows else rows,
        limit=None if limit is None else float(limit),
        K=width,
        PAIRS_A_ROW=pairs_a_row,
        SWIGLU=swiglu,
        ENCODING=fp8.encoding(torch.float8_e4m3fn, target.platform),
        POWER_OF_TWO=power_of_two,
        GROUPS=groups,
    )
    new_values = allocator(x.device, torch.float8_e4m3fn if scale_order else x.dtype, rows, width)
    new_scales = allocator(x.device, torch.float32, *((rows, in_a_row) if by_rows else (in_a_row, rows)))

    def run(source: Tensor, keys: Tensor | None) -> tuple[Tensor, Tensor | None]:
        values, scales = new_values(), new_scales() if scale_order else None
        launch(source, keys, values, scales)
        return values, scales if by_rows or scales is None else scales.T

    return run
