"""DeepSeek-V4's config.json, under the names that the released file has."""

import dataclasses
import json
import math
import reprlib
from pathlib import Path
from typing import Any

from hal import HalError

SCORINGS = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid", "softmax": "softmax"}
RATIOS = (0, 4, 128)
INDEXED_RATIO = 4
"""Layers of this ratio have overlapping windows and an indexer."""
BLOCK = 128


class CheckpointError(HalError, ValueError):
    """A checkpoint cannot be read, or is not in the released format."""


@dataclasses.dataclass(frozen=True)
class Yarn:
    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32
    beta_slow: float = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    vocab_size: int
    hidden_size: int
    compress_ratios: tuple[int, ...]
    """One for each layer: 0 for a window alone, 4 or 128."""
    num_hash_layers: int
    num_attention_heads: int
    head_dim: int
    qk_rope_head_dim: int
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    sliding_window: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    n_routed_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    scoring_func: str
    norm_topk_prob: bool
    routed_scaling_factor: float
    swiglu_limit: float
    hc_mult: int
    hc_sinkhorn_iters: int
    hc_eps: float
    rms_norm_eps: float
    max_position_embeddings: int
    rope_theta: float
    compress_rope_theta: float
    rope_scaling: Yarn | None
    expert_dtype: str | None
    """Either "fp4" or "fp8". None leaves it to the tensors."""
    eos_token_id: tuple[int, ...]

    @classmethod
    def read(cls, folder: str | Path) -> "Config":
        path = Path(folder, "config.json")
        return _parsed(_Section(read_json(path), str(path)))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error


class _Section:
    """A JSON object whose errors name the file and the key."""

    def __init__(self, values: Any, place: str) -> None:
        if not isinstance(values, dict):
            raise CheckpointError(f"{place}: expected a JSON object, got {reprlib.repr(values)}")
        self.values, self.place = values, place

    def require(self, key: str, is_right: bool, expected: str) -> Any:
        if not is_right:
            got = reprlib.repr(self.values[key]) if key in self.values else "nothing"
            raise CheckpointError(f"{self.place}: {key}: expected {expected}, got {got}")
        return self.values.get(key)

    def one_of(self, key: str, *known: Any) -> Any:
        """None among them lets the key be absent."""
        expected = " or ".join(repr(value) for value in known if value is not None) or "nothing"
        return self.require(key, self.values.get(key) in known, expected)

    def number(self, key: str, kind: Any) -> Any:
        value, may_be_zero = self.values.get(key), key in ("num_hash_layers", "swiglu_limit")
        is_right = type(value) in (int, kind) and (0 < value < 2**31 or (may_be_zero and value == 0))  # type: ignore[operator]
        return kind(self.require(key, is_right, f"a positive {'integer' if kind is int else 'number'}"))

    def numbers(self, cls: Any) -> dict[str, Any]:
        fields = (f for f in dataclasses.fields(cls) if f.default is dataclasses.MISSING or f.name in self.values)
        return {field.name: self.number(field.name, field.type) for field in fields if field.type in (int, float)}

    def section(self, key: str) -> "_Section":
        return _Section(self.require(key, key in self.values, "a JSON object"), f"{self.place}: {key}")


def _yarn(file: _Section) -> Yarn | None:
    file.one_of("rope_parameters", None)  # transformers' own form, which would otherwise pass as no scaling.
    if file.values.get("rope_scaling") is None:
        return None
    scaling = file.section("rope_scaling")
    scaling.one_of("rope_type" if "rope_type" in scaling.values else "type", "yarn")
    return Yarn(**scaling.numbers(Yarn))


def _parsed(file: _Section) -> Config:
    file.one_of("model_type", "deepseek_v4")
    quantization = file.section("quantization_config")
    quantization.one_of("quant_method", "fp8")
    quantization.one_of("fmt", "e4m3", None)
    quantization.one_of("weight_block_size", [BLOCK, BLOCK])
    for key, only in {"hidden_act": "silu", "n_shared_experts": 1, "num_key_value_heads": 1}.items():
        file.one_of(key, only, None)

    layers, ratios = file.number("num_hidden_layers", int), file.values.get("compress_ratios")
    are_ratios = isinstance(ratios, list) and len(ratios) >= layers and all(ratio in RATIOS for ratio in ratios)
    file.require("compress_ratios", are_ratios, f"one of {RATIOS} for each of the {layers} layers")
    ends = file.values.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
    file.require("eos_token_id", all(type(token) is int for token in ends), "a token or a list of them")
    config = Config(
        **file.numbers(Config),
        compress_ratios=tuple(map(int, file.values["compress_ratios"][:layers])),  # Draft layers follow the model's.
        scoring_func=file.one_of("scoring_func", *SCORINGS),
        norm_topk_prob=bool(file.one_of("norm_topk_prob", True, False)),
        rope_scaling=_yarn(file),
        expert_dtype=file.one_of("expert_dtype", "fp4", "fp8", None),
        eos_token_id=tuple(ends),
    )
    # Weights are joined and split along these, which must not cut a block of scales.
    for key in ("hidden_size", "head_dim", "q_lora_rank", "o_lora_rank", "moe_intermediate_size"):
        file.require(key, getattr(config, key) % BLOCK == 0, f"a multiple of {BLOCK}")
    file.require("o_groups", config.num_attention_heads % config.o_groups == 0, "a divisor of num_attention_heads")
    file.require(
        "num_experts_per_tok", config.num_experts_per_tok <= config.n_routed_experts, "n_routed_experts or less"
    )
    for key in ("rope_theta", "compress_rope_theta"):
        file.require(key, math.log(getattr(config, key)) > 0, "more than 1")
    return config
