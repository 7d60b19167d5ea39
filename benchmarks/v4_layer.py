"""The GPU time of a DeepSeek-V4 layer in decode and in prefill, and where it goes.

Decode is the span of a step's graph from the embedding to the last norm, over the layers: the median of 12 steps, by
the profiler. Prefill is the time in which a kernel runs. HAL_DETERMINISM=batch and HAL_DISABLE=nvidia apply as ever.
"""

import argparse
import collections
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import hal
from ops import deepseek_v4

STEPS = 12


class Kernel(NamedTuple):
    end: float
    start: float
    name: str


def profiled(step: Callable[[], object]) -> list[Kernel]:
    """From the embedding to the last norm, in the order in which they end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events = (event for event in profile.events() or () if event.device_type.name == "CUDA")
    kernels = sorted(Kernel(event.time_range.end, event.time_range.start, event.name) for event in events)
    first = next(index for index, kernel in enumerate(kernels) if "mhc" in kernel.name) - 1
    last = max(index for index, kernel in enumerate(kernels) if "rms_norm" in kernel.name)
    return kernels[first : last + 1]


def shares(kernels: list[Kernel]) -> collections.Counter[str]:
    """Kernels overlap, so each counts from the end of the one before."""
    spent: Any = collections.Counter()
    for before, kernel in zip([Kernel(0, 0, ""), *kernels], kernels, strict=False):
        spent[kernel.name[:90]] += kernel.end - max(before.end, kernel.start)
    return spent


def report(title: str, us: float, kernels: list[Kernel], layers: int) -> dict[str, Any]:
    print(f"{title}: {us / layers:.1f} us and {len(kernels) / layers:.1f} launches a layer", flush=True)
    counts, parts = collections.Counter(kernel.name[:90] for kernel in kernels), shares(kernels).most_common()
    for name, spent in parts:
        print(f"  {spent / layers:8.1f} us {counts[name] / layers:5.2f} x  {name}")
    return {"title": title, "us": us / layers, "kernels": {name: spent / layers for name, spent in parts}}


def prefilled(model: deepseek_v4.Model, requests: int, length: int) -> Callable[[], object]:
    """Returns a greedy decode step of all the requests, which has run once."""
    runner, generator = deepseek_v4.Runner(model, requests, chunk=length), torch.Generator().manual_seed(0)
    prompts = torch.randint(2, model.config.vocab_size, (requests, length), generator=generator).tolist()
    steps = runner.generate(prompts, 2 + STEPS)
    next(steps), next(steps)
    return lambda: next(steps)


def decode(step: Callable[[], object], requests: int, layers: int) -> dict[str, Any]:
    runs = [profiled(step) for _ in range(STEPS)]
    span, kernels = statistics.median_low((kernels[-1].end - kernels[0].start, kernels) for kernels in runs)
    return report(f"decode, {requests} request{'s' * (requests > 1)}", span, kernels, layers)


def prefill(model: deepseek_v4.Model, length: int) -> dict[str, Any]:
    runner = deepseek_v4.Runner(model, chunk=length)
    prompt = torch.randint(2, model.config.vocab_size, (length,), generator=torch.Generator().manual_seed(1)).tolist()
    runs = [profiled(lambda: list(runner.generate([prompt], 1))) for _ in range(4)][1:]
    busy, kernels = statistics.median_low((sum(shares(kernels).values()), kernels) for kernels in runs)
    return report(f"prefill, {length} tokens", busy, kernels, len(model.layers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="default: four random layers at Flash's widths, 16 GB on disk")
    parser.add_argument("--requests", type=int, nargs="*", default=[1, 32])
    parser.add_argument("--prompt", type=int, default=8192, help="tokens")
    parser.add_argument("--ranks", type=int, default=1, help="times the first one's share, without the all-reduce")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    hal.prepare(deepseek_v4.OPS)
    with tempfile.TemporaryDirectory() as spare:
        ratios = (4, 128, 4, 128)
        folder = arguments.folder or deepseek_v4.write_random_checkpoint(spare, ratios, tiny=False, device="cuda")
        rows, length = [*arguments.requests, arguments.prompt], arguments.prompt + 256
        model = deepseek_v4.load(folder, "cuda", max_length=length, rows=rows, ranks=arguments.ranks)
    print(torch.cuda.get_device_name())
    results = [decode(prefilled(model, n, arguments.prompt), n, len(model.layers)) for n in arguments.requests]
    results.append(prefill(model, arguments.prompt))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
