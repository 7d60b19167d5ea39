"""Decoding with a few random layers of DeepSeek-V4 Flash in bf16: stock transformers against `accelerate`.

Both share their weights, start from one prefilled cache and are fed the same tokens. Times are wall-clock, host
included, without CUDA graphs. At full width each layer takes 13 GB.
"""

import argparse
import copy
import itertools
import statistics
import time
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RotaryEmbedding

from ops.integrations.transformers import accelerate

ROUTED = "accelerated"
# As `from_pretrained` loads them. It keeps the norms in fp32 too, but then the stock model cannot run in bf16.
KEPT_IN_FP32 = ("_hc.", "hc_head.", "sinks", "position_bias", "e_score_correction_bias")
NARROWED = ("vocab_size", "hidden_size", "moe_intermediate_size", "n_routed_experts", "q_lora_rank", "o_lora_rank")


def flash_config(layers: int, narrow: int) -> Any:
    """The config's defaults are Flash's sizes."""
    compressed = itertools.cycle(["compressed_sparse_attention", "heavily_compressed_attention"])
    flash = transformers.DeepseekV4Config()
    sizes: dict[str, Any] = {name: getattr(flash, name) // narrow for name in NARROWED}
    return transformers.DeepseekV4Config(
        num_hidden_layers=layers,
        layer_types=["sliding_attention", *itertools.islice(compressed, layers - 1)],
        mlp_layer_types=["hash_moe", *["moe"] * (layers - 1)],
        num_attention_heads=max(flash.num_attention_heads // narrow, flash.o_groups),
        **sizes,
    )


def random_model(config: Any, device: torch.device) -> Any:
    with torch.device("meta"):
        model = transformers.DeepseekV4ForCausalLM(config)
    weights = {}
    for name, planned in model.state_dict().items():
        if name.endswith("tid2eid"):
            weights[name] = torch.rand(len(planned), config.n_routed_experts, device=device).topk(planned.shape[1])[1]
            continue
        dtype = torch.float32 if any(part in name for part in KEPT_IN_FP32) else torch.bfloat16
        weight = weights[name] = torch.empty(planned.shape, dtype=dtype, device=device)
        if name.endswith(("norm.weight", "scale")):
            weight.normal_(1, 0.1)
        elif name.endswith(("base", "sinks", "position_bias", "embed_tokens.weight")):
            weight.normal_()
        else:
            weight.normal_(0, planned.shape[-1] ** -0.5)
    model.load_state_dict(weights, assign=True)
    for module in list(model.modules()):
        if hasattr(module, "rotary_emb"):  # Its buffers are in no state dict.
            module.rotary_emb = DeepseekV4RotaryEmbedding(config).to(device)
    return model.eval()


def twin(model: Any) -> Any:
    """A second model on the same weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def replicated(cache: Any, batch: int) -> Any:
    """A cache of one request as that of a batch. transformers' own method leaves the compressors' state out."""

    def repeated(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: repeated(item) for name, item in value.items()}
        return value.repeat_interleave(batch, 0) if isinstance(value, Tensor) and value.dim() else value

    cache = copy.deepcopy(cache)
    for layer in cache.layers:
        vars(layer).update(repeated(vars(layer)))
    return cache


def decode(model: Any, cache: Any, tokens: Tensor) -> tuple[float, Tensor]:
    """Milliseconds a step, and the logits."""

    def now() -> float:
        if tokens.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    cache, steps = replicated(cache, len(tokens)), [step.contiguous() for step in tokens.split(1, dim=1)]
    start = now()
    logits = [model(step, past_key_values=cache).logits for step in steps]
    return (now() - start) * 1e3 / len(steps), torch.cat(logits, 1)


def compare(models: dict[str, Any], cache: Any, tokens: Tensor, rounds: int) -> None:
    for model in models.values():
        decode(model, cache, tokens[:, :4])  # Every fourth step closes a compressed entry.
    times: dict[str, list[float]] = {name: [] for name in models}
    logits = {}
    for _, (name, model) in itertools.product(range(rounds), models.items()):
        milliseconds, logits[name] = decode(model, cache, tokens)
        times[name].append(milliseconds)

    medians = {name: statistics.median(values) for name, values in times.items()}
    default, *_ = models
    expected = logits[default].float()
    print(f"batch {len(tokens)}: ms a step (range); logits against {default}: median and worst relative L2, same top")
    for name, values in times.items():
        errors = (logits[name] - expected).norm(dim=-1) / expected.norm(dim=-1)
        same = (logits[name].argmax(-1) == expected.argmax(-1)).float().mean()
        spread = f"({min(values):.2f} to {max(values):.2f})"
        print(f"  {name:18}{medians[name]:8.2f} {spread:22}{errors.median():9.1e}{errors.max():9.1e}{same:6.0%}")
    routed = medians.pop(ROUTED)
    best = min(medians, key=medians.__getitem__)
    print(f"  {medians[best] / routed:.2f}x the best, {best}; {medians[default] / routed:.2f}x {default}", flush=True)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--narrow", type=int, default=1, help="divide the widths by this power of two, up to 32")
    parser.add_argument("--prompt", type=int, default=2400, help="the indexer has a choice to make above 2048")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--experts",
        nargs="+",
        default=["grouped_mm", "batched_mm", "eager"],
        help="the stock implementations. A model starts with grouped_mm; on a GPU, generate decodes with batched_mm",
    )
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    where = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{where}, torch {torch.__version__}, transformers {transformers.__version__}, {vars(arguments)}", flush=True)

    torch.manual_seed(0)
    config = flash_config(arguments.layers, arguments.narrow)
    stock = random_model(config, device)
    cache = transformers.DynamicCache(config=config)
    for chunk in torch.randint(config.vocab_size, (1, arguments.prompt), device=device).split(1024, dim=1):
        stock(chunk, past_key_values=cache, logits_to_keep=1)

    models = {}
    for experts in arguments.experts:
        model = models[f"stock {experts}"] = twin(stock)
        model.set_experts_implementation(experts)
    models[ROUTED] = accelerate(twin(stock))
    for batch in arguments.batches:
        tokens = torch.randint(config.vocab_size, (batch, arguments.steps), device=device)
        compare(models, cache, tokens, arguments.rounds)


if __name__ == "__main__":
    main()
