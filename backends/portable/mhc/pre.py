"""`mhc_pre`, `mhc_post_pre`, their delayed forms and `hc_head`, in two launches.

`project` cuts H into splits. It applies `mhc_post`, if there is one, and projects the streams while they are
still in registers. `finish` adds up the splits; some of its programs run Sinkhorn while the others combine.
In the delayed forms `project` may combine instead, which leaves those others only the norm, if there is one.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Run, Target, cdiv, ceil_pow2, clamp
from backends.common.mhc import combines_early, mhc_launchers, two_launches
from backends.portable.mhc.streams import load_each, mixed, weighted_sum
from backends.portable.runtime.device import begin, dot, pinned, rounded
from backends.portable.runtime.launch import Launch

_LATENCY_BOUND_UP_TO = 128  # Tokens.


@triton.jit
def _beside(left, right):
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@triton.jit
def _side_by_side(streams, N: tl.constexpr):
    """One operand for one dot."""
    flat = _beside(_beside(streams[0], streams[1]), _beside(streams[2], streams[3]))
    if N == 8:
        flat = _beside(flat, _beside(_beside(streams[4], streams[5]), _beside(streams[6], streams[7])))
    return flat


@triton.jit(do_not_specialize=["M"])
def hal_mhc_pre_project(
    x,
    residual,
    post,
    comb,
    pre,
    weight,
    new_residual,
    combined,  # If it is not None: the streams by `pre`, or else the first.
    partials,  # [SPLITS, M, WIDTH]: the MIXES projections, the streams' sum of squares, and that of `combined`.
    M,
    N: tl.constexpr,
    H: tl.constexpr,
    MIXES: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    SQUARES_COMBINED: tl.constexpr,
    PRECISION: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    split = tl.program_id(0) % SPLITS
    tokens = (tl.program_id(0) // SPLITS).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    mixes = tl.arange(0, WIDTH)[None, :]
    is_token = tokens < M
    begin(PROLOGUE)
    if x is not None:
        posts, combs = (
            load_each(post + tokens * N, is_token, N, 1),
            load_each(comb + tokens * N * N, is_token, N * N, 1),
        )
    if pre is not None:
        pres = load_each(pre + tokens * N, is_token, N, 1)

    projected = tl.zeros((BLOCK_M, WIDTH), tl.float32)
    squares = tl.zeros((BLOCK_M,), tl.float32)
    combined_squares = tl.zeros((BLOCK_M,), tl.float32)
    for step in range(STEPS):
        h = (split * STEPS + step) * BLOCK_H + tl.arange(0, BLOCK_H)
        is_inside = (h < H) | (SPLITS * STEPS * BLOCK_H == H)
        at, mask = tokens * N * H + h[None, :], is_token & is_inside[None, :]
        streams = load_each(residual + at, mask, N, H)
        k = tl.arange(0, N * BLOCK_H)[:, None]
        k_h = (split * STEPS + step) * BLOCK_H + k % BLOCK_H
        is_weight = (mixes < MIXES) & ((k_h < H) | (SPLITS * STEPS * BLOCK_H == H))
        weights = tl.load(weight + mixes * N * H + k // BLOCK_H * H + k_h, is_weight, other=0.0)
        if x is not None:
            layer_output = tl.load(x + tokens * H + h[None, :], mask, other=0.0).to(tl.float32)
        current = ()
        for j in tl.static_range(N):
            if x is None:
                stream = streams[j].to(residual.dtype.element_ty)
            else:
                stream = rounded(mixed(layer_output, streams, posts, combs, j, N), residual.dtype.element_ty)
                tl.store(new_residual + at + j * H, stream, mask)
            squares += tl.sum(stream.to(tl.float32) * stream.to(tl.float32), 1)
            current = current + (stream,)  # type: ignore[assignment]
        if combined is not None:
            piece = current[0]  # type: ignore[misc]
            if pre is not None:
                piece = rounded(weighted_sum(current, pres, N), combined.dtype.element_ty)
            tl.store(combined + tokens * H + h[None, :], piece, mask)
            if SQUARES_COMBINED:
                combined_squares += tl.sum(piece.to(tl.float32) * piece.to(tl.float32), 1)
        projected = dot(pinned(_side_by_side(current, N)).to(tl.float32), weights, projected, PRECISION)

    row = partials + (split.to(tl.int64) * M + tokens) * WIDTH
    tl.store(row + mixes, projected, is_token & (mixes < MIXES))
    tl.store(row + MIXES, squares[:, None], is_token)
    if SQUARES_COMBINED:
        tl.store(row + MIXES + 1, combined_squares[:, None], is_token)


@triton.jit
def _load_splits(partials, M, offsets, mask, WIDTH: tl.constexpr, SPLITS: tl.constexpr, SPLITS_POW2: tl.constexpr):
    splits = tl.arange(0, SPLITS_POW2)[:, None]
    at = splits.to(tl.int64) * M * WIDTH + offsets[None, :]
    return tl.load(partials + at, (splits < SPLITS) & mask[None, :], other=0.0)


@triton.jit
def _reciprocal(value):
    root = tl.rsqrt(value)  # Shorter than a division, in a chain of 39 that nothing can overlap.
    return root * root


@triton.jit(do_not_specialize=["M", "sinkhorn_iters"])
def hal_mhc_pre_finish(
    partials,
    residual,
    pre,
    scale,
    base,
    norm_weight,  # To combine with one, BLOCK_H must cover H.
    layer_input,
    post,
    comb,
    new_pre,  # With this and no `pre`, `project` has left the combined streams in `layer_input`.
    M,
    rms_eps,
    hc_eps,
    sinkhorn_iters,
    N: tl.constexpr,
    H: tl.constexpr,
    MIXES: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_POW2: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    # Sinkhorn takes longest, so its programs start first.
    program = tl.program_id(0) - (0 if comb is None else tl.cdiv(M, BLOCK_M))
    begin(PROLOGUE)
    if program >= 0:
        # Last tokens first: those are the ones that `project` left in the L2 cache.
        token = (M - 1 - program // tl.cdiv(H, BLOCK_H)).to(tl.int64)
        h = program % tl.cdiv(H, BLOCK_H) * BLOCK_H + tl.arange(0, BLOCK_H)
        if new_pre is None or pre is not None:
            _combine(partials, residual, pre, scale, base, norm_weight, layer_input, token, h, M, rms_eps, hc_eps,
                     N, H, MIXES, WIDTH, SPLITS, SPLITS_POW2)  # fmt: skip
        elif norm_weight is not None:
            splits = tl.arange(0, SPLITS_POW2)
            at = (splits.to(tl.int64) * M + token) * WIDTH + MIXES + 1
            squares = tl.load(partials + at, splits < SPLITS, other=0.0)
            value = tl.load(layer_input + token * H + h, h < H).to(tl.float32)
            value *= tl.load(norm_weight + h, h < H).to(tl.float32) * tl.rsqrt(tl.sum(squares) / H + rms_eps)
            tl.store(layer_input + token * H + h, rounded(value, layer_input.dtype.element_ty), h < H)
    elif comb is not None:
        first = tl.program_id(0).to(tl.int64) * BLOCK_M
        _gates(partials, scale, base, post, comb, new_pre, first, M, rms_eps, hc_eps, sinkhorn_iters,
               N, H, WIDTH, SPLITS, SPLITS_POW2, BLOCK_M)  # fmt: skip


@triton.jit
def _combine(
    partials,
    residual,
    pre,
    scale,
    base,
    norm_weight,
    layer_input,
    token,
    h,
    M,
    rms_eps,
    hc_eps,
    N: tl.constexpr,
    H: tl.constexpr,
    MIXES: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_POW2: tl.constexpr,
):
    """A piece of one token's layer_input, by `pre`, or else by the gates of this projection."""
    if pre is None:
        columns = tl.arange(0, WIDTH)
        parts = _load_splits(partials, M, token * WIDTH + columns, columns <= MIXES, WIDTH, SPLITS, SPLITS_POW2)
    streams = load_each(residual + token * N * H + h, h < H, N, H)
    if pre is None:
        pre_scale, pre_base = tl.load(scale), load_each(base, True, N, 1)
        sums = tl.sum(parts, 0)
        pre_scale *= tl.rsqrt(tl.sum(tl.where(columns == MIXES, sums, 0.0)) / (N * H) + rms_eps)
        accumulator = tl.zeros(h.shape, tl.float32)
        for i in tl.static_range(N):
            gate = tl.sigmoid(tl.sum(tl.where(columns == i, sums, 0.0)) * pre_scale + pre_base[i]) + hc_eps
            accumulator += gate * streams[i]
    else:
        accumulator = weighted_sum(streams, load_each(pre + token * N, True, N, 1), N)
    if norm_weight is not None:
        gain = tl.load(norm_weight + h, h < H).to(tl.float32)
        accumulator *= tl.rsqrt(tl.sum(accumulator * accumulator) / H + rms_eps) * gain
    tl.store(layer_input + token * H + h, rounded(accumulator, layer_input.dtype.element_ty), h < H)


@triton.jit
def _gates(
    partials,
    scale,
    base,
    post,
    comb,
    pre,
    first,
    M,
    rms_eps,
    hc_eps,
    sinkhorn_iters,
    N: tl.constexpr,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_POW2: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    """post, comb and any pre for BLOCK_M tokens."""
    tokens, gates, cells = (first + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_M * N), tl.arange(0, BLOCK_M * N * N))
    gate_token, cell_token = first + gates // N, first + cells // (N * N)
    gate_mix, cell_mix = N + gates % N, 2 * N + cells % (N * N)
    squares = _load_splits(partials, M, tokens * WIDTH + N * (N + 2), tokens < M, WIDTH, SPLITS, SPLITS_POW2)
    gate = _load_splits(partials, M, gate_token * WIDTH + gate_mix, gate_token < M, WIDTH, SPLITS, SPLITS_POW2)
    cell = _load_splits(partials, M, cell_token * WIDTH + cell_mix, cell_token < M, WIDTH, SPLITS, SPLITS_POW2)
    gate_scale, cell_scale = tl.load(scale + 1), tl.load(scale + 2)
    gate_base, cell_base = tl.load(base + gate_mix), tl.load(base + cell_mix)
    if pre is not None:
        own = _load_splits(partials, M, gate_token * WIDTH + gates % N, gate_token < M, WIDTH, SPLITS, SPLITS_POW2)
        own_scale, own_base = tl.load(scale), tl.load(base + gates % N)
    norm = tl.rsqrt(tl.sum(squares, 0) / (N * H) + rms_eps)

    z = tl.reshape(tl.sum(cell, 0), (BLOCK_M, N, N)) * (norm * cell_scale)[:, None, None]
    z += tl.reshape(cell_base, (BLOCK_M, N, N))
    matrix = tl.exp(z - tl.max(z, 2, keep_dims=True))
    matrix = matrix / tl.sum(matrix, 2, keep_dims=True) + hc_eps
    matrix *= _reciprocal(tl.sum(matrix, 1, keep_dims=True) + hc_eps)
    remaining = sinkhorn_iters
    while remaining > 1:
        matrix *= _reciprocal(tl.sum(matrix, 2, keep_dims=True) + hc_eps)
        matrix *= _reciprocal(tl.sum(matrix, 1, keep_dims=True) + hc_eps)
        remaining -= 1
    tl.store(comb + first * N * N + cells, tl.reshape(matrix, (BLOCK_M * N * N,)), cell_token < M)

    tl.store(post + first * N + gates, 2 * _sigmoid(gate, norm * gate_scale, gate_base, N), gate_token < M)
    if pre is not None:
        tl.store(pre + first * N + gates, _sigmoid(own, norm * own_scale, own_base, N) + hc_eps, gate_token < M)


@triton.jit
def _sigmoid(parts, factors, base, N: tl.constexpr):
    """Of N gates a token, from their splits and a factor for each token."""
    z = tl.reshape(tl.sum(parts, 0), (factors.shape[0], N)) * factors[:, None]
    return tl.sigmoid(tl.reshape(z, base.shape) + base)


class Tiling(NamedTuple):
    block_m: int
    block_h: int
    splits: int
    """At most; each takes whole blocks."""
    warps: int
    stages: int
    finish_m: int
    finish_h: int
    finish_warps: int


def _tiling(target: Target, residual: Tensor) -> Tiling:
    tokens, n, _ = residual.shape
    if n > 4 or not target.has_large_smem or residual.dtype == torch.float32:
        splits = 32 if target.invariant else clamp(ceil_pow2(cdiv(8192, tokens)), 1, 32)
        return Tiling(
            block_m=16,
            block_h=16 if n > 4 else 64,
            splits=splits,
            warps=4,
            stages=1,
            finish_m=1,
            finish_h=1024,
            finish_warps=4,
        )
    if target.invariant or tokens <= _LATENCY_BOUND_UP_TO:
        return Tiling(
            block_m=16,
            block_h=64,
            splits=32 if target.invariant or tokens > 64 else 64,
            warps=4,
            stages=2,
            finish_m=1,
            finish_h=2048,
            finish_warps=4,
        )
    return Tiling(
        block_m=32,
        block_h=32,
        splits=clamp(ceil_pow2(cdiv(8192, tokens)), 1, 32),
        warps=4,
        stages=3,
        finish_m=8,
        finish_h=2048,
        finish_warps=4,
    )


def _launcher(
    target: Target,
    residual: Tensor,
    weight: Tensor,
    rms_eps: float,
    hc_eps: float,
    sinkhorn_iters: int = 0,
    norm_weight: Tensor | None = None,
    is_delayed: bool = False,
    has_pre: bool = False,
    **_: Any,
) -> Run:
    tokens, n, hidden = residual.shape
    tiling = target.tiling(_tiling(target, residual))
    is_early = combines_early(target, residual, is_delayed, has_pre, _LATENCY_BOUND_UP_TO)
    if norm_weight is not None and not is_early:
        tiling = tiling._replace(finish_h=ceil_pow2(hidden), finish_warps=clamp(ceil_pow2(hidden) // 1024, 4, 16))
    block_h, finish_h = (clamp(ceil_pow2(hidden), 16, block) for block in (tiling.block_h, tiling.finish_h))
    steps = cdiv(cdiv(hidden, block_h), tiling.splits)
    splits, width = cdiv(hidden, steps * block_h), max(16, ceil_pow2(len(weight) + 2))
    pieces = 0 if is_early and norm_weight is None else cdiv(hidden, finish_h)
    sizes = {"M": tokens, "N": n, "H": hidden, "MIXES": len(weight), "WIDTH": width, "SPLITS": splits}
    launch_project = Launch(
        hal_mhc_pre_project,
        target,
        cdiv(tokens, tiling.block_m) * splits,
        **sizes,
        STEPS=steps,
        BLOCK_M=tiling.block_m,
        BLOCK_H=block_h,
        SQUARES_COMBINED=is_early and norm_weight is not None,
        PRECISION="tf32" if target.platform.arch == "gfx942" else None,  # NVIDIA's default; no other AMD GPU has it.
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    launch_finish = Launch(
        hal_mhc_pre_finish,
        target,
        tokens * pieces + (cdiv(tokens, tiling.finish_m) if sinkhorn_iters else 0),
        **sizes,
        rms_eps=float(rms_eps),
        hc_eps=float(hc_eps),
        sinkhorn_iters=sinkhorn_iters,
        SPLITS_POW2=ceil_pow2(splits),
        BLOCK_M=tiling.finish_m,
        BLOCK_H=finish_h,
        num_warps=tiling.finish_warps,
    )
    return two_launches(residual, splits * width, launch_project, launch_finish, is_early)


post_pre_launcher, pre_launcher, head_launcher, post_pre_delayed_launcher, pre_delayed_launcher = mhc_launchers(
    _launcher
)
