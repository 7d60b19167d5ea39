"""The hyper-connections of a DeepSeek-V4 decode step, with random weights, on whatever this machine has."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

import hal
import ops

STREAMS = 4
MODELS = {"flash": (4096, 43), "pro": (7168, 61)}  # Hidden size and layers.
Weights = tuple[Tensor, Tensor, Tensor]


def random_weights(hidden: int, mixes: int, parts: int) -> Weights:
    return (torch.randn(mixes, STREAMS * hidden) / (STREAMS * hidden) ** 0.5, torch.rand(parts), torch.randn(mixes))


def decode_step(residual: Tensor, first: Weights, sites: list[Weights], head: Weights) -> Tensor:
    """In a model, attention or the experts would turn each layer_input into the next x."""
    x, post, comb = ops.call("mhc_pre", residual, *first)
    for weights in sites:
        residual, x, post, comb = ops.call("mhc_post_pre", x, residual, post, comb, *weights)
    return ops.call("hc_head", ops.call("mhc_post", x, residual, post, comb), *head)


def microseconds(step: Callable[[], object], repeats: int, steps: int = 1) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    times = []
    for _ in range(repeats):
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        times.append((time.perf_counter() - start) * 1e6 / steps)
    return statistics.median(times)


def run(tokens: int, hidden: int, first: Weights, sites: list[Weights], head: Weights) -> None:
    residual = torch.randn(tokens, STREAMS, hidden, dtype=torch.bfloat16, device=first[0].device)
    x, post, comb = ops.mhc_pre(residual, *first)
    chosen = hal.explain("mhc_post_pre", x, residual, post, comb, *first).chosen

    def step() -> Tensor:
        return decode_step(residual, first, sites, head)

    step()  # The first call of a shape chooses and compiles.
    line = f"{tokens:6}  {chosen:24}{microseconds(step, 5):10.0f}"
    if residual.is_cuda:
        torch.cuda.empty_cache()
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved()
        with torch.cuda.graph(graph):
            step()
        pool = torch.cuda.memory_reserved() - before
        line += f"{microseconds(graph.replay, 9, steps=10):10.0f}{pool / 1e6:9.1f}"
    print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="flash")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 48, 128])
    parser.add_argument("--layers", type=int, help="default: the model's on a GPU, 2 on a CPU")
    arguments = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    hidden, layers = MODELS[arguments.model]
    layers = arguments.layers or (layers if has_gpu else 2)

    hal.prepare(["mhc_pre", "mhc_post_pre", "mhc_post", "hc_head"])
    print(f"\nDeepSeek-V4 {arguments.model}: H = {hidden}, {2 * layers} chained mhc_post_pre calls a step")
    print(f"tokens  {'kernel':24}  eager us" + "  graph us  pool MB" * has_gpu)
    with torch.device("cuda" if has_gpu else "cpu"):
        first, *sites = (random_weights(hidden, STREAMS * (STREAMS + 2), 3) for _ in range(2 * layers + 1))
        head = random_weights(hidden, STREAMS, 1)
    for tokens in arguments.tokens:
        run(tokens, hidden, first, sites, head)


if __name__ == "__main__":
    main()
