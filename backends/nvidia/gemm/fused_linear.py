"""`linear_fp8` and `output_projection`: few rows on fused_linear.cu, and more in two launches with the same bits."""

from typing import NamedTuple

from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2
from backends.common.linear import Linear, launchers
from backends.nvidia.gemm import quantise_input
from backends.nvidia.gemm.cluster_gemm import HALF_AN_SM
from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.tma import tensor_maps

_TILE, _BOX_BYTES = 64, 64 * 128
_MOST_ROWS, _MOST_STEPS, _MOST_TILES, _MOST_SPLIT_TILES = 32, 16, 8, 4


class Tiling(NamedTuple):
    splits: int
    """0 for two launches."""
    warpgroups: int = 2
    prefetched: int = 8
    room: int = HALF_AN_SM
    constant: bool = False
    reuses_ring: bool | None = None


def _splits(problem: Linear, rows: int) -> int:
    steps = problem.weight.shape[2] // 128
    counts = (1,) if problem.is_normed else (4, 8, 2, 7, 6, 5, 3, 1)
    return next((count for count in counts if steps % count == 0 and steps // count <= _MOST_STEPS), 0)


def _tiles(problem: Linear, splits: int, num_sms: int) -> int:
    """Of a cluster: the fewest with which one wave will do, and that lie in one group."""
    groups, N, _ = problem.weight.shape
    wanted = cdiv(cdiv(groups * N, _TILE), num_sms // splits)
    tiles = min(wanted, _MOST_TILES if splits == 1 else _MOST_SPLIT_TILES)
    return tiles if groups == 1 else min(ceil_pow2(tiles), _MOST_SPLIT_TILES)


def _plan(target: Target, problem: Linear) -> Run:
    weight, most_rows = problem.weight.flatten(0, 1), max(ceil_pow2(len(problem.x)), 4)
    tiling = target.tiling(
        Tiling(_splits(problem, _MOST_ROWS if target.invariant else most_rows), constant=problem.constant_weight)
    )
    splits = tiling.splits
    if most_rows > _MOST_ROWS or not splits:
        return quantise_input.then_multiply(target, problem, max(splits, 1))
    tiles, steps = _tiles(problem, splits, target.platform.num_sms), weight.shape[1] // 128 // splits
    height, boxes = max(most_rows, 8), tiles * steps
    received = 0 if splits == 1 else cdiv(4 * tiles, splits) * splits * height * 64
    fixed = steps * height * (128 + 8) + 12 * boxes + 128
    reuses_ring = tiling.reuses_ring
    if reuses_ring is None:
        reuses_ring = received > _BOX_BYTES and fixed + received + boxes * _BOX_BYTES > tiling.room
    fixed += 0 if reuses_ring else received
    stages = min(max((tiling.room - fixed) // _BOX_BYTES, tiling.warpgroups + 1), boxes)
    shared = cdiv(fixed + stages * _BOX_BYTES, 1024) * 1024
    module = nvrtc.load(
        target,
        __file__,
        problem.x.device,
        **quantise_input.macros(problem),
        N=len(weight),
        MOST_ROWS=most_rows,
        SPLITS=splits,
        TILES=tiles,
        WARPGROUPS=tiling.warpgroups,
        STAGES=stages,
        PREFETCHED=min(tiling.prefetched, boxes - stages * tiling.constant),
        IS_CONSTANT=tiling.constant,
        REUSES_RING=reuses_ring and splits > 1,
        SHARED_BYTES=shared,
    )
    grid = cdiv(len(weight), tiles * _TILE) * splits, 128 * tiling.warpgroups
    scalars = quantise_input.SCALAR_TYPES, *quantise_input.scalars(problem)
    launch = nvrtc.Launch(module, "hal_linear_fp8_fused_sm90", *grid, *scalars, shared=shared)
    map_of = tensor_maps(weight[None], _TILE, module)

    def run(
        x: Tensor, table: Tensor | None, positions: Tensor | None, weight: Tensor, scale: Tensor, out: Tensor
    ) -> None:
        launch(x, table, positions, scale, out, maps=(map_of(weight.data_ptr()),))

    return run


linear_fp8, output_projection = launchers(_plan)
