"""A call of each routed site, through SGLang's own classes and functions. Import it once the plugin is loaded.

Each returns the call, and where SGLang's kernel needs a GPU, also the same result from SGLang's portable code.
"""

import functools
from types import SimpleNamespace

import torch
from sglang.kernels.ops.activation import silu_and_mul_clamp as clamp
from sglang.kernels.ops.activation.silu_and_mul_clamp_hip import silu_and_mul_clamp_triton
from sglang.kernels.ops.attention import dsv4
from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
from sglang.kernels.ops.gemm import tiny_gemm
from sglang.kernels.ops.kvcache.triton_store_cache import triton_fused_store_cache
from sglang.kernels.ops.layernorm import mhc
from sglang.kernels.ops.speculative.dspark.dspark_draft_model import MarkovGreedyStep
from sglang.srt.hf_transformers.common import _CONFIG_REGISTRY
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.attention.dsv4 import compressor, indexer
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.fp8_utils import block_quant_dequant
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import deepseek_v4, deepseek_v4_nextn
from sglang.srt.models.deepseek_v4_boundary import HcRead, HcUpdate, ReadState

from ops.attention.cache import gathered

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HAS_GPU = DEVICE.type == "cuda"
H = 4096 if HAS_GPU else 256
EPS = 1e-6


def normal(*shape, dtype=torch.bfloat16, std=1.0):
    return (torch.randn(shape, device=DEVICE) * std).to(dtype)


def randomised(module):
    for name, parameter in module.named_parameters():
        parameter.data = normal(*parameter.shape, dtype=parameter.dtype, std=H**-0.5 if name.endswith("_fn") else 1)
    return module


def norm_layer(width=H, **options):
    return randomised(RMSNorm(width, eps=EPS, weight_dtype=torch.bfloat16, **options))


class Layer(deepseek_v4.DeepseekV4DecoderLayerBase):
    def _build_self_attn(self, **_):
        return None  # SGLang cannot build V4's attention on a CPU.


@functools.cache
def layer():
    config = _CONFIG_REGISTRY["deepseek_v4"](
        architectures=["DeepseekV4ForCausalLM"],
        hidden_size=H,
        n_routed_experts=8,
        moe_intermediate_size=128,
        num_experts_per_tok=6,
        num_hash_layers=0,
        topk_method="noaux_tc",
        scoring_func="sqrtsoftplus",
        hc_mult=4,
        hc_eps=EPS,
        hc_sinkhorn_iters=20,
        rms_norm_eps=EPS,
    )
    with set_default_torch_dtype(torch.bfloat16), DEVICE:
        return randomised(Layer(config, 0))


def mixing():
    return layer().hc_ffn_fn, layer().hc_ffn_scale, layer().hc_ffn_base


def sublayer_output(M):
    """x, residual, post and comb."""
    return normal(M, H), normal(M, 4, H), normal(M, 4, dtype=torch.float32), normal(M, 4, 4, dtype=torch.float32)


def portable_pre(residual, norm):
    post, comb, y = mhc._mhc_pre_torch(residual, *mixing(), EPS, EPS, EPS, 2.0, 20)
    return post, comb, norm.forward_native(y)


def portable_post_pre(x, residual, post, comb, norm):
    streams = mhc._mhc_post_torch(x, residual, post[..., None], comb)
    return streams, *portable_pre(streams, norm)


def layer_hc_pre(M):
    residual = normal(M, 4, H)
    return lambda: layer().hc_pre(residual, *mixing(), norm=layer().post_attention_layernorm), None


def layer_hc_post(M):
    return functools.partial(layer().hc_post, *sublayer_output(M)), None


def layer_boundary(M):
    """The way from attention to the experts in NVIDIA's layer."""
    (x, *state), norm = sublayer_output(M), layer().post_attention_layernorm
    layer().use_fused_mhc_post_pre = True

    def call():
        read = HcRead(layer(), attention=False).bind(None, None)
        y, after = read.update_and_read(HcUpdate(layer(), attention=True), x, ReadState(*state), norm)
        return after.streams, after.post[..., None], after.comb, y

    return call, lambda: portable_post_pre(x, *state, norm)


def kernel_mhc_pre(M):
    residual, norm = normal(M, 4, H), norm_layer()
    return (
        lambda: mhc.mhc_pre(residual, *mixing(), EPS, EPS, EPS, 2.0, 20, norm_weight=norm.weight, norm_eps=EPS),
        lambda: portable_pre(residual, norm),
    )


def kernel_mhc_post(M):
    x, residual, post, comb = sublayer_output(M)
    given = x, residual, post[..., None], comb
    return lambda: mhc.mhc_post(*given), lambda: mhc._mhc_post_torch(*given)


def kernel_mhc_post_pre(M):
    given, norm = sublayer_output(M), norm_layer()
    options = {"norm_weight": norm.weight, "norm_eps": EPS}
    return (
        lambda: deepseek_v4.get_mhc_ops().mhc_fused_post_pre(*given, *mixing(), EPS, EPS, EPS, 2.0, 20, **options),
        lambda: portable_post_pre(*given, norm),
    )


def head_arguments(M):
    weights = (normal(*shape, dtype=torch.float32) for shape in ((4, 4 * H), (1,), (4,)))
    return normal(M, 4, H), next(weights) * H**-0.5, *weights


def model_head(M):
    model, given = SimpleNamespace(norm_eps=EPS, hc_eps=EPS), head_arguments(M)
    return lambda: deepseek_v4.DeepseekV4Model.hc_head(model, *given), None


def dspark_head(M):
    return functools.partial(deepseek_v4.hc_head_torch, *head_arguments(M), norm_eps=EPS, hc_eps=EPS), None


def mtp_head(M):
    model, given = SimpleNamespace(rms_norm_eps=EPS, hc_eps=EPS), head_arguments(M)
    return lambda: deepseek_v4_nextn.DeepseekV4ModelNextN.hc_head(model, *given), None


def topk_by(function, M, *, has_positions=True, has_ties=False):
    """Lengths on both sides of k. The results are sorted, since their order is free."""
    scores = normal(M, 2048, dtype=torch.float32)
    scores = scores.round() if has_ties else scores
    lengths = torch.linspace(2048, 3, M, device=DEVICE).int()
    table = torch.randperm(M * 32, device=DEVICE).int().view(M, 32)

    def run(function):
        slots, positions = (torch.full((M, 512), 7, dtype=torch.int32, device=DEVICE) for _ in range(2))
        function(scores, lengths, table, slots, 64, positions if has_positions else None)
        return slots.sort().values, positions.sort().values

    return lambda: run(function), lambda: run(indexer._topk_transform_vectorized)


def topk_v1(M):
    return topk_by(indexer.topk_transform_paged, M)


def topk_v2(M):
    def planned(scores, lengths, table, slots, page_size, positions):
        plan = indexer.plan_topk_v2(lengths) if HAS_GPU else None
        indexer.topk_transform_paged_v2(scores, lengths, table, slots, page_size, plan, positions)

    return topk_by(planned, M, has_positions=False)


def topk_torch(M):
    return topk_by(indexer.topk_transform_pytorch_vectorized, M, has_positions=False)[0], None


def topk_with_ties(M):
    return topk_by(indexer.topk_transform_pytorch_vectorized, M, has_ties=True)[0], None


def compressor_gemm(M):
    owner, x = SimpleNamespace(wkv_gate=SimpleNamespace(weight=normal(1024, H))), normal(M, H)
    return lambda: compressor.Compressor._compute_wkv_gate(owner, x), None


def router_gemm(M):
    x, weight = normal(min(M, 8), H), normal(256, H)
    return lambda: tiny_gemm.tiny_gemm_bf16(x, weight, out_dtype=torch.float32), lambda: x.float() @ weight.float().T


def fp8_linear(M):
    config = Fp8Config(is_checkpoint_fp8_serialized=True, activation_scheme="dynamic", weight_block_size=[128, 128])
    with DEVICE:
        linear = ReplicatedLinear(H, 384, bias=True, params_dtype=torch.bfloat16, quant_config=config)
    randomised(linear).weight_scale_inv.data.abs_().div_(H**0.5)
    linear.quant_method.process_weights_after_loading(linear)
    x, weight = normal(M, H), block_quant_dequant(linear.weight, linear.weight_scale_inv, [128, 128], torch.float32)
    return lambda: linear(x)[0], lambda: x.float() @ weight.T + linear.bias


def markov_by(function, M):
    given = {"base_logits": normal(M, 1000), "prev_embeds": normal(M, 64), "w2_weight": normal(1000, 64)}
    return functools.partial(function, **given), None


def markov_triton(M):
    return markov_by(MarkovGreedyStep.triton, M)


def markov_torch(M):
    return markov_by(MarkovGreedyStep.torch, M)


def norm(M):
    return functools.partial(norm_layer(), normal(M, 2, H)), None


def add_norm(M):
    return functools.partial(norm_layer(), normal(M, H), normal(M, H), post_residual_addition=normal(M, H)), None


def activation(M):
    return functools.partial(SiluAndMul(), normal(M, 2 * H)), None


def clamped_activation(M):
    x, out = normal(M, 2 * H, std=8), normal(M, H)
    return lambda: clamp.silu_and_mul_clamp(x, out, 10.0) or out, lambda: silu_and_mul_clamp_triton(x, 10.0)


def cache_write(M):
    keys, slots = normal(M, 512), torch.randperm(M * 64, device=DEVICE)[:M]
    keys = keys if HAS_GPU else keys.to(torch.float8_e4m3fn).to(keys.dtype)  # The interpreter misrounds to fp8.

    def run(store):
        cache = torch.zeros(M, KVLayout.V4.page_bytes(64), dtype=torch.uint8, device=DEVICE)
        store(keys, cache, slots, page_size=64, type="flashmla")
        return gathered(cache[:, : 64 * 584].unflatten(1, (64, 584)), slots, torch.float32)

    return lambda: run(dsv4.fused_store_cache), lambda: run(triton_fused_store_cache)
