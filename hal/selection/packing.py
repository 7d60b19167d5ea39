"""`hal.pack`: weights and caches in the format of the kernel that will serve them best."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from hal.backend import discovery
from hal.errors import ArgumentError
from hal.op.arguments import Arguments
from hal.op.call import Call
from hal.op.inputs import META
from hal.op.packed import FORMAT_SUFFIX, find_format
from hal.op.registry import all_ops, find_op
from hal.platforms.devices import platform_of
from hal.probe import prober
from hal.probe.coverage import smallest_sample
from hal.selection import policies, ranking
from hal.selection.explanation import Candidate


def _winners(call: Call, fields: Mapping[str, str], row_counts: Sequence[int], with_trials: bool) -> list[Candidate]:
    """For each row count, the kernel that would serve weights in these formats."""
    op, policy = call.op, policies.current()
    calls = (op.build(call.case | dict.fromkeys(op.batch_dims[:1], rows) | dict(fields), META) for rows in row_counts)
    best = (
        ranking.rank(one, call.device, policy, only_best=True, with_trials=with_trials).eligible[:1] for one in calls
    )
    return [candidate for found in best for candidate in found if not candidate.declared.is_reference]


def _is_written_by_kernels(format_id: str, device: torch.device) -> bool:
    """Whether each op that has a kernel to write a cache in this format can use one. The reference would repack it."""
    platform, policy = platform_of(device), policies.current()
    for op in all_ops().values():
        kernels = discovery.kernels_of(op, platform) if op.written else ()
        writers = [k for k in kernels if any(k.format_fields.get(n + FORMAT_SUFFIX) == format_id for n in op.written)]
        cases = filter(None, (smallest_sample(op, kernel, platform) for kernel in writers))
        eligible = (c for case in cases for c in ranking.rank(op.build(case, META), device, policy).eligible)
        if writers and all(candidate.declared.is_reference for candidate in eligible):
            return False
    return True


def _cost(winners: Sequence[Candidate], by_time: bool) -> float:
    """With times, each row count weighs the same, however long its call takes."""
    return math.prod(w.time_us or 0.0 for w in winners) if by_time else -sum(w.priority for w in winners)


def _has_room(call: Call, fields: Mapping[str, str]) -> bool:
    weights = ((fields.get(name + FORMAT_SUFFIX), call.values[name]) for name in call.op.packable)
    checks = ((find_format(name).holds, weight) for name, weight in weights if name and weight is not None)
    return all(holds(weight) for holds, weight in checks if holds)


def _best_formats(call: Call, row_counts: Sequence[int]) -> Mapping[str, str]:
    """Only the leading format's kernels are probed: another's may take minutes to compile."""
    platform = platform_of(call.device)
    kernels = discovery.kernels_of(call.op, platform)
    offers = [dict(fields) for fields in dict.fromkeys([(), *(tuple(k.format_fields.items()) for k in kernels)])]
    while True:
        found = [(fields, _winners(call, fields, row_counts, with_trials=False)) for fields in offers]
        # A format that leaves one of the row counts to the reference is no gain.
        complete = [(fields, winners) for fields, winners in found if len(winners) == len(row_counts)]
        if not complete:
            return {}
        by_time = all(winner.time_us for _, winners in complete for winner in winners)
        best, hoped = min(complete, key=lambda offer: _cost(offer[1], by_time))
        tried = [winner.declared for winner in _winners(call, best, row_counts, with_trials=True)]
        if tried != [winner.declared for winner in hoped]:
            continue
        caches = filter(None, (best.get(name + FORMAT_SUFFIX) for name in call.op.caches))
        if not _has_room(call, best) or not all(_is_written_by_kernels(name, call.device) for name in caches):
            offers.remove(best)
        # Once loaded, an `on_demand` kernel outlasts `freeze`.
        elif all(prober.load(k, platform, policies.current().disable) is not None for k in tried if k.on_demand):
            return best


def pack(op: str, rows: int | Iterable[int], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The weights of `ops.call(op, *args, **kwargs)` by name, for the kernel that is best at these row counts.

    A `CacheInput` counts as a weight, and its format is one that the ops which write it have kernels for. The other
    arguments count only by their dtypes and widths. A weight that this kernel takes as it is comes back itself, and
    none is changed.
    """
    call = find_op(op).call(*args, **kwargs)
    row_counts = list(rows) if isinstance(rows, Iterable) else [rows]
    names = [name for name in call.op.packable if name not in call.op.written]
    if not names:
        raise ArgumentError(f"{op} has no weights to pack")
    for name in call.packed:
        raise ArgumentError(f"{op}: {name} is packed already; pass {name}.unpack() to pack it anew")
    if not row_counts:
        raise ArgumentError(f"{op}: rows: expected at least one row count to pack for")
    for count in row_counts:
        Arguments(op).integer("rows", count, least=1)

    best = _best_formats(call, row_counts)
    weights = {name: call.values[name] for name in names if call.values[name] is not None}
    chosen = {name: best.get(name + FORMAT_SUFFIX) for name in weights}
    return {name: find_format(chosen[name]).packed(w) if chosen[name] else w for name, w in weights.items()}
