"""The figures of v4_layer.py for vLLM 0.35: stock, or routed with HAL_ROUTE. Decode is the span of its whole graph."""

import argparse
import json
import os
import random
from pathlib import Path
from typing import Any

from timeline import STEPS, profiled, replays, report_decode, report_prefill


class Engine:
    def __init__(self, folder: Path, requests: list[int], length: int) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The profiler sees only this process.
        from vllm import LLM

        self.config, self.length = json.loads((folder / "config.json").read_text()), length
        self.random, self.added = random.Random(0), 0
        warm_ups = "enable_jit_warmup", "enable_cutedsl_warmup", "enable_flashinfer_autotune"
        self.engine = LLM(
            str(folder),
            skip_tokenizer_init=True,
            tokenizer_mode="hf",
            distributed_executor_backend="uni",
            max_model_len=length + 256,
            max_num_seqs=max(requests),
            max_num_batched_tokens=length + 64,
            enable_prefix_caching=False,
            block_size=256,
            kv_cache_dtype="fp8",
            kv_cache_memory_bytes=16 * 2**30,
            gpu_memory_utilization=0.2,
            kernel_config=dict.fromkeys(warm_ups, False),
            compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": requests},
        ).llm_engine

    def add(self, new_tokens: int) -> None:
        from vllm import SamplingParams

        self.added += 1
        prompt = {"prompt_token_ids": self.random.choices(range(2, self.config["vocab_size"]), k=self.length)}
        greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        self.engine.add_request(str(self.added), prompt, greedy)

    def finish(self) -> None:
        while self.engine.has_unfinished_requests():
            self.engine.step()

    def decode(self, requests: int) -> dict[str, Any]:
        for _ in range(requests):
            self.add(requests + 3 * STEPS)
            self.engine.step()
        for _ in range(STEPS):  # Until every prompt is in.
            self.engine.step()
        runs = replays(self.engine.step)
        self.finish()
        return report_decode(requests, runs, self.config["num_hidden_layers"])

    def prefill(self) -> dict[str, Any]:
        runs = []
        for _ in range(4):
            self.add(1)
            runs.append(profiled(self.finish))
        return report_prefill(self.length, runs[1:], self.config["num_hidden_layers"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--prompt", type=int, default=8192, help="tokens")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    engine = Engine(arguments.folder, arguments.requests, arguments.prompt)
    results = [*map(engine.decode, arguments.requests), engine.prefill()]
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
