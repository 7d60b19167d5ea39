import torch
from standin_kit.library import require, require_contiguous, require_dtype

from ._library import library


@library.function
def moe_fused_gate_sqrtsoftplus(
    x,
    bias,
    topk,
    num_fused_shared_experts=0,
    renormalize=True,
    routed_scaling_factor=1.0,
    apply_routed_scaling_factor_on_output=False,
):
    require(num_fused_shared_experts == 0, "the stand-in has no shared experts", NotImplementedError)
    require_dtype(torch.float32, input=x, bias=bias)
    require_contiguous(input=x, bias=bias)
    require(x.shape[1] in (256, 384) and 0 < topk <= 16, "supports 256 or 384 experts, and topk in [1, 16]")
    require(routed_scaling_factor > 0, "routed_scaling_factor must be positive")
    scores = x.exp().log1p().sqrt()  # Infinite above 88.
    # Each lane keeps its own expert in a tie, so the lower id need not win.
    ids = x.shape[1] - 1 - (scores + bias).flip(1).argsort(dim=1, descending=True, stable=True)[:, :topk]
    weights = scores.gather(1, ids)
    total = weights.sum(1, keepdim=True)
    weights = weights / total.where(total > 0, 1) if renormalize else weights
    return [weights * (routed_scaling_factor if apply_routed_scaling_factor_on_output else 1), ids.int()]


library.hide_missing(globals())
