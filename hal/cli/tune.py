"""Time the kernels on a model's shapes, and keep the winners for later starts."""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch

from hal.backend import discovery
from hal.base.logs import plain
from hal.cli import memory, models, output, sizes
from hal.errors import ArgumentError
from hal.op.arguments import Case, label
from hal.op.definition import Op
from hal.op.inputs import META
from hal.op.registry import find_op, registry
from hal.plans import format as plan_format
from hal.plans import store
from hal.plans.format import Entry
from hal.platforms.devices import platform_of
from hal.probe import prober
from hal.selection import lifecycle, policies
from hal.tuner import measurement

_MOST_ROWS_ON_A_CPU = 64
_CLIFF = 1.5
"""A time that grows this much faster than the rows do."""

Sweep = tuple[Op, list[Case]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sizes.add_arguments(parser, op_is_optional=True)
    models.add_arguments(parser)
    parser.add_argument("--list", action="store_true", help="only list the shapes")
    parser.add_argument("--max-rows", type=sizes.count, metavar="N", help="stop at this batch size")
    parser.add_argument("--host-time", action="store_true", help="count launch time too, for an engine without graphs")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also merge the results into this plan file")


def _rows_of(op: Op) -> str:
    return op.batch_dims[0] if op.batch_dims else "rows"


def _in_each_format(op: Op, cases: Sequence[Case], device: torch.device) -> list[Case]:
    """Plain, and packed for each kernel here that has formats, so that `hal.pack` can choose by time."""
    platform, disabled = platform_of(device), policies.current().disable
    packing = [kernel for kernel in discovery.kernels_of(op, platform) if kernel.formats]
    prober.probe(packing, device, disabled)
    usable = [k for k in packing if (verdict := prober.known(k, platform, disabled)) and verdict.status == "available"]
    packed = [(kernel, kernel.format_fields | case) for kernel in usable for case in cases]
    return [*cases, *(case for kernel, case in packed if not kernel.refusal(platform, op.build(case, META)))]


def _sweeps(arguments: argparse.Namespace, device: torch.device) -> list[Sweep]:
    model = models.shapes(arguments)
    if arguments.max_rows is not None and arguments.max_rows < 1:
        raise ArgumentError(f"--max-rows: expected 1 or more, got {arguments.max_rows}")
    is_on_cpu = device.type == "cpu" and not arguments.list
    sweeps: dict[tuple[Op, str], dict[int, Case]] = {}
    for op in [find_op(arguments.op)] if arguments.op else registry.values():
        rows, chosen = _rows_of(op), sizes.choices(op, arguments.sizes)
        is_swept = op.per_row and rows not in chosen
        for preset in model.get(op.name, ()) if model else [{}]:
            plain_cases = sizes.cases(op, chosen, preset)
            for case in plain_cases if arguments.list else _in_each_format(op, plain_cases, device):
                most = arguments.max_rows or (_MOST_ROWS_ON_A_CPU if is_on_cpu else case.get(rows, 256))
                counts = (
                    [1 << k for k in range((most - 1).bit_length() + 1)]
                    if is_swept
                    else [case.get(rows, op.case_defaults.get(rows, 1))]
                )
                fixed = {name: value for name, value in case.items() if name != rows}
                sweeps.setdefault((op, label(fixed)), {}).update(
                    {count: dict.fromkeys(op.batch_dims[:1], count) | fixed for count in counts if count}
                )
    if not sweeps:
        raise ArgumentError(
            f"{arguments.model} has no shapes for {arguments.op}; it has {', '.join(sorted(model or ()))}"
        )
    found = [(op, [case for _, case in sorted(by_rows.items())]) for (op, _), by_rows in sweeps.items()]
    if model and is_on_cpu:
        found = [(op, memory.affordable(op, cases, device)) for op, cases in found]
    return [(op, cases) for op, cases in found if cases]


def _cliffs(rows: str, results: Sequence[tuple[Case, Entry]]) -> list[str]:
    found = []
    for (small, before), (large, after) in itertools.pairwise(results):
        for kernel, time in after.times_us.items():
            earlier = before.times_us.get(kernel)
            if earlier and time / earlier > max(_CLIFF * large[rows] / small[rows], 3):
                jump = f"{earlier:.1f} us at {rows}={small[rows]} to {time:.1f} us at {rows}={large[rows]}"
                found.append(f"{kernel} goes from {jump} ({time / earlier:.0f}x)")
    return found


def _row(count: int, entry: Entry) -> tuple[object, ...]:
    time = entry.times_us[entry.winner]
    rival = next((kernel for kernel in entry.preference if kernel != entry.winner), None)
    margin = f"{entry.times_us[rival] / max(time, 0.01):.2f}x {rival}" if rival else "no rival"
    tactic = f" (its tactic {entry.tactics[entry.winner]})" if entry.winner in entry.tactics else ""
    return count, entry.winner, f"{time:.1f}", margin + tactic


def _list(sweeps: Sequence[Sweep], as_json: bool) -> None:
    """Each with its largest batch, in words that the commands take."""
    if as_json:
        output.print_json({"schema": 1, "shapes": [{"op": op.name, "case": cases[-1]} for op, cases in sweeps]})
        return
    for op, cases in sweeps:
        output.say(plain(f"{op.name} {label(cases[-1])}"), wrap=False)


def run(arguments: argparse.Namespace, device: torch.device) -> int:
    sweeps = _sweeps(arguments, device)
    if arguments.list:
        _list(sweeps, arguments.json)
        return 0
    output.check_writable("--output", arguments.output)
    if arguments.output and arguments.output.exists() and arguments.output.stat().st_size:
        plan_format.read(arguments.output)
    policy = replace(policies.current(), tuning="host" if arguments.host_time else "device", force=frozenset())
    lifecycle.prepare([op.name for op, _ in sweeps], device)
    measured: list[tuple[Op, list[tuple[Case, Entry]]]] = []
    too_large: list[Case] = []
    with output.progress(sum(len(cases) for _, cases in sweeps)) as on_start, torch.no_grad():
        for op, cases in sweeps:
            measured.append((op, []))
            for case in cases:
                on_start(f"{op.name} {label(case)}")
                with memory.skipped_if_too_large(op, case, too_large):
                    entry = measurement.measure(memory.build(op, case, device), policy)
                    measured[-1][1].extend([(case, entry)] if entry else [])
    entries = [entry for _, results in measured for _, entry in results]
    if too_large and not entries:
        raise ArgumentError("no shape fits in memory; give smaller sizes")
    if arguments.output:
        plan_format.merge_into(arguments.output, entries)

    cliffs = [_cliffs(_rows_of(op), results) for op, results in measured]
    if arguments.json:
        named = [f"{op.name}: {cliff}" for (op, _), found in zip(measured, cliffs, strict=True) for cliff in found]
        output.print_json(
            {
                "schema": 1,
                "platform": asdict(platform_of(device)),
                "entries": [e.to_json() for e in entries],
                "cliffs": named,
            }
        )
    else:
        for (op, results), found in zip(measured, cliffs, strict=True):
            rows = _rows_of(op)
            fixed = {name: value for case, _ in results[:1] for name, value in case.items() if name != rows}
            output.say(f"{op.name} {label(fixed)}", "bold")
            output.print_table(
                [rows, "winner", "us", "margin over"],
                [_row(case.get(rows, 1), e) for case, e in results],
                right=[rows, "us"],
            )
            for cliff in found:
                output.say(f"cliff: {plain(cliff)}", "yellow")
            output.say()
        place = arguments.output or store.cache_file()
        output.say(plain(f"Tuned {len(entries)} shapes on {platform_of(device)}; the plan is in {place}"), wrap=False)
    return 0 if entries else 1
