"""`grouped_gemm` on DeepGEMM, whose groups must each start a tile: the rows are spread out, and brought back."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, ceil_pow2
from backends.nvidia.runtime.deep_gemm import scales_for_gemm, start_runtime
from backends.portable.moe.segments import find_tile, most_tiles
from backends.portable.runtime.launch import Launch

TILE, _BLOCK = tl.constexpr(128), tl.constexpr(128)


@triton.jit
def _rows(offsets, M, G, WIDTH: tl.constexpr, BLOCK_G: tl.constexpr):
    tile, block = tl.program_id(0) // tl.cdiv(WIDTH, _BLOCK), tl.program_id(0) % tl.cdiv(WIDTH, _BLOCK)
    group, first_row, end = find_tile(offsets, tile, M, G, TILE, BLOCK_G)
    rows, spread_rows = first_row.to(tl.int64) + tl.arange(0, TILE), tile.to(tl.int64) * TILE + tl.arange(0, TILE)
    return block, rows, spread_rows, rows < end, tl.where((rows < end) & (group < G), group, -1)


@triton.jit(do_not_specialize=["M", "G", "height"])
def hal_grouped_gemm_pad_groups(
    a, a_scale, offsets, spread_a, spread_scale, groups, M, G, height, K: tl.constexpr, BLOCK_G: tl.constexpr
):
    block, rows, spread_rows, _is_row, group = _rows(offsets, M, G, K, BLOCK_G)
    k = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    mask = (group >= 0)[:, None] & (k < K)
    tl.store(spread_a + spread_rows[:, None] * K + k, tl.load(a + rows[:, None] * K + k, mask), mask)
    if a_scale is not None:  # By columns, as DeepGEMM reads them. On Blackwell even padding needs a power of two.
        scales = tl.load(a_scale + rows * tl.cdiv(K, _BLOCK) + block, group >= 0, other=1.0)
        tl.store(spread_scale + block.to(tl.int64) * height + spread_rows, scales)
    if block == 0:
        tl.store(groups + spread_rows, group)


@triton.jit(do_not_specialize=["M", "G"])
def hal_grouped_gemm_unpad_groups(spread_out, offsets, out, M, G, N: tl.constexpr, BLOCK_G: tl.constexpr):
    block, rows, spread_rows, is_row, group = _rows(offsets, M, G, N, BLOCK_G)
    n = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    values = tl.load(spread_out + spread_rows[:, None] * N + n, (group >= 0)[:, None] & (n < N), other=0.0)
    tl.store(out + rows[:, None] * N + n, values, is_row[:, None] & (n < N))


def check_alignment(lib: Any) -> None:
    """Anyone in the process may set it, and a mismatch is silently wrong."""
    if TILE.value % lib.alignment():
        raise RuntimeError(f"DeepGEMM's row alignment is set to {lib.alignment()}, which does not divide {TILE.value}")


def launcher(target: Target, a: Tensor, b: Tensor, *_: Tensor, **__: Any) -> Run:
    rows, (groups, columns, K), device, lib = len(a), b.shape, a.device, target.lib
    tiles, sizes = most_tiles(rows, groups, TILE.value), {"M": rows, "G": groups, "BLOCK_G": ceil_pow2(groups + 2)}
    height, k_blocks = tiles * TILE.value, cdiv(K, _BLOCK.value)
    launch_spread = Launch(hal_grouped_gemm_pad_groups, target, tiles * k_blocks, **sizes, height=height, K=K)
    launch_gather = Launch(
        hal_grouped_gemm_unpad_groups, target, tiles * cdiv(columns, _BLOCK.value), **sizes, N=columns
    )
    new_a, new_scale = allocator(device, a.dtype, height, K), allocator(device, torch.float32, k_blocks, height)
    new_groups = allocator(device, torch.int32, height)
    new_spread_out = allocator(device, torch.bfloat16, height, columns)
    start_runtime(lib, device)

    def run(a: Tensor, b: Tensor, offsets: Tensor, a_scale: Tensor | None, b_scale: Any, out: Tensor) -> None:
        check_alignment(lib)
        spread_a, row_groups, spread_out = new_a(), new_groups(), new_spread_out()
        if a_scale is None:
            launch_spread(a, None, offsets, spread_a, None, row_groups)
            lib.gemm(spread_a, b, spread_out, row_groups)
        else:
            spread_scale = new_scale()
            launch_spread(a, a_scale, offsets, spread_a, spread_scale, row_groups)
            lib.gemm((spread_a, spread_scale.T), (b, scales_for_gemm(b_scale)), spread_out, row_groups)
        launch_gather(spread_out, offsets, out)

    return run
