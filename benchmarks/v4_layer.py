"""The GPU time of a DeepSeek-V4 layer in decode and in prefill, and where it goes.

Decode is the span of a step's graph from the embedding to the last norm, over the layers. Prefill is the time in which
any kernel of the step runs. HAL_DETERMINISM=batch and HAL_DISABLE=nvidia apply as ever.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from timeline import STEPS, embedding_to_norm, profiled, replays, report_decode, report_prefill

import hal
from ops import deepseek_v4


def _prompts(model: deepseek_v4.Model, requests: int, length: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, model.config.vocab_size, (requests, length), generator=generator).tolist()


def prefilled(model: deepseek_v4.Model, requests: int, length: int) -> Callable[[], object]:
    """Returns a greedy decode step of all the requests, which has run once."""
    steps = deepseek_v4.Runner(model, requests, chunk=length).generate(_prompts(model, requests, length), 2 + STEPS)
    next(steps), next(steps)
    return lambda: next(steps)


def decode(step: Callable[[], object], requests: int, layers: int) -> dict[str, Any]:
    return report_decode(requests, map(embedding_to_norm, replays(step)), layers)


def prefill(model: deepseek_v4.Model, length: int) -> dict[str, Any]:
    runner, prompts = deepseek_v4.Runner(model, chunk=length), _prompts(model, 1, length)
    runs = [profiled(lambda: list(runner.generate(prompts, 1))) for _ in range(4)]
    return report_prefill(length, runs[1:], len(model.layers))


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
