"""Hyper-connections: at V4's layer, which every platform goes through, and at the kernels that other models call."""

from typing import Any

from torch import Tensor

import ops
from ops.integrations.sglang._site import Arguments, Site, Unserved

_POST_MULTIPLIER = 2.0


def _options(
    rms_eps: float,
    pre_eps: float,
    sinkhorn_eps: float,
    post_multiplier: float,
    iterations: int,
    norm_weight: Tensor | None,
    norm_eps: float | None,
) -> dict[str, Any]:
    if pre_eps != sinkhorn_eps:
        raise Unserved("its pre-mix and Sinkhorn epsilons differ")
    if post_multiplier != _POST_MULTIPLIER:
        raise Unserved(f"its post-mix is multiplied by {post_multiplier:g}, not 2")
    if norm_weight is not None and norm_eps not in (None, rms_eps):
        raise Unserved("its two RMS epsilons differ")
    return {"rms_eps": rms_eps, "hc_eps": pre_eps, "sinkhorn_iters": iterations, "norm_weight": norm_weight}


def _flat(post: Tensor) -> Tensor:
    return post.squeeze(-1) if post.dim() == 3 else post


def hc_pre(
    self: Any, x: Tensor, hc_fn: Tensor, hc_scale: Tensor, hc_base: Tensor, norm: Any = None, forward_batch: Any = None
) -> tuple[Tensor, Tensor, Tensor, bool]:
    is_fused = norm is not None and norm.variance_epsilon == self.rms_norm_eps
    options = {"rms_eps": self.rms_norm_eps, "hc_eps": self.hc_eps, "sinkhorn_iters": self.hc_sinkhorn_iters}
    y, post, comb = ops.mhc_pre(x, hc_fn, hc_scale, hc_base, norm_weight=norm.weight if is_fused else None, **options)
    return y, post, comb, is_fused


def _normed(y: Tensor, is_fused: bool, weight: Tensor | None, eps: float) -> Tensor:
    """Either side may leave the norm to its caller. In torch, so that no kernel of ours is on both sides."""
    if is_fused or weight is None:
        return y
    return y.float() * (y.float().square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def _compared_pre(returned: Any, given: Arguments) -> tuple[Tensor, ...]:
    y, post, comb, is_fused = returned
    if (norm := given["norm"]) is not None:
        y = _normed(y, is_fused, norm.weight, norm.variance_epsilon)
    return y, post, comb


def hc_post(self: Any, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return ops.mhc_post(x, residual, _flat(post), comb)


def boundary(
    layer_input: Tensor,
    residual: Tensor,
    post: Tensor,
    comb: Tensor,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    hc_mult: int,
    rms_eps: float,
    hc_eps: float,
    hc_post_mult: float,
    sinkhorn_iters: int,
    norm_weight: Tensor | None,
    norm_eps: float | None,
    *,
    fn_transpose: bool,  # Only how one of SGLang's kernels wants the weight; hc_fn is the same either way.
) -> tuple[Tensor, Tensor, Tensor, Tensor, bool]:
    options = _options(rms_eps, hc_eps, hc_eps, hc_post_mult, sinkhorn_iters, norm_weight, norm_eps)
    streams, y, post, comb = ops.mhc_post_pre(
        layer_input, residual, _flat(post), comb, hc_fn, hc_scale, hc_base, **options
    )
    return streams, y, post, comb, norm_weight is not None


def _compared_boundary(returned: Any, given: Arguments) -> tuple[Tensor, ...]:
    if returned is None:
        raise Unserved("SGLang has no fused kernel for it")
    streams, y, post, comb, is_fused = returned
    return streams, _normed(y, is_fused, given["norm_weight"], given["rms_eps"]), _flat(post), comb


def mhc_pre(
    residual: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    n_splits: int = 1,
    n_splits_pre: int = 32,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
    eps_outside_sqrt: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    _require_eps_inside(eps_outside_sqrt)
    options = _options(rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat, norm_weight, norm_eps)
    y, post, comb = ops.mhc_pre(residual, fn, hc_scale, hc_base, **options)
    return post.unsqueeze(-1), comb, y


def _require_eps_inside(eps_outside_sqrt: bool) -> None:
    if eps_outside_sqrt:
        raise Unserved("it adds its epsilon outside the square root")


def mhc_post(x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor) -> Tensor:
    return ops.mhc_post(x, residual, _flat(post_layer_mix), comb_res_mix)


def mhc_fused_post_pre(
    x: Tensor,
    residual: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    options = _options(rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat, norm_weight, norm_eps)
    streams, y, post, comb = ops.mhc_post_pre(
        x, residual, _flat(post_layer_mix), comb_res_mix, fn, hc_scale, hc_base, **options
    )
    return streams, post.unsqueeze(-1), comb, y


def head(x: Tensor, hc_fn: Tensor, hc_scale: Tensor, hc_base: Tensor, *, norm_eps: float, hc_eps: float) -> Tensor:
    return ops.hc_head(x, hc_fn, hc_scale.reshape(-1), hc_base, rms_eps=norm_eps, hc_eps=hc_eps)


def fused_head(
    x: Tensor,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    norm_eps: float,
    hc_eps: float,
    eps_outside_sqrt: bool = False,
) -> Tensor:
    _require_eps_inside(eps_outside_sqrt)
    return head(x, hc_fn, hc_scale, hc_base, norm_eps=norm_eps, hc_eps=hc_eps)


def draft_head(self: Any, x: Tensor, hc_fn: Tensor, hc_scale: Tensor, hc_base: Tensor) -> Tensor:
    return head(x, hc_fn, hc_scale, hc_base, norm_eps=self.rms_norm_eps, hc_eps=self.hc_eps)


_LAYER = "srt.models.deepseek_v4.DeepseekV4DecoderLayerBase"
_BOUNDARY = "srt.models.deepseek_common.amd.deepseek_v4_fused_mhc.apply_mhc_post_pre_boundary"  # NVIDIA's too.
SITES = (
    Site("mhc", f"{_LAYER}.hc_pre", hc_pre, ["mhc_pre"], compared=_compared_pre),
    Site("mhc", f"{_LAYER}.hc_post", hc_post, ["mhc_post"]),
    Site("mhc", _BOUNDARY, boundary, ["mhc_post_pre"], compared=_compared_boundary),
    Site("mhc", "kernels.ops.layernorm.mhc.mhc_pre", mhc_pre, ["mhc_pre"]),
    Site("mhc", "kernels.ops.layernorm.mhc.mhc_post", mhc_post, ["mhc_post"]),
    Site("mhc", "kernels.ops.layernorm.mhc.mhc_fused_post_pre", mhc_fused_post_pre, ["mhc_post_pre"]),
    Site("mhc", "kernels.ops.layernorm.mhc_head.fused_hc_head", fused_head, ["hc_head"]),
    Site("mhc", "srt.models.deepseek_v4.hc_head_torch", head, ["hc_head"]),
    Site("mhc", "srt.models.deepseek_v4_nextn.DeepseekV4ModelNextN.hc_head", draft_head, ["hc_head"]),
)
