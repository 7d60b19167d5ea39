"""The sizes of published models, under the keys of their config.json."""

from ops.deepseek_v4.random_checkpoint import FLASH

BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}


def _model(name, **settings):
    return {"architectures": [f"{name}ForCausalLM"], "torch_dtype": "bfloat16", "hidden_act": "silu", **settings}


def _grouped(hidden, heads, kv_heads, width):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 32768}
    return {"hidden_size": hidden, "intermediate_size": width, **sizes}


LLAMA_3_8B = _model("Llama", **_grouped(4096, 32, 8, 14336))
QWEN2_7B = _model("Qwen2", **_grouped(3584, 28, 4, 18944), sliding_window=131072, use_sliding_window=False)
QWEN3_32B = _model("Qwen3", **_grouped(5120, 64, 8, 25600), head_dim=128)
QWEN2_MOE = _model("Qwen2Moe", **_grouped(2048, 16, 16, 5632), num_experts=60, num_experts_per_tok=4)
QWEN2_MOE |= {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632, "norm_topk_prob": False}
QWEN3_MOE = _model("Qwen3Moe", **_grouped(2048, 32, 4, 6144), head_dim=128, num_experts=128, num_experts_per_tok=8)
QWEN3_MOE |= {"moe_intermediate_size": 768, "norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}

V3 = _model("DeepseekV3", **_grouped(7168, 128, 128, 18432), **BLOCK_FP8) | {
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
    **{"n_group": 8, "topk_group": 4, "scoring_func": "sigmoid", "routed_scaling_factor": 2.5},
    **{"norm_topk_prob": True, "first_k_dense_replace": 3, "max_position_embeddings": 163840},
}
V32 = V3 | _model("DeepseekV32", index_n_heads=64, index_head_dim=128, index_topk=2048)
GLM_5 = V32 | _model("GlmMoeDsa", **_grouped(6144, 64, 64, 12288), index_n_heads=32, indexer_rope_interleave=True)
GLM_5 |= {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "n_group": 1, "topk_group": 1}

V4 = FLASH | {"compress_ratios": [0, 0, 4, 128], "num_hash_layers": 3}
_V41_TEXT = {key: value for key, value in FLASH.items() if key not in ("quantization_config", "expert_dtype")} | {
    **{"model_type": "deepseek_v41_text", "hidden_size": 5120, "q_lora_rank": 1280, "compress_ratios": [0, 2, 1]},
    **{"n_routed_experts": 384, "moe_intermediate_size": 2304, "index_n_heads": 32, "dspark_markov_rank": 256},
}
V41 = {
    "architectures": ["DeepseekV41ForCausalLM"],
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32], "expert_dtype": "fp4"},
    "text_config": _V41_TEXT,
    "vision_config": {"hidden_size": 1024, "num_attention_heads": 16},
}

PUBLISHED = [LLAMA_3_8B, QWEN2_7B, QWEN3_32B, QWEN2_MOE, QWEN3_MOE, V3, V32, GLM_5, V4, V41]
