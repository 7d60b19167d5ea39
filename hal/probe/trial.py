"""The last step of the probe: run the kernel and compare."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from hal import compat
from hal.backend.binding import bind
from hal.backend.comparison import Judge
from hal.backend.kernel import Kernel
from hal.backend.results import Run
from hal.base.failures import describe, is_gpu_fault, may_pass
from hal.base.layout import bits
from hal.op.call import Call
from hal.op.packed import find_format
from hal.op.reference import allocate
from hal.platforms.devices import on_device
from hal.probe import symbols
from hal.probe.coverage import Coverage
from hal.probe.variants import Recipe, Traits
from hal.probe.verdict import Failure, Role, Trial, Verdict

Announce = Callable[[Verdict, Trial | None], None]
"""Hears the verdict so far, and the trial whose kernel is about to run. A crash at any other time is hal's."""
AWAITS_CALL = "accepts none of the op's samples, so it is tried on the first call that it accepts"


@dataclass(frozen=True)
class Request:
    call: Recipe | None = None
    traits: Traits = frozenset()
    """Those of `call`."""
    is_urgent: bool = False
    """The caller waits, so other variants than its own are left for later."""

    def to_json(self) -> dict[str, Any]:
        return {"call": self.call and vars(self.call), "traits": sorted(self.traits), "is_urgent": self.is_urgent}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Request":
        return cls(fields["call"] and Recipe(**fields["call"]), frozenset(fields["traits"]), fields["is_urgent"])


class GpuFault(Exception):
    """After it, nothing more can be tried in this process."""


class _KernelError(Exception):
    """Its cause was raised by a backend's code."""


@contextlib.contextmanager
def _backends_code() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        if innermost.f_globals is vars(compat):
            raise
        raise _KernelError from error


def _watched(kernel: Kernel) -> Kernel:
    def function(*args: Any, **kwargs: Any) -> Any:
        with _backends_code():
            returned = kernel.function(*args, **kwargs)
            return _backends_code()(returned) if kernel.planned else returned

    return replace(kernel, function=function)


def hal_failure(error: BaseException) -> str:
    where = traceback.extract_tb(error.__traceback__)[-1]
    if may_pass(error):
        return f"could not be tried: {describe(error)}"
    return (
        f"could not be tried, since kernel-hal's own code failed: {describe(error)} ({where.filename}:{where.lineno})"
    )


def through_out(call: Call, bound: Callable[[Call], Run], in_place: bool) -> Run:
    """Runs the call into buffers of NaN or nonsense; `in_place`, into copies of the inputs that they may overwrite."""
    op = call.op

    def run(*_: object) -> Any:
        out = allocate(call)
        for buffer in out:
            bits(buffer).fill_(-1 if buffer.element_size() > 1 else 0xFF)
        overwritten = op.contract.may_overwrite.items() if in_place else ()
        inputs = {name: out[op.results.index(result)].copy_(call.values[name]) for result, name in overwritten}
        buffered = call.with_tensors(inputs).with_out(out)
        return op.as_result(op.as_tuple(buffered.pass_tensors_to(bound(buffered))))

    return run


def _same_but_for_zeros(first: torch.Tensor, second: torch.Tensor) -> bool:
    """A zero may lose its sign: some types have none."""
    differs = bits(first) != bits(second)
    return not any(bits(tensor)[differs].view(tensor.dtype).double().any() for tensor in (first, second))


def _lossy_format(call: Call) -> str | None:
    plain = call.op.made(call.case, call.device) if call.packed else {}
    for name in call.packed:
        packed = find_format(call.values[name].format).packed(plain[name])
        back = packed.unpack()
        if (back.shape, back.dtype) != (packed.shape, packed.dtype) or not _same_but_for_zeros(back, plain[name]):
            return f"has a format, {packed.format}, whose `unpack` does not give {name} back"
    return None


class _Examination:
    def __init__(self, kernel: Kernel, verdict: Verdict, device: torch.device, announce: Announce) -> None:
        self.kernel, self.verdict, self.device, self.announce = kernel, verdict, device, announce
        self.coverage = Coverage(kernel, device)

    def _problem(self, recipe: Recipe, trial: Trial) -> str | None:
        kernel, op = self.kernel, self.coverage.op
        if kernel.formats:
            op.made(recipe.case, self.device)  # So that what fails next is the packing.
        with _backends_code() if kernel.formats else contextlib.nullcontext():
            call = recipe.build(op, self.device)
            if problem := _lossy_format(call):
                return problem
        judge = Judge(call)
        self.announce(self.verdict, trial)
        with _backends_code():
            loaded = symbols.load(kernel, self.verdict)
        bound = functools.partial(bind, _watched(kernel), loaded, self.coverage.platform)
        run = bound(call)
        # A launcher may take a shorter way from its second call on.
        runs = [run, *[run] * kernel.planned, *[through_out(call, bound, in_place=True)] * kernel.in_place]
        return next(filter(None, (judge(kernel, one)[1] for one in runs)), None)

    def attempt(self, role: Role, recipe: Recipe, traits: Traits, suspects: Traits, is_needed: bool = False) -> None:
        trial = Trial(str(recipe), role, sorted(traits), sorted(suspects))
        failure: Failure | None
        try:
            problem = self._problem(recipe, trial)
            failure, reason = "wrong" if problem else None, f"{problem} in its trial at {recipe}"
        except Exception as raised:
            error = raised.__cause__ or raised if isinstance(raised, _KernelError) else raised
            if is_gpu_fault(error):  # It surfaces at whatever waits for the GPU next.
                raise GpuFault(f"raised {describe(error)}") from None
            if error is raised and not may_pass(error):
                if is_needed:
                    raise
                self.announce(self.verdict, None)
                return  # The op cannot make or judge this call; one like it from a caller is reported.
            failure, reason = "starved" if may_pass(error) else "raised", f"its trial raised {describe(error)}"
        self.verdict = self.verdict.after(trial, failure, reason)
        self.announce(self.verdict, None)

    def attempt_if_due(self, role: Role, recipe: Recipe, traits: Traits, is_needed: bool = False) -> None:
        verdict = self.verdict
        new = traits.difference(verdict.passed)
        is_due = bool(new) if role == "variant" else str(recipe) not in verdict.tried
        is_refused = not traits.isdisjoint(verdict.refusals) or self.kernel.refusal_by_build(
            recipe.case, verdict.refusals
        )
        if verdict.status == "available" and is_due and not is_refused:
            self.attempt(role, recipe, traits, new, is_needed)

    def run(self, request: Request) -> Verdict:
        coverage, sample = self.coverage, self.coverage.first()
        call = request.call and coverage.shrunk(request.call)
        first = sample or call
        if first and not self.verdict.passed and request.traits.isdisjoint(self.verdict.refusals):
            traits = coverage.traits(first)
            unusual = frozenset() if sample else traits - coverage.traits(Recipe(coverage.samples[0]))
            self.attempt("first", first, traits, unusual, is_needed=True)
        if self.verdict.status != "available":
            return self.verdict
        if first is None or not self.verdict.passed:
            return replace(self.verdict, status="unverified", reason=AWAITS_CALL, awaits_call=True)
        for name, recipe in coverage.declared(first).items():
            if str(recipe) not in self.verdict.tried:
                self.attempt("declared", recipe, coverage.traits(recipe), frozenset({name}))
        is_urgent, wanted = request.is_urgent and sample is not None, request.traits.union(self.verdict.passed)
        for role, recipe, traits in () if self.verdict.is_complete else coverage.after(first):
            if not is_urgent or traits <= wanted:
                self.attempt_if_due(role, recipe, traits)
        if call and coverage.accepted(call):
            self.attempt_if_due("variant", call, coverage.traits(call), is_needed=True)
        return replace(self.verdict, is_complete=self.verdict.is_complete or not is_urgent)


def examine(
    kernel: Kernel,
    found: Verdict,
    device: torch.device,
    request: Request,
    so_far: Verdict | None = None,
    announce: Announce = lambda verdict, trial: None,
) -> Verdict:
    """Given the verdict on its symbols, try the kernel in this process. What this raises is not the kernel's doing,
    except for `GpuFault`."""
    if found.status != "available":
        return found
    if so_far and so_far.paths == found.paths:
        found = replace(so_far, status="available", reason="", awaits_call=False, libraries=found.libraries)
    announce(found, None)
    with on_device(device):
        return _Examination(kernel, found, device, announce).run(request)
