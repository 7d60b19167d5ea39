"""Launches for pre.cu."""

from typing import NamedTuple

from torch import Tensor

from backends.common.launch import Run, Target, cdiv
from backends.common.mhc import combines_early, mhc_launchers, two_launches
from backends.nvidia.runtime import nvrtc

_TILE, _WIDTH, _STAGE_BYTES_A_WARP, _PRE_BYTES_A_WARP = 8, 32, 3200, 128
_FINISH_WARPS, _FINISH_VALUES_A_WARP = 4, 1024
_FITS_IN_L2 = 60 * 2**20
_FOUR_WARPS_LEAD_UP_TO, _LATENCY_BOUND_UP_TO = 24, 256  # Tokens, from `hal bench mhc_post_pre --tactics`.
_LATE_COMBINE_LEADS_UP_TO = 64  # Tokens, from `benchmarks/engines.py delayed`.


class Tiling(NamedTuple):
    warps: int
    """Of `project`, each with 32 values of H. Nothing else has a say in a token's bits."""
    stages: int
    stays_in_l2: bool
    group: int
    """Tokens whose gates `finish` starts together."""


def _blocks_per_split(target: Target, hidden: int, warps: int) -> int:
    """As many as the GPU holds at once; registers limit an SM to 8 warps."""
    return max(8 // warps * target.platform.num_sms // cdiv(hidden, 32 * warps), 1)


def _tiling(target: Target, residual: Tensor) -> Tiling:
    tokens, _, hidden = residual.shape
    if tokens <= _LATENCY_BOUND_UP_TO:
        return Tiling(
            warps=4 if target.invariant or tokens <= _FOUR_WARPS_LEAD_UP_TO else 8,
            stages=2,
            stays_in_l2=False,
            group=tokens,
        )
    # Wide blocks read longer runs of memory. Of those, the width that leaves the fewest SMs idle.
    busy = {warps: _blocks_per_split(target, hidden, warps) * cdiv(hidden, 32 * warps) for warps in (8, 7)}
    warps = 4 if target.invariant else max(busy, key=busy.__getitem__)
    return Tiling(warps=warps, stages=4, stays_in_l2=residual.nbytes <= _FITS_IN_L2, group=4)


def _launcher(
    target: Target,
    residual: Tensor,
    weight: Tensor,
    has_post: bool,
    rms_eps: float,
    hc_eps: float,
    sinkhorn_iters: int = 0,
    norm_weight: Tensor | None = None,
    is_delayed: bool = False,
    has_pre: bool = False,
) -> Run:
    tokens, _, hidden = residual.shape
    warps, stages, stays_in_l2, group = target.tiling(_tiling(target, residual))
    finish_warps = _FINISH_WARPS if norm_weight is None else max(cdiv(hidden, _FINISH_VALUES_A_WARP), _FINISH_WARPS)
    is_early = combines_early(target, residual, is_delayed, has_pre, _LATE_COMBINE_LEADS_UP_TO)
    stages_pre = is_early and has_pre
    module = nvrtc.load(
        target,
        __file__,
        residual.device,
        H=hidden,
        MIXES=len(weight),
        HAS_POST=has_post,
        IS_DELAYED=is_delayed,
        IS_EARLY=is_early,
        STAGES_PRE=stages_pre,
        WARPS=warps,
        STAGES=stages,
        FINISH_THREADS=32 * finish_warps,
        NORM_BYTES=0 if norm_weight is None else norm_weight.element_size(),
        STAYS_IN_L2=stays_in_l2 and has_post,
    )
    splits, has_gates = cdiv(hidden, 32 * warps), sinkhorn_iters > 0
    blocks = splits * min(cdiv(tokens, _TILE), _blocks_per_split(target, hidden, warps))
    shared = stages * warps * (_STAGE_BYTES_A_WARP + stages_pre * _PRE_BYTES_A_WARP)
    project = nvrtc.Launch(module, "hal_mhc_pre_project_sm90", blocks, 32 * warps, "i", tokens, shared=shared)
    gate_blocks = cdiv(min(tokens, group), finish_warps)  # A warp makes one token's gates.
    group = gate_blocks * finish_warps
    pieces = 0 if is_early and norm_weight is None else cdiv(hidden, finish_warps * _FINISH_VALUES_A_WARP)
    blocks = cdiv(tokens, group) * (has_gates * gate_blocks + group * pieces)
    finish = nvrtc.Launch(
        module,
        "hal_mhc_pre_finish_sm90",
        blocks,
        32 * finish_warps,
        "iiiff",
        tokens,
        group,
        sinkhorn_iters,
        rms_eps,
        hc_eps,
    )
    return two_launches(residual, splits * _WIDTH, project, finish, is_early)


post_pre_launcher, pre_launcher, head_launcher, post_pre_delayed_launcher, pre_delayed_launcher = mhc_launchers(
    _launcher
)
