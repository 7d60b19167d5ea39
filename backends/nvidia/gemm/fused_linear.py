"""`linear_fp8` and `output_projection`: few rows on fused_linear.cu, and more in two launches with the same bits."""

from dataclasses import replace

import torch
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2
from backends.common.linear import Linear, launchers
from backends.nvidia.gemm import cluster_gemm, quantise_input
from backends.nvidia.gemm.cluster_gemm import DECODE_ROWS, MOST_STEPS
from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.nvrtc import HALF_AN_SM, WHOLE_SM
from backends.nvidia.runtime.tma import tensor_maps
from ops.gemm import E8M0

_THREADS, _TILE, _BOX_BYTES = 288, 64, 64 * 128
_MOST_BOXES, _MOST_OWN_STEPS = 128, 64
_MOST_QUANTISED = {DECODE_ROWS // 2: 512, DECODE_ROWS: 256}
"""Up to so many rows, the groups that a block may quantise for itself. Beyond, a launch for that is faster."""


def _parts(problem: Linear, num_sms: int) -> int:
    """The splits of K that fill the GPU in a decode. Only clusters of up to two can have an SM for each block."""
    groups, N, K = problem.weight.shape
    tiles, steps = groups * cdiv(N, _TILE), K // 128
    if steps > MOST_STEPS or tiles > (num_sms // 2 if problem.is_normed else num_sms):
        return 1
    wanted = 2 if 4 * tiles > num_sms else 4 if 8 * tiles > num_sms else 8
    return next(parts for parts in (8, 4, 2, 1) if parts == 1 or parts <= min(wanted, steps // 2))


def _fits_one_launch(problem: Linear, parts: int) -> bool:
    rows, (steps, rest) = ceil_pow2(len(problem.x)), divmod(problem.weight.shape[2] // 128, parts)
    work = rows * steps * (2 if problem.is_gated or problem.rotary else 1)
    is_evenly_split = not rest and (parts == 1 or not problem.is_normed)
    is_little = any(rows <= most_rows and work <= most for most_rows, most in _MOST_QUANTISED.items())
    return is_evenly_split and is_little and steps <= _MOST_OWN_STEPS


def _one_launch(target: Target, problem: Linear, splits: int) -> Run:
    weight, most_rows, (groups, N, K) = problem.weight.flatten(0, 1), ceil_pow2(len(problem.x)), problem.weight.shape
    steps, height = K // 128 // splits, max(most_rows, 8)
    wave, most_tiles = max(target.platform.num_sms // splits // groups, 1), min(8 // splits, _MOST_BOXES // steps)
    clusters = cdiv(N, _TILE * min(cdiv(N, _TILE * wave), most_tiles))
    tiles = cdiv(N, _TILE * clusters)
    received = 512 if splits == 1 else cdiv(4 * tiles, splits) * splits * height * 64
    boxes = tiles * steps
    fixed = steps * height * (128 + 8) + received + 20 * boxes + 128
    # Half an SM lets the next launch in early, which pays if it holds most of the weights.
    room = HALF_AN_SM if fixed + boxes * _BOX_BYTES * 2 // 3 <= HALF_AN_SM else WHOLE_SM
    is_resident = fixed + boxes * _BOX_BYTES <= room
    depth = 4 if steps % 4 == 0 and height <= 16 and is_resident else 2 - steps % 2
    stages = min((room - fixed) // _BOX_BYTES, boxes) // depth
    shared = cdiv(fixed + stages * depth * _BOX_BYTES, 1024) * 1024
    module = nvrtc.load(
        target,
        __file__,
        problem.x.device,
        **quantise_input.macros(problem),
        N=len(weight),
        IS_E8M0=problem.scale.dtype == E8M0,
        MOST_ROWS=most_rows,
        CLUSTERS=clusters,
        SPLITS=splits,
        STAGES=stages,
        DEPTH=depth,
        IS_CONSTANT=problem.constant_weight,
        SHARED_BYTES=shared,
    )
    grid, scalars = (groups * clusters * splits, _THREADS), quantise_input.scalars(problem)
    launch = nvrtc.Launch(
        module, "hal_linear_fp8_fused_sm90", *grid, quantise_input.SCALAR_TYPES, *scalars, shared=shared
    )
    map_of = tensor_maps(weight[None], _TILE, module)

    def run(
        x: Tensor, table: Tensor | None, positions: Tensor | None, weight: Tensor, scale: Tensor, out: Tensor
    ) -> None:
        launch(x, table, positions, scale, out, maps=(map_of(weight.data_ptr()),))

    return run


def _two_launches(target: Target, problem: Linear, parts: int) -> Run:
    weight, rows, is_constant = problem.weight.flatten(0, 1), ceil_pow2(len(problem.x)), problem.constant_weight
    if rows <= DECODE_ROWS and parts > 1:  # They are the fastest split too.
        target = replace(target, invariant=True)
    widens = problem.scale.dtype == E8M0 and cluster_gemm.is_for_grouped_gemm(target, rows, weight, parts)
    first = quantise_input.quantiser(target, problem, widens=widens, releases_at_once=is_constant)
    values = problem.new_values(weight.dtype)
    scales = values.new_empty(len(values), values.shape[1] // 128, dtype=torch.float32)
    weight_scale = torch.empty_like(problem.scale, dtype=torch.float32) if widens else problem.scale
    multiply = cluster_gemm.fp8_launcher(
        target, values, scales, weight, weight_scale, out_dtype=problem.x.dtype, parts=parts, is_constant=is_constant
    )

    def run(
        x: Tensor, table: Tensor | None, positions: Tensor | None, weight: Tensor, scale: Tensor, out: Tensor
    ) -> None:
        values, scales, scale = first(x, table, positions, scale)
        multiply(values, scales, weight, scale, out)

    return run


def _plan(target: Target, problem: Linear) -> Run:
    parts = _parts(problem, target.platform.num_sms)
    return (_one_launch if _fits_one_launch(problem, parts) else _two_launches)(target, problem, parts)


linear_fp8, output_projection = launchers(_plan)
