"""Where a step's GPU time goes, by the profiler."""

import collections
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

STEPS = 12


class Kernel(NamedTuple):
    end: float
    start: float
    name: str
    launch: int
    """The kernels of one replay of a graph share it."""


def profiled(work: Callable[[], object], times: int = 1) -> list[Kernel]:
    """In the order in which they end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(times):
            work()
        torch.cuda.synchronize()
    events = (event for event in profile.events() or () if event.device_type.name == "CUDA")
    return sorted(Kernel(event.time_range.end, event.time_range.start, event.name, event.id) for event in events)


def replays(step: Callable[[], object]) -> list[list[Kernel]]:
    """The kernels of the graph that each of some steps replays."""
    by_launch = collections.defaultdict(list)
    for kernel in profiled(step, STEPS):
        by_launch[kernel.launch].append(kernel)
    most = max(map(len, by_launch.values()))
    return [kernels for kernels in by_launch.values() if len(kernels) == most]


def embedding_to_norm(kernels: list[Kernel]) -> list[Kernel]:
    """Without the step's slots and its logits, which vLLM works out outside its graph."""
    first = next(index for index, kernel in enumerate(kernels) if "mhc" in kernel.name) - 1
    last = max(index for index, kernel in enumerate(kernels) if "rms_norm" in kernel.name)
    return kernels[first : last + 1]


def shares(kernels: list[Kernel]) -> dict[str, float]:
    """Kernels overlap, so each counts from the end of the one before."""
    spent: dict[str, float] = collections.defaultdict(float)
    for before, kernel in zip([kernels[0]._replace(end=0), *kernels], kernels, strict=False):
        spent[kernel.name] += kernel.end - max(before.end, kernel.start)
    return spent


def _report(title: str, runs: Iterable[tuple[float, list[Kernel]]], layers: int) -> dict[str, Any]:
    us, kernels = statistics.median_low(runs)
    print(f"{title}: {us / layers:.1f} us and {len(kernels) / layers:.1f} launches a layer")
    counts = collections.Counter(kernel.name for kernel in kernels)
    parts = {name: spent / layers for name, spent in shares(kernels).items()}
    for name in sorted(parts, key=parts.__getitem__, reverse=True):
        print(f"  {parts[name]:8.1f} us {counts[name] / layers:5.2f} x  {name[:90]}", flush=True)
    return {"title": title, "us": us / layers, "kernels": parts}


def report_decode(requests: int, runs: Iterable[list[Kernel]], layers: int) -> dict[str, Any]:
    """The median run, by its span."""
    spans = ((kernels[-1].end - min(kernel.start for kernel in kernels), kernels) for kernels in runs)
    return _report(f"decode, {requests} request{'s' * (requests > 1)}", spans, layers)


def report_prefill(tokens: int, runs: Iterable[list[Kernel]], layers: int) -> dict[str, Any]:
    """The median run, by the time in which a kernel runs."""
    return _report(f"prefill, {tokens} tokens", ((sum(shares(kernels).values()), kernels) for kernels in runs), layers)
