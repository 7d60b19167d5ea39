"""Launches for mxfp4_token.cu."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from backends.common.launch import Run, Target, allocator, cdiv, clamp
from backends.nvidia.runtime import nvrtc
from backends.nvidia.runtime.tma import tensor_maps

_WHOLE_SM, _HALF_AN_SM = 227 * 1024, 113 * 1024
_MOST_WARPS = 24


class Knobs(NamedTuple):
    up_stages: int = 4
    down_stages: int = 4
    prefetches: int = 4
    lag: int = 0
    evicts: int = 1
    ablate: int = 0
    alu: int = 0
    broadcasts: int = 0
    pad: int = 1


def _strips(target: Target, like: Tensor, top_k: int) -> int:
    """Of a block."""
    return clamp(cdiv(like.shape[1] // 16, target.platform.num_sms), 1, _MOST_WARPS // top_k)


def _shared_bytes(target: Target, like: Tensor, top_k: int, is_down: bool, stages: int) -> int:
    K, warps = 2 * like.shape[2], _strips(target, like, top_k) * top_k
    return 2 * K * (top_k if is_down else 1) + warps * (stages * (16 * 128 + 8) + 16 * (K // 32 + 20)) + 256


def fits(target: Target, w13: Tensor, w2: Tensor, ids: Tensor) -> bool:
    return all(_shared_bytes(target, like, ids.shape[1], like is w2, 2) <= _WHOLE_SM for like in (w13, w2))


def _launch(target: Target, like: Tensor, ids: Tensor, is_down: bool, *scalars: float) -> Callable[..., None]:
    knobs = target.tiling(Knobs(down_stages=3, lag=2) if len(ids) == 1 else Knobs(2, 2, prefetches=0, pad=0))
    (tokens, top_k), N, K = ids.shape, like.shape[1] // (1 if is_down else 2), 2 * like.shape[2]
    strips, needs = _strips(target, like, top_k), functools.partial(_shared_bytes, target, like, top_k, is_down)
    stages = knobs.down_stages if is_down else knobs.up_stages
    stages = max(count for count in range(1, min(stages, cdiv(K, 256)) + 1) if needs(count) <= _WHOLE_SM)
    shared = max(needs(stages), knobs.pad * (_HALF_AN_SM + 1024))
    module = nvrtc.load(
        target,
        __file__,
        like.device,
        IS_DOWN=is_down,
        N=N,
        K=K,
        TOP_K=top_k,
        STRIPS=strips,
        STAGES=stages,
        SHARED_BYTES=shared,
        PREFETCHES=0 if is_down or knobs.ablate == 1 else knobs.prefetches,
        LAG=0 if is_down else knobs.lag,
        EVICTS=knobs.evicts,
        ABLATE=knobs.ablate,
        ALU_SHIFTS=knobs.alu,
        BROADCASTS=knobs.broadcasts,
    )
    name, types = ("hal_fused_moe_token_down_sm90", "ii") if is_down else ("hal_fused_moe_token_up_sm90", "iif")
    blocks = tokens * cdiv(like.shape[1] // 16, strips)
    launch = nvrtc.Launch(module, name, blocks, 32 * strips * top_k, types, *scalars, shared=shared)
    map_of = tensor_maps(like, 8, module)
    return lambda weights, *tensors: launch(*tensors, maps=(map_of(weights.data_ptr()),))


def plan(target: Target, x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, limit: float) -> Run:
    scalars = len(w13), ids.dtype == torch.int64
    up = _launch(target, w13, ids, False, *scalars, limit)
    down = _launch(target, w2, ids, True, *scalars)
    new_hidden = allocator(x.device, x.dtype, ids.numel(), w13.shape[1] // 2)

    def run(*tensors: Tensor) -> None:
        x, w13, w2, weights, ids, w13_scale, w2_scale, addend, out = tensors
        hidden = new_hidden()
        up(w13, x, w13_scale, w2, w2_scale, ids, hidden)
        down(w2, hidden, w2_scale, weights, ids, addend, out)

    return run
