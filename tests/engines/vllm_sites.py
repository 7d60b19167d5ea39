"""vLLM's own layer classes beside our ops, with no engine around them. Those with torch code run on any CPU."""

import functools
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

FAULTS = {
    "transposed comb": ("mhc_post", lambda op, x, residual, post, comb: op(x, residual, post, comb.mT), "mhc.post"),
    "no weight": ("add_rms_norm", lambda op, x, residual, weight, eps: op(x, residual, eps=eps), "norm"),
    "no limit": ("swiglu", lambda op, x, limit=None: op(x), "activation"),
}


def _streams_and_mixer():
    torch.manual_seed(0)
    x, residual = torch.randn(5, 128).bfloat16(), torch.randn(5, 4, 128).bfloat16()
    mixer = torch.randn(24, 512) / 20, torch.rand(3) + 0.5, torch.randn(24), 1e-6, 1e-6, 1e-6, 2.0, 20
    return (x, residual, torch.rand(5, 4, 1), torch.rand(5, 4, 4)), mixer


def check_with_each_fault():
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import activation, layernorm, mhc
    from vllm.model_executor.models.transformers.fusers.rms_norm import TPAwareRMSNorm

    import ops
    from ops.integrations._engine import checking
    from ops.integrations.vllm import PARTS, routing
    from ops.integrations.vllm.v4 import mhc as routed_mhc

    config = VllmConfig(compilation_config=CompilationConfig(custom_ops=["none"], mode=0))
    with set_current_vllm_config(config):
        norms = [layernorm.RMSNorm(128), layernorm.RMSNorm(128, has_weight=False), TPAwareRMSNorm(128)]
        activations = [activation.SiluAndMul(), activation.SiluAndMulWithClamp(1.0)]
        unserved = [layernorm.RMSNorm(128, var_hidden_size=64), layernorm.GemmaRMSNorm(128), activation.GeluAndMul()]
        unserved.append(activation.SiluAndMulWithClamp(7.0, alpha=1.7))
        layer = SimpleNamespace(
            mhc_pre=mhc.MHCPreOp(), mhc_post=mhc.MHCPostOp(), mhc_fused_post_pre=mhc.MHCFusedPostPreOp()
        )
        for op in vars(layer).values():
            op._forward_method = op.forward_native  # Its CPU kernel is compiled code.
        routed_mhc.route(SimpleNamespace(hc_head_op=mhc.HCHeadOp()), [layer])
    norms[0].weight.data.uniform_(0.5, 2)
    routing.get_tp_group = lambda: SimpleNamespace(world_size=1)
    routed = routing.Routing(config, PARTS)
    routed.route(nn.ModuleList([*norms, *activations, *unserved]), torch.device("cpu"))
    streams, mixer = _streams_and_mixer()

    def run_all():
        x = streams[0]
        for norm in norms:
            norm(x), norm(x, x.flip(0))
        for module in activations:
            module(2 * x)
        layer.mhc_pre(streams[1], *mixer), layer.mhc_post(*streams), layer.mhc_fused_post_pre(*streams, *mixer)
        passed = {row.site: row.passed for row in checking.report()}
        checking.reset()
        return passed

    found = {None: run_all(), "line": routed.line()}
    for fault, (name, faulty, _) in FAULTS.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ops, name, functools.partial(faulty, getattr(ops, name)))
            found[fault] = run_all()
    return found


def errors_of_nvidias_functions():
    """They are called as its decoder layer calls them, with the norm fused in."""
    from vllm.model_executor.kernels.mhc import mhc_post_torch, mhc_pre_torch

    from ops.integrations.vllm.v4 import mhc

    module = sys.modules[__name__]
    mhc.route(type("DeepseekV4Model", (), {"__module__": __name__})(), [])
    (streams, mixer), norm = _streams_and_mixer(), {"norm_weight": torch.rand(128).bfloat16(), "norm_eps": 1e-6}

    def pre(residual):
        post, comb, x = mhc_pre_torch(residual, *mixer)
        return residual, post, comb, torch.rms_norm(x, (128,), norm["norm_weight"], 1e-6)

    fused = module.mhc_fused_post_pre_tilelang_reuse_residual(*streams, *mixer, n_splits=1, tile_n=1, **norm)
    first = module.mhc_pre_broadcast_tilelang(streams[0], *mixer, **norm, fn_broadcast=None)
    expected = *pre(mhc_post_torch(*streams)), *pre(streams[0][:, None].repeat(1, 4, 1))
    assert [ours.shape for ours in (*fused, *first)] == [stock.shape for stock in expected]
    return [float((a - b).float().norm() / b.float().norm()) for a, b in zip((*fused, *first), expected, strict=True)]
