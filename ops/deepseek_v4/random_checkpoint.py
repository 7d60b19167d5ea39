"""Random weights in the released format, for trying the model out, tests and benchmarks."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ops.deepseek_v4 import tensors
from ops.deepseek_v4.checkpoint import INDEX
from ops.deepseek_v4.config import BLOCK, CheckpointError, Config

FLASH: dict[str, Any] = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
    },
    "expert_dtype": "fp4",
    "vocab_size": 129280,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "hidden_size": 4096,
    "rms_norm_eps": 1e-6,
    "num_hash_layers": 0,
    "num_nextn_predict_layers": 0,
    **{"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6},
    **{"num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64},
    **{"q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128},
    **{"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512},
    **{"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 6, "moe_intermediate_size": 2048},
    **{"scoring_func": "sqrtsoftplus", "norm_topk_prob": True, "routed_scaling_factor": 1.5, "topk_method": "noaux_tc"},
    **{"hidden_act": "silu", "swiglu_limit": 10.0},
    **{"max_position_embeddings": 2**20, "rope_theta": 10000, "compress_rope_theta": 160000},
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}
_TINY = {
    **{"vocab_size": 1024, "hidden_size": 512, "num_attention_heads": 8, "q_lora_rank": 128, "o_groups": 2},
    **{"o_lora_rank": 128, "index_n_heads": 16, "n_routed_experts": 8, "moe_intermediate_size": 256},
    "num_hash_layers": 1,
}
_FP8_SPREAD, _FP4_SPREAD = 16.0, 3.0  # About the standard deviation of the stored values.


def _drawn(stored: tensors.Stored, config: Config, generator: torch.Generator) -> Tensor:
    """A product keeps about the size of its input."""
    name, kind, shape = stored
    here: dict[str, Any] = {"generator": generator, "device": generator.device}
    if kind == "fp4":
        return torch.randint(-128, 128, shape, dtype=torch.int8, **here)
    if kind == "experts":
        return torch.rand(shape[0], config.n_routed_experts, **here).topk(shape[1]).indices
    if kind in ("fp8 scale", "fp4 scale"):
        group, spread = (BLOCK, _FP8_SPREAD) if kind == "fp8 scale" else (tensors.FP4_GROUP, _FP4_SPREAD)
        exponent = 127 + round(math.log2((shape[1] * group) ** -0.5 / spread))
        scales = torch.randint(exponent - 1, exponent + 1, shape, dtype=torch.uint8, **here).view(torch.float8_e8m0fnu)
        return scales if config.expert_dtype == "fp4" else scales.float()  # As Flash-Base has them.
    normal = torch.randn(shape, **here)
    if kind == "fp8":
        return (normal * _FP8_SPREAD).to(torch.float8_e4m3fn)
    if kind == "norm" or name.endswith("_scale"):
        normal = 1 + 0.1 * normal
    elif name.endswith("bias"):
        normal *= 0.02
    elif name.endswith((".weight", "_fn")) and name != "embed.weight":
        normal *= shape[1] ** -0.5
    return normal if kind == "f32" else normal.bfloat16()


def write_random_checkpoint(
    folder: str | Path,
    ratios: Sequence[int] = (0, 4, 128),
    *,
    tiny: bool = True,
    seed: int = 0,
    device: torch.device | str = "cpu",
    **settings: Any,
) -> Path:
    """A layer for each ratio: 6 MB if `tiny`, else 3.6 GB at Flash's widths. `settings` replace config.json's keys."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise CheckpointError(f"{folder} is not empty, and a checkpoint there would be overwritten")
    values = FLASH | (_TINY if tiny else {}) | {"num_hidden_layers": len(ratios), "compress_ratios": list(ratios)}
    (folder / "config.json").write_text(json.dumps(values | settings, indent=1))
    config, generator = Config.read(folder), torch.Generator(device).manual_seed(seed)
    files: dict[str, str] = {}
    for number, part in enumerate(tensors.parts(config)):
        drawn = {stored.name: _drawn(stored, config, generator).cpu() for stored in part}
        save_file(drawn, folder / f"model-{number:05}.safetensors", metadata={"format": "pt"})
        files |= dict.fromkeys(drawn, f"model-{number:05}.safetensors")
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
