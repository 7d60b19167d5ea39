"""Generates from a DeepSeek-V4 checkpoint in the released format, with the same code on a CPU and on a GPU.

On a GPU each decode step is one CUDA graph. Without a folder it makes a tiny random checkpoint.
"""

import argparse
import re
import reprlib
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import hal
from ops import deepseek_v4

CHUNK = 2048
"""The most prompt tokens in a step."""


def token_list(text: str) -> list[int]:
    words = re.split(r"\s*,\s*|\s+", text.strip().strip("[],").strip())
    for word in words:
        if not re.fullmatch(r"\d{1,18}", word):
            raise argparse.ArgumentTypeError(f"expected token ids such as 5,9,2, got {reprlib.repr(word)}")
    return [int(word) for word in words]


def count(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"expected 0 or more, got {text}")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="with config.json and the .safetensors files")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--tokens", type=token_list, default=[5, 9, 2], help="the prompt as ids (default: 5,9,2)")
    prompt.add_argument("--prompt", help="the prompt as text, for a folder that has tokenizer.json")
    parser.add_argument("--steps", type=count, default=12, help="the most tokens to generate (default: 12)")
    parser.add_argument("--logits", type=Path, metavar="FILE", help="torch.save the prompt's logits [T,V] there")
    parser.add_argument("--fp8-activations", action="store_true", help="faster on a GPU, but further from a CPU")
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    arguments = parser.parse_args()
    if arguments.logits and (arguments.logits.is_dir() or not arguments.logits.parent.is_dir()):
        parser.error(f"--logits: {arguments.logits} is not a file in a folder that exists")
    return arguments


def tokenizer_of(folder: Path) -> Any:
    try:
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # It raises no narrower class.
        sys.exit(f"error: --prompt needs the tokenizers package and {folder / 'tokenizer.json'}: {error}")


def generate(folder: Path, arguments: argparse.Namespace) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() and not arguments.cpu else "cpu")
    config = deepseek_v4.Config.read(folder)
    tokenizer = None if arguments.prompt is None else tokenizer_of(folder)
    prompt = tokenizer.encode(arguments.prompt).ids if tokenizer else arguments.tokens
    if not prompt or max(prompt) >= config.vocab_size:  # Before minutes of loading.
        sys.exit(f"error: the prompt needs tokens from 0 to {config.vocab_size - 1}, got {max(prompt, default='none')}")
    if len(prompt) + arguments.steps > config.max_position_embeddings:
        sys.exit(f"error: the prompt and --steps exceed the model's {config.max_position_embeddings} positions")

    hal.prepare(deepseek_v4.OPS, device)  # Side by side. First calls would try their kernels one after another.
    rows = [1, min(len(prompt), CHUNK)]
    length = len(prompt) + arguments.steps
    model = deepseek_v4.load(folder, device, max_length=length, rows=rows, fp8_activations=arguments.fp8_activations)
    runner = deepseek_v4.Runner(model, chunk=rows[1])
    logits = runner.feed({0: prompt}, every_token=arguments.logits is not None)
    if arguments.logits:
        with arguments.logits.open("wb") as file:
            torch.save(logits.cpu(), file)

    tokens: list[int] = []
    times = []
    while len(tokens) < arguments.steps and not (tokens and tokens[-1] in config.eos_token_id):
        start = time.perf_counter()
        if tokens:
            logits = runner.feed({0: tokens[-1:]})
        tokens.append(int(logits[-1].argmax()))
        times.append(time.perf_counter() - start)
    print(tokenizer.decode(tokens) if tokenizer else f"tokens: {','.join(map(str, tokens))}")
    if steady := times[2:]:  # The first token comes with the prompt, and the second step compiles and captures.
        print(f"{sum(steady) / len(steady) * 1e3:.2f} ms a step, {len(model.layers)} layers, {device}", file=sys.stderr)


def main() -> None:
    arguments = parse()
    try:
        if arguments.folder:
            generate(arguments.folder, arguments)
        else:
            print("No folder was given, so the checkpoint is tiny and random.", file=sys.stderr)
            with tempfile.TemporaryDirectory() as folder:
                generate(deepseek_v4.write_random_checkpoint(folder), arguments)
    except (hal.HalError, OSError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
