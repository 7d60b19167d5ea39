"""Holds one kernel to its op's contract and to its own declarations."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch

from hal.backend.binding import bind
from hal.backend.comparison import Judge, results_of, same_bits
from hal.backend.kernel import Kernel
from hal.backend.results import Run
from hal.base.failures import describe
from hal.errors import ArgumentError
from hal.op.arguments import label
from hal.op.call import Call
from hal.op.contract import Results
from hal.op.registry import registry
from hal.platforms.devices import platform_of
from hal.probe import symbols
from hal.probe.trial import through_out
from hal.probe.verdict import Verdict

_REPEATS_ON_A_GPU, _REPEATS_ON_A_CPU = 100, 3
_LARGEST_ON_A_CPU = 2**25  # Input bytes. An interpreter or a stand-in takes minutes over more.


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Literal["started", "passed", "failed", "skipped"]
    detail: str = ""


def with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, not contiguous and not aligned, with NaN or nonsense in between."""
    memory = tensor.new_empty(*(2 * size + 1 for size in tensor.shape[:1]), *tensor.shape[1:], 2)
    memory.view(torch.uint8).fill_(0xFF)
    return (memory[1::2, ..., 1] if tensor.dim() else memory[1]).copy_(tensor)


class _Checks:
    """Each check returns None, or what is wrong."""

    def __init__(self, kernel: Kernel, verdict: Verdict, device: torch.device) -> None:
        self.kernel, self.verdict, self.device = kernel, verdict, device
        self.loaded = symbols.load(kernel, verdict)
        self.op, self.platform = registry[kernel.op], platform_of(device)

    def bound(self, call: Call, tactic: str | None = None, invariant: bool = False) -> Run:
        return bind(self.kernel, self.loaded, self.platform, call, tactic, invariant)

    def results(self, call: Call, run: Run) -> Results:
        return results_of(call, lambda: call.pass_tensors_to(run))

    def accurate(self, call: Call, tactic: str | None = None) -> str | None:
        return Judge(call)(self.kernel, self.bound(call, tactic))[1]

    def fills_buffers(self, call: Call, in_place: bool) -> str | None:
        return Judge(call)(self.kernel, through_out(call, self.bound, in_place))[1]

    def takes(self, call: Call) -> bool:
        try:
            return not self.kernel.refusal(self.platform, self.op.checked(call.values))
        except ArgumentError:  # A packed cache has a layout of its own.
            return False

    def takes_any_strides(self, call: Call) -> str | None:
        large, packed = set(self.op.never_copied), set(call.packed)
        for dense in (large - self.kernel.strided | packed, large | packed):
            scattered = call.with_tensors({n: with_gaps(t) for n, t in call.tensors.items() if n not in dense})
            if self.takes(scattered):
                return self.accurate(scattered)
        return None

    def repeats(self, call: Call) -> str | None:
        run = self.bound(call)
        first = self.results(call, run)
        for number in range(2, (_REPEATS_ON_A_CPU if self.device.type == "cpu" else _REPEATS_ON_A_GPU) + 1):
            if not same_bits(first, self.results(call, run)):
                return f'declares determinism "{self.kernel.determinism}", but run {number} gave other bits'
        return None

    def ignores_the_batch(self, call: Call) -> str | None:
        count, contract, per_row = call.row_count, self.op.contract, call.per_row
        together = self.results(call, self.bound(call, invariant=True))
        written = dict(zip(call.written, together[len(self.op.results) :], strict=True))
        # Storing some of the rows again must leave a shared cache as it is.
        shared = {name: tensor for name, tensor in written.items() if name not in per_row}
        if shared and not self.op.is_repeatable:
            return None
        shared |= {name: call.packed[name].data_for(shared[name]) for name in call.packed.keys() & shared}
        call, is_per_row = call.with_tensors(shared), [name not in shared for name in (*self.op.results, *written)]
        crowd = [count - 1 - row % count for row in range(20 if self.device.type == "cpu" else 300)]
        for selection in ([0], [count - 1], sorted(crowd) if contract.select else crowd):
            rows = torch.tensor(selection, device=self.device)
            part = call.rows(rows)
            refusal = self.kernel.refusal(self.platform, part)
            if refusal:
                return f'declares determinism "batch", but refuses a batch of {len(rows)}: {refusal}'
            expected = tuple(
                whole[rows] if has_rows else whole for whole, has_rows in zip(together, is_per_row, strict=True)
            )
            if not same_bits(self.results(part, self.bound(part, invariant=True)), expected):
                return f'declares determinism "batch", but a row has other bits among {len(rows)} than among {count}'
        return None

    def __iter__(self) -> Iterator[tuple[str, Callable[[], str | None] | str]]:
        """Each check's name, and the check or why it does not apply."""
        contract, kernel = self.op.contract, self.kernel
        is_first = True
        for case in (sizes | kernel.format_fields for sizes in (*contract.samples, *contract.edge_cases)):
            name, size = label(case), self.op.size_of(case)
            if self.device.type == "cpu" and size > _LARGEST_ON_A_CPU:
                yield f"accuracy at {name}", "too large for a CPU"
                continue
            call = self.op.build(case, self.device)
            refusal = kernel.refusal(self.platform, call) or kernel.refusal_by_build(call.case, self.verdict.refusals)
            yield f"accuracy at {name}", refusal or functools.partial(self.accurate, call)
            if refusal or call.is_empty:
                continue
            # A CPU goes through the costly checks on the small cases only.
            is_thorough = is_first or self.device.type != "cpu" or size < 2**16
            if is_first:
                yield f"any strides at {name}", functools.partial(self.takes_any_strides, call)
                for tactic in kernel.tactics:
                    yield f"tactic {tactic} at {name}", functools.partial(self.accurate, call, tactic)
            if is_thorough and kernel.writes_out:
                into = "in place" if kernel.in_place else "into buffers"
                yield f"{into} at {name}", functools.partial(self.fills_buffers, call, kernel.in_place)
            if is_thorough and kernel.determinism != "none":
                yield f"same bits on every run at {name}", functools.partial(self.repeats, call)
            if is_thorough and kernel.determinism == "batch" and call.per_row:
                yield f"same bits in any batch at {name}", functools.partial(self.ignores_the_batch, call)
            is_first = False


def check_kernel(kernel: Kernel, found: Verdict, device: torch.device, report: Callable[[Any], None]) -> bool:
    """Report each `Check` as a dict when it starts and when it ends. True if none failed."""
    if found.status != "available":
        report(asdict(Check("import", "failed", found.reason)))
        return False
    healthy = True
    with torch.no_grad():
        for name, check in _Checks(kernel, found, device):
            if isinstance(check, str):
                report(asdict(Check(name, "skipped", check)))
                continue
            report(asdict(Check(name, "started")))
            try:
                problem = check()
            except Exception as error:
                problem = f"raised {describe(error)}"
            report(asdict(Check(name, "failed" if problem else "passed", problem or "")))
            healthy = healthy and not problem
    return healthy
