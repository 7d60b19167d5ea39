"""Builds the model from a checkpoint: joins the weights that share an input, takes a rank's share, and packs."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

import hal
from hal.op.arguments import Arguments as Check
from hal.platforms.devices import synchronize
from ops.deepseek_v4.checkpoint import Checkpoint
from ops.deepseek_v4.config import BLOCK, INDEXED_RATIO, Config
from ops.deepseek_v4.layer import Arguments, Attention, Compressor, Experts, Layer
from ops.deepseek_v4.model import Model
from ops.deepseek_v4.rotary import rotary_table

Part = tuple[str, int | None]
"""A weight's name, and the dimension along which the ranks split it."""
WHOLE, BY_OUTPUT, BY_INPUT = None, 0, 1


class Source(Protocol):
    """Tensors under the names of the released checkpoint."""

    config: Config

    def __getitem__(self, name: str) -> Tensor: ...


class Loader:
    def __init__(
        self, checkpoint: Source, device: torch.device, rank: int, ranks: int, rows: Sequence[int], fp8: bool
    ) -> None:
        self.checkpoint, self.config, self.device = checkpoint, checkpoint.config, device
        self.rank, self.ranks, self.rows, self.options = rank, ranks, rows, {"fp8_activations": fp8}

    def read(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        return self.checkpoint[name].to(self.device, dtype, copy=True)

    def joined(self, parts: Sequence[Part], suffix: str, dtype: torch.dtype | None = None) -> Tensor:
        """This rank's share of each, end to end. They go from the file to their place, so nothing is held twice."""

        def share(name: str, dim: int | None) -> Tensor:
            tensor = self.checkpoint[name + suffix]
            tensor = tensor.view(torch.uint8) if tensor.dtype == torch.int8 else tensor
            return (tensor if dim is None else tensor.chunk(self.ranks, dim)[self.rank]).to(dtype or tensor.dtype)

        pieces = [share(*part) for part in parts]
        lengths = [len(piece) for piece in pieces]
        whole = pieces[0].new_empty(sum(lengths), *pieces[0].shape[1:], device=self.device)
        for place, piece in zip(whole.split(lengths), pieces, strict=True):
            place.view(torch.uint8).copy_(piece.view(torch.uint8))
        return whole

    def no_rows(self, *widths: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(0, *widths, dtype=dtype, device=self.device)

    def packed(self, op: str, inputs: dict[str, Tensor], **arguments: Any) -> Arguments:
        return arguments | hal.pack(op, self.rows, **inputs, **arguments) if self.rows else arguments

    def fp8(self, *parts: Part) -> dict[str, Any]:
        """Block scales are a 16384th of their weight, and every kernel takes them as f32."""
        scale = self.joined(parts, ".scale", torch.float32)
        return {"weight": self.joined(parts, ".weight"), "scale": scale, "constant_weight": True, **self.options}

    def linear(self, *parts: Part, **options: Any) -> Arguments:
        weights = self.fp8(*parts)
        x = self.no_rows(weights["weight"].shape[1] * (2 if options.get("swiglu") else 1))
        return self.packed("linear_fp8", {"x": x}, **weights, **options)

    def bf16(self, *names: str) -> Arguments:
        weight = self.joined([(name, WHOLE) for name in names], ".weight")
        return self.packed("gemm_bf16_fp32", {"a": self.no_rows(weight.shape[1])}, b=weight)

    def mixer(self, name: str, norm: str | None = None) -> Arguments:
        parts = {"weight": "fn", "scale": "scale", "base": "base"}
        mixer: dict[str, Any] = {key: self.read(f"{name}_{part}", torch.float32) for key, part in parts.items()}
        mixer |= {"rms_eps": self.config.rms_norm_eps, "hc_eps": self.config.hc_eps}
        if norm:
            mixer |= {"sinkhorn_iters": self.config.hc_sinkhorn_iters, "norm_weight": self.read(f"{norm}.weight")}
        return mixer

    def attention(self, name: str, ratio: int, cos_sin: Tensor) -> Attention:
        config, is_indexed = self.config, ratio == INDEXED_RATIO
        paths = {"compressor": f"{name}.compressor"} if ratio else {}
        paths |= {"indexer": f"{name}.indexer.compressor"} if is_indexed else {}
        projections = [f"{path}.{part}" for path in paths.values() for part in ("wkv", "wgate")]
        projections += [f"{name}.indexer.weights_proj"] * is_indexed
        queries: list[Part] = [(f"{name}.wq_b", BY_OUTPUT), *[(f"{name}.indexer.wq_b", WHOLE)] * is_indexed]
        sinks, wo_a = (
            self.joined([(f"{name}.attn_sink", BY_OUTPUT)], "", torch.float32),
            self.fp8((f"{name}.wo_a", BY_OUTPUT)),
        )
        wo_a |= {key: wo_a[key].unflatten(0, (config.o_groups // self.ranks, -1)) for key in ("weight", "scale")}
        o, positions = self.no_rows(len(sinks), config.head_dim), self.no_rows(dtype=torch.int32)
        compressors = {
            key: Compressor(self.read(f"{path}.ape", torch.float32), self.read(f"{path}.norm.weight"))
            for key, path in paths.items()
        }
        return Attention(
            config=config,
            cos_sin=cos_sin,
            down=self.linear((f"{name}.wq_a", WHOLE), (f"{name}.wkv", WHOLE)),
            up=self.linear(*queries, norm_weight=self.read(f"{name}.q_norm.weight"), eps=config.rms_norm_eps),
            kv_norm=self.read(f"{name}.kv_norm.weight"),
            sinks=sinks,
            wo_a=self.packed("output_projection", {"o": o, "positions": positions, "cos_sin": cos_sin}, **wo_a),
            wo_b=self.linear((f"{name}.wo_b", BY_INPUT)),
            projection=self.bf16(*projections) if ratio else None,
            compressor=compressors.get("compressor"),
            indexer=compressors.get("indexer"),
        )

    def experts(self, name: str, is_hashed: bool) -> Experts:
        config, count, shared = self.config, self.config.n_routed_experts, f"{name}.shared_experts"
        limit, scale_dtype = config.swiglu_limit or None, None if config.expert_dtype == "fp4" else torch.float32
        weights = {}
        for key, names, dim in (("w13", ("w1", "w3"), BY_OUTPUT), ("w2", ("w2",), BY_INPUT)):
            parts = [(f"{name}.experts.{expert}.{part}", dim) for expert in range(count) for part in names]
            weights[key] = self.joined(parts, ".weight").unflatten(0, (count, -1))
            weights[f"{key}_scale"] = self.joined(parts, ".scale", scale_dtype).unflatten(0, (count, -1))
        ids = self.no_rows(config.num_experts_per_tok, dtype=torch.int32)
        x = self.no_rows(config.hidden_size)
        inputs = {"x": x, "weights": ids.float(), "ids": ids, "addend": x}
        return Experts(
            config=config,
            router=self.bf16(f"{name}.gate"),
            bias=None if is_hashed else self.read(f"{name}.gate.bias", torch.float32),
            table=self.read(f"{name}.gate.tid2eid", torch.int32) if is_hashed else None,
            shared_up=self.linear((f"{shared}.w1", BY_OUTPUT), (f"{shared}.w3", BY_OUTPUT)),
            shared_down=self.linear((f"{shared}.w2", BY_INPUT), swiglu=True, limit=limit),
            routed=self.packed("fused_moe", inputs, **weights, limit=limit, **self.options),
        )


def load(
    folder: str | Path,
    device: torch.device | str = "cpu",
    *,
    max_length: int = 8192,
    rows: Sequence[int] = (),
    fp8_activations: bool = True,
    rank: int = 0,
    ranks: int = 1,
    all_reduce: Callable[[Tensor], Tensor] | None = None,
) -> Model:
    """The model of a released checkpoint, or one rank's share of its heads and of each expert's width.

    With `rows`, the row counts that will be served, the weights are packed for them. Without `all_reduce`, a share's
    sublayers give partial sums.
    """
    checkpoint, check = Checkpoint(folder), Check("load")
    config = checkpoint.config
    check.integer("ranks", ranks, 1, config.o_groups)
    check.integer("rank", rank, 0, ranks - 1)
    check.integer("max_length", max_length, 1, config.max_position_embeddings)
    if config.o_groups % ranks or config.moe_intermediate_size // BLOCK % ranks:
        divided = f"{config.o_groups} output groups and an expert's {config.moe_intermediate_size // BLOCK} blocks"
        check.fail("ranks", f"a divisor of the {divided}", str(ranks))
    loader = Loader(checkpoint, torch.device(device), rank, ranks, rows, fp8_activations)
    table = functools.cache(lambda is_compressed: rotary_table(config, is_compressed, max_length).to(device))
    layers = [
        Layer(
            attention_mixer=loader.mixer(f"layers.{index}.hc_attn", f"layers.{index}.attn_norm"),
            attention=loader.attention(f"layers.{index}.attn", ratio, table(ratio > 0)),
            experts_mixer=loader.mixer(f"layers.{index}.hc_ffn", f"layers.{index}.ffn_norm"),
            experts=loader.experts(f"layers.{index}.ffn", index < config.num_hash_layers),
            all_reduce=all_reduce,
        )
        for index, ratio in enumerate(config.compress_ratios)
    ]
    synchronize(loader.device)  # As `constant_weight` promises.
    return Model(
        config=config,
        max_length=max_length,
        embedding=loader.read("embed.weight"),
        layers=layers,
        head_mixer=loader.mixer("hc_head"),
        norm=loader.read("norm.weight"),
        head=loader.bf16("head"),
    )
