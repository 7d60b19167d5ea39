"""Answers a batch of prompts with a Llama, Qwen3 or Qwen3-MoE model, run from ops over a paged cache.

transformers only loads the weights and the tokenizer. The code is the same on a CPU and on a GPU.
"""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import hal
import ops

PAGE_SIZE = 16
PROMPTS = ["What is the capital of France?", "Hi!", "Name three planets of the solar system, in order of their size."]


def linear(x: Tensor, layer: Any) -> Tensor:
    """One group of all rows. Unlike torch's, this GEMM can be batch-invariant."""
    y = ops.grouped_gemm(x, layer.weight[None], torch.arange(2, device=x.device) * len(x))
    return y if getattr(layer, "bias", None) is None else y + layer.bias


def feed_forward(x: Tensor, mlp: Any) -> Tensor:
    if not hasattr(mlp, "experts"):
        return linear(ops.swiglu(linear(x, mlp.gate_proj), linear(x, mlp.up_proj)), mlp.down_proj)
    weights, ids = ops.moe_route(linear(x, mlp.gate), k=mlp.gate.top_k, normalize=mlp.gate.norm_topk_prob)
    return ops.fused_moe(x, mlp.experts.gate_up_proj, mlp.experts.down_proj, weights, ids)


class Batch:
    """Some requests of at most `length` tokens, with their caches."""

    def __init__(self, model: Any, requests: int, length: int) -> None:
        config, rotary = model.config, model.model.rotary_emb
        if config.model_type not in ("llama", "qwen3", "qwen3_moe") or config.hidden_act != "silu":
            raise hal.ArgumentError(f"expected a Llama, Qwen3 or Qwen3-MoE model with SiLU, got {config.model_type}")
        self.model, self.lengths, self.eps = model, [0] * requests, config.rms_norm_eps
        self.head_dim, pages = model.model.layers[0].self_attn.head_dim, -(-length // PAGE_SIZE)
        # As in a server, a request's pages do not lie together.
        self.page_table = self.ints(range(pages * requests)).view(pages, requests).T.contiguous()
        shape = config.num_hidden_layers, 2, pages * requests, PAGE_SIZE, config.num_key_value_heads, self.head_dim
        self.caches = torch.zeros(shape, dtype=model.dtype, device=model.device)
        cos, sin = rotary(self.page_table.float(), self.ints(range(config.max_position_embeddings))[None])
        self.cos_sin = torch.cat([cos[0, :, : self.head_dim // 2], sin[0, :, : self.head_dim // 2]], 1)

    def ints(self, values: Any) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.model.device)

    def step(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        """Appends any number of tokens to each request, and returns the logits after each one's last."""
        places = [(request, self.lengths[request] + i) for request, new in enumerate(tokens) for i in range(len(new))]
        self.lengths = [length + len(new) for length, new in zip(self.lengths, tokens, strict=True)]
        requests, positions = self.ints(places).T.contiguous()
        slots = self.page_table[requests, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        query_starts = self.ints(itertools.accumulate(map(len, tokens), initial=0))
        pages = self.page_table, self.ints(self.lengths), query_starts

        residual = self.model.model.embed_tokens(self.ints(itertools.chain(*tokens)))
        x = torch.zeros_like(residual)
        for layer, (k_cache, v_cache) in zip(self.model.model.layers, self.caches, strict=True):
            attention = layer.self_attn
            x, residual = ops.add_rms_norm(x, residual, layer.input_layernorm.weight, eps=self.eps)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            q, k, v = (linear(x, projection).unflatten(1, (-1, self.head_dim)) for projection in projections)
            if hasattr(attention, "q_norm"):
                q = ops.rms_norm(q, attention.q_norm.weight, eps=self.eps)
                k = ops.rms_norm(k, attention.k_norm.weight, eps=self.eps)
            q, k = ops.rope(q, positions, self.cos_sin), ops.rope(k, positions, self.cos_sin)
            ops.kv_cache_write(k, v, k_cache, v_cache, slots)
            window = getattr(attention, "sliding_window", None)
            o = ops.paged_attention(q, k_cache, v_cache, *pages, softmax_scale=attention.scaling, window=window)
            x = linear(o.flatten(1), attention.o_proj)
            x, residual = ops.add_rms_norm(x, residual, layer.post_attention_layernorm.weight, eps=self.eps)
            x = feed_forward(x, layer.mlp)
        last = query_starts[1:] - 1
        x, _ = ops.add_rms_norm(x[last], residual[last], self.model.model.norm.weight, eps=self.eps)
        return linear(x, self.model.lm_head)


@torch.no_grad()
def greedy(model: Any, prompts: Sequence[Sequence[int]], steps: int) -> Iterator[Tensor]:
    """Each step's logits, [requests, vocabulary]."""
    batch, tokens = Batch(model, len(prompts), max(map(len, prompts)) + steps), prompts
    for _ in range(steps):
        logits = batch.step(tokens)
        tokens = logits.argmax(1, keepdim=True).tolist()
        yield logits


def answers(arguments: argparse.Namespace) -> list[str]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    chats = [[{"role": "user", "content": prompt}] for prompt in arguments.prompts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    if max(map(len, prompts)) + arguments.steps > model.config.max_position_embeddings:
        raise ValueError(f"a prompt and --steps exceed the model's {model.config.max_position_embeddings} positions")
    with hal.policy(determinism="batch") if arguments.batch_invariant else contextlib.nullcontext():
        tokens = torch.stack([logits.argmax(1) for logits in greedy(model.to(device), prompts, arguments.steps)], 1)
    return [tokenizer.decode(row).partition(tokenizer.eos_token)[0] for row in tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=16, help="the most tokens in an answer (default: 16)")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--batch-invariant", action="store_true", help="the same bits alone and in any batch")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps: expected 1 or more, got {arguments.steps}")
    try:
        for prompt, answer in zip(arguments.prompts, answers(arguments), strict=True):
            print(f"> {prompt}\n{answer}")
    except (hal.HalError, ImportError, OSError, ValueError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
