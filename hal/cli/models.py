"""The shapes that `--model` names: a preset's, or those of a config.json."""

import argparse
import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from hal.cli import output, sizes
from hal.errors import ArgumentError
from hal.op.arguments import Case


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a Hugging Face config.json, its folder, or a preset; a wrong name lists them")
    parser.add_argument(
        "--tensor-parallel-size", "--tp", type=sizes.count, metavar="N", help="the shapes of one rank of this many"
    )
    parser.add_argument("--expert-parallel", action="store_true", help="those ranks each hold some experts, whole")


def shapes(arguments: argparse.Namespace) -> Mapping[str, Sequence[Case]] | None:
    """By op; or None if an op is named in place of a model."""
    models, given = importlib.import_module("ops.models"), (arguments.model or "").strip()
    presets, path = models.presets(), os.path.expanduser(given)
    ranks = 1 if arguments.tensor_parallel_size is None else arguments.tensor_parallel_size
    if ranks < 1:
        raise ArgumentError(f"--tensor-parallel-size: expected 1 or more, got {ranks}")
    if given.lower() not in presets and os.path.exists(path):
        found, left_out = models.from_config(Path(path), ranks, arguments.expert_parallel)
        for part in left_out:
            output.complain(f"left out {part}")
        return found
    if given.lower() not in presets and (given or not arguments.op):
        expected = f"--model with a config.json, its folder, or one of {', '.join(sorted(presets))}"
        got = f"{given!r}, which is no file or folder here" if given else "neither"
        raise ArgumentError(f"expected an op with sizes, or {expected}; got {got}")
    if os.path.exists(path):
        output.complain(f"{given} is read as the preset; for the file or folder, write ./{given}")
    if ranks > 1 or arguments.expert_parallel:
        raise ArgumentError(
            "--tensor-parallel-size and --expert-parallel need --model with a config.json or its folder"
        )
    return presets.get(given.lower())
