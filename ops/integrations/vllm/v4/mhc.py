"""The part `mhc`: the hyper-connections, under the signatures that vLLM's three models call."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

import ops
from ops.integrations._engine import checking, sites
from ops.integrations.vllm.site import ROUNDING, beside

_MIXER = "fn", "hc_scale", "hc_base", "rms_eps", "hc_pre_eps", "hc_sinkhorn_eps", "hc_post_mult_value"
_PRE = "residual", *_MIXER, "sinkhorn_repeat", "n_splits", "norm_weight", "norm_eps"
_POST = "x", "residual", "post_layer_mix", "comb_res_mix"
_POST_PRE = *_POST, *_MIXER, "sinkhorn_repeat", "n_splits", "tile_n", "norm_weight", "norm_eps"


def _mixer(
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
    **_: Any,
) -> dict[str, Any]:
    """V4 has one eps for its norms and one for its mixes, and its `post` is always twice a sigmoid."""
    weights = {"weight": fn, "scale": hc_scale, "base": hc_base, "norm_weight": norm_weight}
    return weights | {"rms_eps": rms_eps, "hc_eps": hc_pre_eps, "sinkhorn_iters": sinkhorn_repeat}


def pre(residual: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    x, post, comb = ops.mhc_pre(residual, **_mixer(*args, **kwargs))
    return post[..., None], comb, x


def pre_of_embedding(embedding: Tensor, fn: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    residual = embedding[:, None].repeat(1, fn.shape[1] // embedding.shape[1], 1)
    return residual, *pre(residual, fn, *args, **kwargs)


def post(x: Tensor, residual: Tensor, post_mix: Tensor, comb: Tensor) -> Tensor:
    return ops.mhc_post(x, residual, post_mix[..., 0], comb)


def post_pre(x: Tensor, residual: Tensor, post_mix: Tensor, comb: Tensor, *args: Any, **kwargs: Any) -> Any:
    residual, x, post_mix, comb = ops.mhc_post_pre(x, residual, post_mix[..., 0], comb, **_mixer(*args, **kwargs))
    return residual, post_mix[..., None], comb, x


def head(residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor, rms_eps: float, hc_eps: float) -> Tensor:
    return ops.hc_head(residual, fn, scale, base, rms_eps=rms_eps, hc_eps=hc_eps)


_Sites = dict[str, tuple[str, Callable[..., Any], Sequence[str]]]
"""By vLLM's name: the site in checking mode, our function, and the parameters of vLLM's."""
_NVIDIA_FUNCTIONS: _Sites = {
    "mhc_pre_tilelang": ("mhc.pre", pre, _PRE),
    "mhc_pre_broadcast_tilelang": ("mhc.pre", pre_of_embedding, (*_PRE, "fn_broadcast")),
    "mhc_post_tilelang": ("mhc.post", post, _POST),
    "mhc_fused_post_pre_tilelang": ("mhc.post_pre", post_pre, _POST_PRE),
    "mhc_fused_post_pre_tilelang_reuse_residual": ("mhc.post_pre", post_pre, _POST_PRE),
    "hc_head_fused_kernel_tilelang": ("mhc.head", head, ("hs_flat", "fn", "hc_scale", "hc_base", "rms_eps", "hc_eps")),
}
_LAYER_OPS: _Sites = {
    "mhc_pre": ("mhc.pre", pre, _PRE),
    "mhc_post": ("mhc.post", post, _POST),
    "mhc_fused_post_pre": ("mhc.post_pre", post_pre, _POST_PRE),
}


def route(backbone: Any, layers: Sequence[Any]) -> None:
    """NVIDIA's model calls functions that its module has imported, and the others have a CustomOp for each site."""
    if not hasattr(backbone, "hc_head_op"):
        from vllm.model_executor.kernels.mhc import tilelang

        for name, (site, ours, parameters) in _NVIDIA_FUNCTIONS.items():
            stock = sites.require_signature(f"{tilelang.__name__}.{name}", parameters)
            setattr(sys.modules[type(backbone).__module__], name, beside(site, ours, stock, ROUNDING))
        return
    backbone.hc_head_op.forward = beside("mhc.head", head, backbone.hc_head_op.forward, ROUNDING)
    for layer in layers:
        for name, (site, ours, parameters) in _LAYER_OPS.items():
            op = getattr(layer, name)
            sites.require_signature(op.forward_native, parameters)
            op.forward = beside(site, ours, op.forward, ROUNDING)
        if not checking.is_on():  # vLLM's own ops may lack the fused forms.
            layer.use_fused_mhc = layer.fuse_mhc_rmsnorm = True
