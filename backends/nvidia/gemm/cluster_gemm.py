"""`gemm_fp8_block` and `gemm_bf16_fp32` on cluster_gemm.cu; many fp8 rows on grouped_gemm.cu, which has its bits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2, clamp
from backends.nvidia.gemm import is_thin, thin_bf16
from backends.nvidia.gemm.widen_scales import widener
from backends.nvidia.moe import grouped_gemm
from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.nvrtc import HALF_AN_SM, WHOLE_SM
from backends.nvidia.runtime.tma import tensor_maps
from ops.gemm import E8M0

MOST_STEPS = 128
"""In one split, since a block holds all its scales."""
_PREFETCHED_BYTES = 4 * 2**20
DECODE_ROWS = 32


class Tiling(NamedTuple):
    rows: int
    columns: int
    splits: int
    prefetched_bytes: int = _PREFETCHED_BYTES


def _tiling(num_sms: int, rows: int, columns: int, steps: int, may_split: bool) -> Tiling:
    """The smallest tile of which one wave will do."""
    height = clamp(rows, 8, 64)
    shapes = [(64, 64), (128, 64), (128, 128)] if rows > 64 else [(height, 64), (height, 128)]
    counts = {shape: cdiv(rows, shape[0]) * cdiv(columns, shape[1]) for shape in shapes}
    fitting = [shape for shape in shapes if counts[shape] <= num_sms]
    if not fitting:
        return Tiling(rows=height, columns=128, splits=1) if height < 64 else Tiling(rows=128, columns=256, splits=1)
    if not may_split:
        return Tiling(*fitting[0], splits=1)
    # A larger tile with K split in two reads less, which a long K repays.
    shape = fitting[1] if fitting[1:] and steps >= 32 and counts[fitting[0]] > num_sms // 2 else fitting[0]
    most = 8 if 16 * counts[shape] <= num_sms else 6
    return Tiling(*shape, splits=clamp(min(nvrtc.blocks_per_cluster(counts[shape], num_sms), steps // 4), 1, most))


def _chosen(target: Target, rows: int, columns: int, steps: int, parts: int | None) -> Tiling:
    num_sms, rows = target.platform.num_sms, ceil_pow2(rows)
    tiling = _tiling(num_sms, rows, columns, steps, may_split=parts is None)
    if parts is not None and cdiv(rows, tiling.rows) * cdiv(columns, tiling.columns) * parts <= 2 * num_sms:
        return tiling._replace(splits=parts)
    return target.tiling(tiling)


def _launcher(target: Target, a: Tensor, b: Tensor, tiling: Tiling, segments: int, **formats: bool) -> Run:
    rows, (columns, K), is_scaled = len(a), b.shape, b.itemsize == 1
    all_steps = cdiv(K * b.itemsize, 128)
    height, width, splits = tiling.rows, min(tiling.columns, 128), min(tiling.splits, all_steps)
    steps, row_tiles, stage_bytes = cdiv(all_steps, splits), cdiv(rows, height), 128 * (height + width)
    received_rows = max((splits - 1) * cdiv(height, splits), 1)
    fixed_bytes = 512 + 4 * (steps if is_scaled else 1) * (height + 2) + 4 * received_rows * (width + 8)
    # With half an SM, the next launch's blocks are already waiting when these end.
    room = HALF_AN_SM if fixed_bytes + min(steps, 4) * stage_bytes <= HALF_AN_SM else WHOLE_SM
    is_one_wave = height <= DECODE_ROWS and cdiv(columns, width) * splits <= target.platform.num_sms
    if formats.get("IS_CONSTANT") and is_one_wave and steps * stage_bytes > WHOLE_SM:
        room = WHOLE_SM  # Memory works during the wait for as long as the ring has room.
    stages = clamp(min(steps, (room - fixed_bytes) // stage_bytes), 3, 16)
    shared = cdiv(fixed_bytes + stages * stage_bytes, 1024) * 1024
    sharers, segments = 2 if height == 128 and splits == 1 else 1, segments if splits == 1 else 1
    module = nvrtc.load(
        target,
        __file__,
        a.device,
        N=columns,
        K_BYTES=K * b.itemsize,
        GROUPS=a.shape[1] // K,
        IS_SCALED=is_scaled,
        **dict.fromkeys(("IS_A_E8M0", "IS_B_E8M0", "IS_FP16", "IS_CONSTANT"), False) | formats,
        ROWS=height,
        COLUMNS=width,
        SPLITS=splits,
        SEGMENTS=segments,
        IS_PAIRED=sharers == 2,
        STAGES=stages,
        PREFETCHED=min(tiling.prefetched_bytes // (128 * columns * splits), steps),
        SHARED_BYTES=shared,
    )
    blocks = row_tiles * cdiv(columns, width * sharers) * sharers * splits
    threads = 2 * (width if height < 64 else height) + (128 if segments > 1 and height * width > 8192 else 32)
    launch = nvrtc.Launch(module, "hal_gemm_cluster_sm90", blocks, threads, "ii", rows, row_tiles, shared=shared)
    map_of_a, map_of_b = tensor_maps(a[None], height // sharers, module), tensor_maps(b[None], width, module)

    def run(a: Tensor, a_scale: Tensor | None, b: Tensor, b_scale: Tensor | None, out: Tensor) -> None:
        launch(a_scale, b_scale, out, maps=(map_of_a(a.data_ptr()), map_of_b(b.data_ptr())))

    return run


def _fp8_tiling(target: Target, rows: int, b: Tensor, parts: int) -> Tiling:
    return _chosen(target, rows, len(b), cdiv(b.shape[1], 128), parts if target.invariant else None)


def is_for_grouped_gemm(target: Target, rows: int, b: Tensor, parts: int) -> bool:
    """That kernel sums in one part, and needs a launch before it to widen e8m0 scales."""
    tiling = _fp8_tiling(target, rows, b, parts)
    is_too_large = tiling.columns > 128 or cdiv(b.shape[1], 128) > MOST_STEPS * tiling.splits
    return is_too_large and (parts == 1 or not target.invariant)


def fp8_launcher(
    target: Target,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    *,
    out_dtype: torch.dtype,
    parts: int = 1,
    is_constant: bool = False,
    **_: Any,
) -> Run:
    """If the target is invariant, a sum has so many `parts` whatever the rows. A constant `b` is read early."""
    if is_for_grouped_gemm(target, len(a), b, parts):
        run = grouped_gemm.launcher(target, a, b[None], None, out_dtype=out_dtype)
        wide_a, wide_b = widener(target, a_scale), widener(target, b_scale)
        return lambda a, a_scale, b, b_scale, out: run(a, b, None, wide_a(a_scale), wide_b(b_scale), out)
    formats = {"IS_A_E8M0": a_scale.dtype == E8M0, "IS_B_E8M0": b_scale.dtype == E8M0}
    formats |= {"IS_FP16": out_dtype == torch.float16, "IS_CONSTANT": is_constant}
    return _launcher(target, a, b, _fp8_tiling(target, len(a), b, parts), parts if target.invariant else 1, **formats)


def bf16_launcher(target: Target, a: Tensor, b: Tensor, **_: Any) -> Run:
    steps, parts = cdiv(b.shape[1], 64), None
    if target.invariant:
        parts = _tiling(target.platform.num_sms, DECODE_ROWS, len(b), steps, may_split=True).splits
        if is_thin(a, b):
            return thin_bf16.launcher(target, a, b, parts=parts)
    run = _launcher(target, a, b, _chosen(target, len(a), len(b), steps, parts), parts or 1)
    return lambda a, b, out: run(a, None, b, None, out)
