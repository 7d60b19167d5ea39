"""A DeepSeek-V3.2 layer and a GLM-5 layer from ops, against transformers' own.

Each sublayer gets transformers' inputs, since a top-k that falls otherwise at a near-tie would hide what follows it.
"""

import pytest
import torch
import transformers
from torch.nn.functional import linear

import ops
from hal.backend.comparison import relative_error

TOKENS, PREFILLED, PAGE_SIZE, TOP_K = 80, 77, 64, 24
SIZES = {"vocab_size": 64, "hidden_size": 128, "moe_intermediate_size": 32, "q_lora_rank": 96}
SIZES |= {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_attention_heads": 4, "num_key_value_heads": 4}
SIZES |= {"n_routed_experts": 16, "num_experts_per_tok": 4, "index_topk": TOP_K, "initializer_range": 0.1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
MODELS = {
    "deepseek_v32": {"n_group": 4, "topk_group": 2, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm_moe_dsa": {},
}

pytestmark = pytest.mark.xdist_group("v3.2 against transformers")


class Layer:
    """transformers' layer after one forward pass, and its sublayers again from ops."""

    def __init__(self, model_type, device):
        torch.manual_seed(0)
        self.config = transformers.AutoConfig.for_model(model_type, **SIZES, **MODELS[model_type])
        model = transformers.AutoModel.from_config(self.config, attn_implementation="eager").to(device)
        self.theirs, self.seen = model.layers[0], {}
        for name, values in self.theirs.state_dict().items():
            values += 0.2 * torch.randn_like(values) * ("norm" in name or "bias" in name)
        for name, module in self.theirs.named_modules():
            module.register_forward_hook(lambda _, args, result, name=name: self.seen.update({name: (args, result)}))
        hidden = torch.randn(1, TOKENS, self.config.hidden_size, device=device)
        model(inputs_embeds=hidden, use_cache=False)

        self.positions = torch.arange(TOKENS, dtype=torch.int32, device=device)
        self.cos_sin = torch.cat([part[0, :, :32] for part in model.rotary_emb(hidden, self.positions[None])], 1)
        self.page_table = torch.tensor([[2, 0]], dtype=torch.int32, device=device).repeat(TOKENS, 1)
        self.slots = self.page_table[0, self.positions // PAGE_SIZE] * PAGE_SIZE + self.positions % PAGE_SIZE

    def input_of(self, name):
        return self.seen[name][0][0][0]

    def result_of(self, name):
        result = self.seen[name][1]
        return (result[0] if isinstance(result, tuple) else result)[0]

    def normed(self, module, x):
        return ops.rms_norm(x, module.weight, eps=module.variance_epsilon)

    def rotated(self, x, **layout):
        return ops.rope(x, self.positions, self.cos_sin, **layout)

    def new_cache(self, width, dtype):
        unwritten = 0xFF if dtype == torch.uint8 else torch.nan
        return self.slots.new_full((3, PAGE_SIZE, width), unwritten, dtype=dtype)

    def chosen(self, x, q_latent, interleaved):
        indexer, lengths = self.theirs.self_attn.indexer, self.positions + 1
        keys = self.rotated(indexer.k_norm(indexer.wk(x))[:, None], interleaved=interleaved)
        cache = self.new_cache(132, torch.uint8)
        ops.indexer_cache_write(*ops.quant_fp8(keys[:, 0]), cache, self.slots)
        q = self.rotated(indexer.wq_b(q_latent).unflatten(1, (-1, 128)), interleaved=interleaved)
        q, scales = ops.quant_fp8(q)
        weights = indexer.weights_proj(x) * scales[..., 0] * (128 * indexer.n_heads) ** -0.5
        scores = ops.indexer_logits(q, weights, cache, self.page_table, lengths)
        return ops.topk_transform(scores, lengths, self.page_table, k=TOP_K, page_size=PAGE_SIZE)

    def attended(self, x, lists, dtype, packed):
        """In the latent space: the keys' projection moves into q, and the values' comes after the softmax."""
        attention = self.theirs.self_attn
        widths = [attention.qk_nope_head_dim, attention.v_head_dim]
        to_keys, to_values = attention.kv_b_proj.weight.unflatten(0, (-1, sum(widths))).split(widths, 1)
        q = attention.q_b_proj(self.normed(attention.q_a_layernorm, attention.q_a_proj(x)))
        q, q_rotary = q.unflatten(1, (len(to_keys), -1)).split([widths[0], 64], 2)
        latent, k_rotary = attention.kv_a_proj_with_mqa(x).split([512, 64], 1)
        q = torch.cat([torch.einsum("mhn,hnc->mhc", q, to_keys), q_rotary], 2)
        kv = torch.cat([self.normed(attention.kv_a_layernorm, latent), k_rotary], 1)[:, None]
        q, kv = (self.rotated(rows.to(dtype), interleaved=True, offset=512) for rows in (q, kv))

        cache, results = self.new_cache(656, torch.uint8) if packed else self.new_cache(576, dtype), []
        for step in [slice(PREFILLED), *(slice(token, token + 1) for token in range(PREFILLED, TOKENS))]:
            ops.sparse_cache_write(kv[step, 0], cache, self.slots[step])
            results += [ops.sparse_mla_decode(q[step], cache, lists[step], softmax_scale=attention.scaling, v_dim=512)]
        return attention.o_proj(torch.einsum("mhc,hvc->mhv", torch.cat(results).float(), to_values).flatten(1))

    def routed(self, x):
        gate, config = self.theirs.mlp.gate, self.config
        choice = {"k": config.num_experts_per_tok, "groups": config.n_group, "top_groups": config.topk_group}
        weighting = {"scoring": "sigmoid", "normalize": config.norm_topk_prob, "scale": config.routed_scaling_factor}
        return ops.moe_route(linear(x, gate.weight), bias=gate.e_score_correction_bias, **choice, **weighting)


@pytest.fixture(scope="module", params=MODELS)
def layer(request):
    with torch.no_grad():
        return Layer(request.param, "cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_the_norms(layer):
    theirs, residual = layer.theirs, layer.input_of("input_layernorm")
    assert relative_error(layer.normed(theirs.input_layernorm, residual), layer.result_of("input_layernorm")) < 1e-5
    norm = theirs.post_attention_layernorm
    normed, _ = ops.add_rms_norm(layer.result_of("self_attn"), residual, norm.weight, eps=norm.variance_epsilon)
    assert relative_error(normed, layer.result_of("post_attention_layernorm")) < 1e-5


def test_the_indexer_chooses_the_same_tokens_but_for_fp8s_near_ties(layer):
    inputs = layer.result_of("input_layernorm"), layer.result_of("self_attn.q_a_layernorm")
    theirs, is_glm = layer.result_of("self_attn.indexer"), layer.config.model_type == "glm_moe_dsa"

    def agreement(chosen):
        return (chosen.positions[TOP_K:, :, None] == theirs[TOP_K:, None]).any(2).float().mean()

    chosen = layer.chosen(*inputs, interleaved=is_glm)
    assert agreement(chosen) > 0.97
    assert agreement(layer.chosen(*inputs, interleaved=not is_glm)) < 0.85, "the other model's RoPE would pass too"
    assert sorted(chosen.positions[3].tolist()) == [-1] * (TOP_K - 4) + [0, 1, 2, 3]
    assert torch.equal(chosen.slots, layer.slots[chosen.positions].where(chosen.positions >= 0, -1))


@pytest.mark.parametrize(
    ("dtype", "packed", "bound"),
    [(torch.float32, False, 1e-4), (torch.bfloat16, False, 0.02), (torch.bfloat16, True, 0.08)],
)
def test_attention_over_their_choice_in_a_prefill_and_then_token_by_token(layer, dtype, packed, bound):
    theirs = layer.result_of("self_attn.indexer")
    lists = layer.slots[theirs].where(theirs <= layer.positions[:, None], -1)
    ours, expected = (
        layer.attended(layer.result_of("input_layernorm"), lists, dtype, packed),
        layer.result_of("self_attn"),
    )
    for rows in (slice(PREFILLED), slice(PREFILLED, None)):
        assert relative_error(ours[rows], expected[rows]) < bound


def test_the_router(layer):
    weights, ids = layer.routed(layer.input_of("mlp"))
    _, (logits, their_weights, their_ids) = layer.seen["mlp.gate"]
    ours, theirs = (
        torch.zeros_like(logits).scatter(1, i.long(), w) for i, w in [(ids, weights), (their_ids, their_weights)]
    )
    torch.testing.assert_close(ours, theirs)


def test_the_experts(layer):
    x, (_, (_, weights, ids)) = layer.input_of("mlp"), layer.seen["mlp.gate"]
    experts, shared = layer.theirs.mlp.experts, layer.theirs.mlp.shared_experts
    addend = shared.down_proj(ops.swiglu(torch.cat([shared.gate_proj(x), shared.up_proj(x)], 1)))
    ours = ops.fused_moe(x, experts.gate_up_proj, experts.down_proj, weights, ids, addend=addend)
    assert relative_error(ours, layer.result_of("mlp")) < 1e-4
