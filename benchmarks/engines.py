"""ops.call, untuned, beside the kernels inside SGLang and vLLM and those that they run, at DeepSeek-V4 Flash's sizes.

The gain is the best peer's time over ours. A peer that is not installed is named and left out.
"""

import argparse
import functools
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import engine_peers as peers
import torch

import hal
import ops  # noqa: F401
from hal.backend.results import Run
from hal.base.failures import describe
from hal.op.arguments import Case, label
from hal.op.call import Call
from hal.op.registry import registry
from hal.selection import policies, ranking
from hal.tuner.timing import time_all
from ops.attention.sparse import V32

OURS = "ops.call"
_ROUTINGS = 24


class Race(NamedTuple):
    op: str
    cases: Sequence[Case]
    peers: Mapping[str, peers.Peer]
    fixed: Case = {}  # noqa: RUF012
    determinism: Literal["none", "batch"] = "none"


def _rows(*counts: int) -> list[Case]:
    return [{"M": count} for count in counts]


_TOPK = (1, 2048), (6, 4096), (64, 4096), (256, 8192), *itertools.product((1, 6, 64), (32768, 262144))
_MXFP4: Case = {"E": 256, "w_dtype": "uint8", "limit": 10.0}
_ROUNDED: Case = {"fp8_activations": True}
_POSITIONS: Case = {"max_positions": 8192}
_V32_CALLS: list[Case] = [  # DeepSeek-V3.2 whole, GLM-5 whole, and a rank of eight of the first.
    *({"heads": heads, "M": rows} for heads in (128, 64, 16) for rows in (1, 32, 128)),
    {"heads": 128, "M": 1024, "prefill": True, "packed": False},
]
_V4_CALLS: list[Case] = [
    *({"heads": heads, "M": rows} for heads in (64, 128) for rows in (1, 32, 256)),
    {"heads": 64, "M": 4096, "prefill": True},
]
_DENSE_CALLS: list[Case] = [
    {"heads": heads, "B": requests, "tokens": tokens}
    for heads in (64, 128)
    for requests, tokens in ((1, 8192), (1, 65536), (4, 8192), (8, 8192), (32, 8192))
]
_TOPK_RACE = Race(
    "topk_transform",
    [{"M": rows, "L": length} for rows, length in _TOPK],
    {"SGLang v2": peers.sglang_topk, "DeepSelect": peers.deep_select},
    {"k": 512},
)
RACES = {
    "topk": _TOPK_RACE,
    "topk_batch": _TOPK_RACE._replace(determinism="batch"),
    "gemm": Race(
        "gemm_bf16_fp32",
        [{"M": rows, "N": columns} for rows, columns in ((1, 256), (6, 256), (1, 1024), (1, 2048))],
        {"SGLang": peers.sglang_gemm},
        {"K": 4096},
    ),
    "mhc": Race(
        "mhc_post_pre",
        _rows(1, 32, 128, 1024),
        {
            "SGLang": peers.tilelang_mhc("sglang.kernels.ops.layernorm.mhc", "mhc_fused_post_pre"),
            "vLLM": peers.tilelang_mhc("vllm.model_executor.kernels.mhc.tilelang", "mhc_fused_post_pre_tilelang"),
        },
        {"H": 4096},
    ),
    "delayed": Race(
        "mhc_post_pre_delayed",
        _rows(1, 32, 128, 1024, 4096),
        {"vLLM": peers.vllm_delayed_mhc, "mhc_post_pre": peers.undelayed_mhc},
        {"H": 5120, "norm_dtype": "bfloat16"},
    ),
    "w4a8": Race(
        "fused_moe", _rows(1, 8, 32, 256, 4096), {"Humming": peers.adapter("nvidia.humming_w4a8")}, _MXFP4 | _ROUNDED
    ),
    "w4a16": Race(
        "fused_moe",
        _rows(1, 8, 32, 256, 4096),
        {
            "Humming": peers.adapter("nvidia.humming_w4a16"),
            "Marlin": peers.sglang_marlin,
            "triton_kernels": peers.triton_kernels,
        },
        _MXFP4,
    ),
    "w8a8": Race(
        "fused_moe",
        _rows(1, 32, 4096),
        {"SGLang": peers.sglang_fp8_experts, "DeepGEMM": peers.adapter("nvidia.deep_gemm_fp8")},
        _MXFP4 | _ROUNDED | {"w_dtype": "float8_e4m3fn"},
    ),
    "qkv": Race("qkv_prepare", _rows(1, 32, 4096), {"vLLM": peers.vllm_qkv, "SGLang": peers.sglang_qkv}, _POSITIONS),
    "compressor": Race(
        "compress_kv",
        [{"M": rows, "r": ratio} for rows, ratio in ((1, 4), (32, 4), (32, 128))],
        {"SGLang": peers.sglang_compressor},
        {"page_size": 64},
    ),
    "indexer_query": Race(
        "indexer_query",
        _rows(1, 32, 4096),
        {"SGLang": peers.sglang_indexer_query},
        _POSITIONS | {"hadamard": True, "weight_dtype": "bfloat16"},
    ),
    "output": Race(
        "output_projection",
        _rows(1, 32, 4096),
        {"vLLM": peers.vllm_output, "SGLang": peers.sglang_output},
        _POSITIONS | _ROUNDED,
    ),
    "router": Race(
        "moe_route",
        _rows(1, 32, 4096),
        {"vLLM": peers.vllm_router, "vLLM Triton": peers.vllm_triton_router, "SGLang": peers.sglang_router},
        {"scoring": "sqrt_softplus", "bias_dtype": "float32", "scale": 1.5},
    ),
    "table": Race(
        "moe_route",
        _rows(1, 32, 4096),
        {"vLLM": peers.vllm_router, "SGLang": peers.sglang_table_router},
        {"scoring": "sqrt_softplus", "V": 129280, "scale": 1.5},
    ),
    "swiglu": Race("swiglu_quant", _rows(6, 192, 24576), {"SGLang": peers.sglang_swiglu}, {"D": 2048, "limit": 10.0}),
    "sparse": Race("sparse_mla_decode", _V4_CALLS, {"FlashMLA": peers.flash_mla}, determinism="batch"),
    "v32": Race("sparse_mla_decode", _V32_CALLS, {"FlashMLA": peers.flash_mla}, V32),
    "v32_batch": Race("sparse_mla_decode", _V32_CALLS, {"FlashMLA": peers.flash_mla}, V32, "batch"),
    "dense": Race("mla_decode", _DENSE_CALLS, {"FlashMLA": peers.flash_mla}, determinism="batch"),
}


class Heat(NamedTuple):
    """One case of a race, compiled and ready to time."""

    name: str
    call: Call
    runs: dict[str, Run]
    notes: dict[str, str]


def _rerouted(call: Call, runs: dict[str, Run]) -> tuple[Call, dict[str, Run]]:
    """Experts are too large to rotate, so the ids are rotated instead. The call that comes back is a mere ticket."""
    draws = (torch.rand(call.row_count, call.case["E"], device=call.device) for _ in range(_ROUTINGS))
    calls = [call.with_tensors({"ids": draw.topk(call.case["k"]).indices.int()}) for draw in draws]
    calls = calls[: _ROUTINGS // call.row_count + 2]

    def rotating(run: Run) -> Run:
        turns = itertools.cycle(calls)
        for one in calls:
            one.pass_tensors_to(run)
        return lambda *_: next(turns).pass_tensors_to(run)

    return registry["swiglu"].build({"M": 1, "D": 8}, call.device), {who: rotating(run) for who, run in runs.items()}


def runners_of(name: str, without: Collection[str]) -> list[str]:
    return [who for who in (OURS, *RACES[name].peers) if who not in without]


def heats(name: str, entrants: Collection[str]) -> Iterator[Heat]:
    race, device = RACES[name], torch.device("cuda", torch.cuda.current_device())
    ours = functools.partial(peers.through_ops, determinism=race.determinism)
    everyone: dict[str, peers.Peer] = {OURS: ours, **race.peers}
    runners = {who: peer for who, peer in everyone.items() if who in entrants}
    weights: dict[str, Any] = {}
    for case in race.cases:
        call, runs, notes = registry[race.op].build(race.fixed | case, device), {}, {}
        if race.op == "fused_moe":
            call = call.with_tensors(weights := weights or {name: call.values[name] for name in call.op.weights})
        for who, peer in runners.items():
            try:
                run = peer(call)
                call.pass_tensors_to(run)
                runs[who] = run
            except Exception as error:
                notes[who] = f"no {error.name}" if isinstance(error, ModuleNotFoundError) else describe(error)
        if OURS in runs:
            with hal.policy(determinism=race.determinism):
                notes[OURS] = str(ranking.rank(call, device, policies.current(), only_best=True).chosen)
        if weights:
            call, runs = _rerouted(call, runs)
        yield Heat(f"{name} {label(case)}", call, runs, notes)


def timed(heat: Heat) -> dict[str, Any]:
    timings, failures = time_all(heat.runs, heat.call)
    times = {who: round(timing.median, 2) for who, timing in timings.items()}
    best = min((time for who, time in times.items() if who != OURS), default=None)
    gain = round(best / times[OURS], 2) if best and OURS in times else None
    cells = [f"{who} {time}" for who, time in times.items()] + [f"gain {gain}"] * bool(gain)
    notes = heat.notes | failures
    print(" | ".join([heat.name, *cells, *(f"({who}: {note[:200]})" for who, note in notes.items())]), flush=True)
    return {"row": heat.name, "us": times, "gain": gain, "notes": notes}


def compile_side_by_side(names: Iterable[str], without: Collection[str], jobs: int) -> None:
    """Fills the compilers' caches, with a process for each runner of each race."""
    commands = [[name, "--compile", who] for name in names for who in runners_of(name, without)]
    with ThreadPoolExecutor(jobs) as pool:
        pool.map(lambda command: subprocess.run([sys.executable, __file__, *command], check=False), commands)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", default=list(RACES), help=f"some of {', '.join(RACES)}")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="processes that compile first")
    parser.add_argument("--without", action="append", default=[], metavar="PEER", help="Marlin compiles for minutes")
    parser.add_argument("--compile", metavar="RUNNER", help="only compile, for this one")
    parser.add_argument("--json", type=Path, help="also write the times here")
    args = parser.parse_args()
    for name in set(args.races) - set(RACES):
        parser.error(f"no race is named {name}; valid: {', '.join(RACES)}")
    if not torch.cuda.is_available():
        parser.error("it needs an NVIDIA GPU")
    if args.compile:
        for name in args.races:
            all(heats(name, [args.compile]))
        return
    if args.jobs:
        compile_side_by_side(args.races, args.without, args.jobs)
    print(f"{torch.cuda.get_device_name()}, microseconds by graph replay")
    rows = [timed(heat) for name in args.races for heat in heats(name, runners_of(name, args.without))]
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
