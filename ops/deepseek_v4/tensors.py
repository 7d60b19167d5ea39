"""The tensors of a released checkpoint: each one's name, shape and kind."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ops.deepseek_v4.config import BLOCK, INDEXED_RATIO, Config

Kind = Literal["fp8", "fp8 scale", "fp4", "fp4 scale", "bf16", "norm", "f32", "experts"]
FP4_GROUP = 32


class Stored(NamedTuple):
    name: str
    kind: Kind
    shape: tuple[int, ...]


def _fp8(name: str, n: int, k: int) -> Iterator[Stored]:
    yield Stored(f"{name}.weight", "fp8", (n, k))
    yield Stored(f"{name}.scale", "fp8 scale", (-(-n // BLOCK), k // BLOCK))


def _fp4(name: str, n: int, k: int) -> Iterator[Stored]:
    yield Stored(f"{name}.weight", "fp4", (n, k // 2))
    yield Stored(f"{name}.scale", "fp4 scale", (n, k // FP4_GROUP))


def _mixer(config: Config, name: str, mixes: int, parts: int) -> Iterator[Stored]:
    yield Stored(f"{name}_fn", "f32", (mixes, config.hc_mult * config.hidden_size))
    yield Stored(f"{name}_scale", "f32", (parts,))
    yield Stored(f"{name}_base", "f32", (mixes,))


def compressor_width(ratio: int, head_dim: int) -> int:
    return 2 * head_dim if ratio == INDEXED_RATIO else head_dim


def _compressor(config: Config, name: str, ratio: int, head_dim: int) -> Iterator[Stored]:
    width = compressor_width(ratio, head_dim)
    for part in ("wkv", "wgate"):
        yield Stored(f"{name}.{part}.weight", "bf16", (width, config.hidden_size))
    yield Stored(f"{name}.norm.weight", "norm", (head_dim,))
    yield Stored(f"{name}.ape", "f32", (ratio, width))


def _attention(config: Config, name: str, ratio: int) -> Iterator[Stored]:
    hidden, rank, heads = config.hidden_size, config.q_lora_rank, config.num_attention_heads
    yield from _fp8(f"{name}.wq_a", rank, hidden)
    yield from _fp8(f"{name}.wkv", config.head_dim, hidden)
    yield from _fp8(f"{name}.wq_b", heads * config.head_dim, rank)
    yield from _fp8(f"{name}.wo_a", config.o_groups * config.o_lora_rank, heads * config.head_dim // config.o_groups)
    yield from _fp8(f"{name}.wo_b", hidden, config.o_groups * config.o_lora_rank)
    yield Stored(f"{name}.q_norm.weight", "norm", (rank,))
    yield Stored(f"{name}.kv_norm.weight", "norm", (config.head_dim,))
    yield Stored(f"{name}.attn_sink", "f32", (heads,))
    if ratio:
        yield from _compressor(config, f"{name}.compressor", ratio, config.head_dim)
    if ratio == INDEXED_RATIO:
        yield from _compressor(config, f"{name}.indexer.compressor", ratio, config.index_head_dim)
        yield from _fp8(f"{name}.indexer.wq_b", config.index_n_heads * config.index_head_dim, rank)
        yield Stored(f"{name}.indexer.weights_proj.weight", "bf16", (config.index_n_heads, hidden))


def _experts(config: Config, name: str, is_hashed: bool) -> Iterator[Stored]:
    hidden, width, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
    yield Stored(f"{name}.gate.weight", "bf16", (count, hidden))
    if is_hashed:
        yield Stored(f"{name}.gate.tid2eid", "experts", (config.vocab_size, config.num_experts_per_tok))
    else:
        yield Stored(f"{name}.gate.bias", "f32", (count,))
    routed = _fp4 if config.expert_dtype == "fp4" else _fp8
    for part, shape in {"w1": (width, hidden), "w3": (width, hidden), "w2": (hidden, width)}.items():
        yield from _fp8(f"{name}.shared_experts.{part}", *shape)
        for expert in range(count):
            yield from routed(f"{name}.experts.{expert}.{part}", *shape)


def of_layer(config: Config, index: int) -> Iterator[Stored]:
    name = f"layers.{index}"
    for sublayer in ("attn", "ffn"):
        yield from _mixer(config, f"{name}.hc_{sublayer}", config.hc_mult * (config.hc_mult + 2), 3)
        yield Stored(f"{name}.{sublayer}_norm.weight", "norm", (config.hidden_size,))
    yield from _attention(config, f"{name}.attn", config.compress_ratios[index])
    yield from _experts(config, f"{name}.ffn", index < config.num_hash_layers)


def of_ends(config: Config) -> Iterator[Stored]:
    for name in ("embed", "head"):
        yield Stored(f"{name}.weight", "bf16", (config.vocab_size, config.hidden_size))
    yield Stored("norm.weight", "norm", (config.hidden_size,))
    yield from _mixer(config, "hc_head", config.hc_mult, 1)


def parts(config: Config) -> list[Iterator[Stored]]:
    return [of_ends(config), *(of_layer(config, index) for index in range(len(config.compress_ratios)))]
