"""The last step of the probe: run the kernel once and compare."""

from dataclasses import replace

import torch

from hal.arguments import Case
from hal.backend import Kernel
from hal.binding import bind
from hal.comparison import Judge
from hal.definition import META, Op, label, registry
from hal.errors import describe, is_out_of_memory, must_propagate
from hal.platforms import Platform, on_device, platform_of
from hal.probe import symbols
from hal.probe.verdict import Verdict


def smallest_sample(op: Op, kernel: Kernel, platform: Platform, device: torch.device = META) -> Case | None:
    accepted = (case for case in op.contract.samples if not kernel.refusal(platform, op.build(case, device)))
    return next(accepted, None)


def _problem(kernel: Kernel, verdict: Verdict, case: Case, device: torch.device) -> str | None:
    call = registry[kernel.op].build(case, device)
    judge = Judge(call)
    run = bind(kernel, symbols.load(kernel, verdict), platform_of(device), call)
    _, problem = judge(kernel, run)
    if kernel.planned and not problem:  # A plan may take a shorter way from its second call on.
        _, problem = judge(kernel, run)
    return problem and f"{problem} in its trial at {label(case)}"


def _refusals(kernel: Kernel, verdict: Verdict, case: Case, device: torch.device) -> dict[str, str]:
    found = {}
    for fields in kernel.may_refuse:
        try:
            problem = _problem(kernel, verdict, {**case, **fields}, device)
        except Exception as error:
            if must_propagate(error):
                raise
            problem = describe(error)
        if problem:
            found[label(fields)] = problem
    return found


def examine(kernel: Kernel, verdict: Verdict, device: torch.device, case: Case | None) -> Verdict:
    """Given the verdict on its symbols, try the kernel in this process, on `case` or else on a sample."""
    if verdict.status != "available":
        return verdict
    try:
        with on_device(device):
            case = case or smallest_sample(registry[kernel.op], kernel, platform_of(device), device)
            if case is None:
                reason = "accepts none of the op's samples, so it is tried on the first call that it accepts"
                return replace(verdict, status="unverified", reason=reason, awaits_call=True)
            problem = _problem(kernel, verdict, case, device)
            if problem:
                return replace(verdict, status="broken", reason=problem)
            return replace(verdict, refusals=_refusals(kernel, verdict, case, device))
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        reason = f"its trial raised {describe(error)}"
        return replace(verdict, status="unverified" if is_out_of_memory(error) else "broken", reason=reason)
