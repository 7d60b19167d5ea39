import torch
from standin_kit import routing
from standin_kit.library import is_newer, require

from sglang import library


@library.function
def moe_fused_gate(
    scores,
    bias,
    topk,
    scoring_func="sigmoid",
    num_fused_shared_experts=0,
    renormalize=True,
    routed_scaling_factor=1.0,
    apply_routed_scaling_factor_on_output=False,
    moe_softcapping=0.0,
    num_expert_group=1,
    topk_group=1,
):
    require(not (num_fused_shared_experts or moe_softcapping), "the stand-in has neither", NotImplementedError)
    require(scoring_func in ("sigmoid", "sqrtsoftplus", "softmax"), "Unknown scoring_func", AssertionError)
    require(bias is not None or scoring_func == "softmax", "bias is required for non-softmax routing", AssertionError)
    logits, bias = scores.double(), 0 if bias is None else bias.float()
    if scoring_func == "softmax":
        keys, scores = logits + bias, (logits + bias).softmax(1).float()
    else:
        scores = (
            logits.sigmoid() if scoring_func == "sigmoid" else torch.nn.functional.softplus(logits).sqrt()
        ).float()
        keys = scores + bias
    ids = routing.best(keys, topk, num_expert_group, topk_group, counts_ties=is_newer("sglang"))
    weights = scores.gather(1, ids)
    weights = weights / weights.sum(1, keepdim=True) if renormalize else weights
    return weights * (routed_scaling_factor if apply_routed_scaling_factor_on_output else 1), ids.int()


library.hide_missing(globals())
