"""Launches for mxfp4_token.cu."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, clamp
from backends.nvidia.moe.mxfp4_weights import Weights
from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.nvrtc import HALF_AN_SM, WHOLE_SM

_OVER_HALF_AN_SM = HALF_AN_SM + 1024
_MOST_WARPS, _WGMMA_COLUMNS = 24, 8


class Tiling(NamedTuple):
    up_stages: int
    down_stages: int
    prefetched_quarters: int = 0
    """Of w2, into the L2 cache as the first launch ends."""


def _strips(target: Target, weights: Weights, top_k: int) -> int:
    """Of a block."""
    return clamp(cdiv(weights.rows // 16, target.platform.num_sms), 1, _MOST_WARPS // top_k)


def _shared_bytes(target: Target, weights: Weights, top_k: int, stages: int) -> int:
    inputs = weights.K // 128 * (128 if target.invariant else 272) * (top_k if weights.is_down else 1)
    of_warp = stages * (16 * 128 + 8) + 16 * (weights.K // 32 + 20)
    return inputs + _strips(target, weights, top_k) * top_k * of_warp + 512


def fits(target: Target, gemms: tuple[Weights, Weights], top_k: int) -> bool:
    if target.invariant and top_k > _WGMMA_COLUMNS:
        return False
    return all(_shared_bytes(target, weights, top_k, 2) <= WHOLE_SM for weights in gemms)


def _launch(target: Target, weights: Weights, ids: Tensor, rounds: bool, *scalars: float) -> Callable[..., None]:
    tiling = target.tiling(Tiling(2, 2) if len(ids) > 1 else Tiling(4, 3, 2) if rounds else Tiling(4, 2, 4))
    (tokens, top_k), is_down = ids.shape, weights.is_down
    strips, most_stages = _strips(target, weights, top_k), tiling.down_stages if is_down else tiling.up_stages
    counts = range(1, min(most_stages, cdiv(weights.K, 256)) + 1)
    stages = max(count for count in counts if _shared_bytes(target, weights, top_k, count) <= WHOLE_SM)
    # One token's blocks must not share an SM, or others would idle.
    shared = max(_shared_bytes(target, weights, top_k, stages), _OVER_HALF_AN_SM if tokens == 1 else 0)
    module = nvrtc.load(
        target,
        __file__,
        weights.device,
        **weights.defines,
        IS_TILED=weights.is_tiled,
        TOP_K=top_k,
        STRIPS=strips,
        STAGES=stages,
        SHARED_BYTES=shared,
        ROUNDS=rounds,
        IS_E4M3=target.invariant,
        PREFETCHED_QUARTERS=0 if is_down else tiling.prefetched_quarters,
    )
    name, types = ("hal_fused_moe_token_down_sm90", "ii") if is_down else ("hal_fused_moe_token_up_sm90", "iif")
    blocks = tokens * cdiv(weights.rows // 16, strips)
    threads = 128 * cdiv(strips * top_k, 4) if target.invariant else 32 * strips * top_k
    launch = nvrtc.Launch(module, name, blocks, threads, types, *scalars, shared=shared)
    return weights.passed_to(launch, module, 8)


def plan(target: Target, x: Tensor, gemms: tuple[Weights, Weights], ids: Tensor, limit: float, rounds: bool) -> Run:
    scalars = gemms[0].experts, ids.dtype == torch.int64
    up = _launch(target, gemms[0], ids, rounds, *scalars, limit)
    down = _launch(target, gemms[1], ids, rounds, *scalars)
    new_hidden = allocator(x.device, x.dtype, ids.numel(), gemms[1].K)

    def run(*tensors: Any) -> None:
        x, w13, w2, weights, ids, w13_scale, w2_scale, addend, out = tensors
        hidden = new_hidden()
        up(w13, x, w13_scale, w2.data, w2_scale, ids, hidden)
        down(w2, hidden, w2_scale, weights, ids, addend, out)

    return run
