"""Ranks an op's kernels for one call: the forced one, else the plan's, else by priority."""

import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from hal.backend import discovery
from hal.backend.kernel import DETERMINISM, Kernel
from hal.base import plugins
from hal.base.failures import describe
from hal.base.layout import is_dense
from hal.base.logs import info_once, plain, warn_once
from hal.op.arguments import label
from hal.op.call import Call
from hal.op.definition import Op
from hal.op.inputs import META
from hal.op.registry import find_op
from hal.plans import store
from hal.plans.format import Entry
from hal.platforms import Platform
from hal.platforms.devices import platform_of
from hal.probe import prober
from hal.probe.verdict import Verdict
from hal.selection import lifecycle, policies, set_aside
from hal.selection.explanation import Candidate, Explanation
from hal.selection.policies import Policy
from hal.version import __version__

NOT_PROBED = "it has not been probed or imported, and cannot be now: call hal.prepare first"
NOT_DEMANDED = "it is probed only on demand, and cannot be now: make this call before hal.freeze()"
# Under "batch", kernels are judged with every batch dimension at these sizes instead of the call's own.
_REPRESENTATIVE_SIZES = (16, 1, 4099)


@functools.lru_cache(maxsize=256)
def _representatives(op: Op, fixed: tuple[tuple[str, Hashable], ...]) -> list[Call]:
    return [op.build({**dict(fixed), **dict.fromkeys(op.batch_dims, size)}, META) for size in _REPRESENTATIVE_SIZES]


def _representatives_of(call: Call) -> list[Call]:
    batch_dims = call.op.batch_dims
    return _representatives(call.op, tuple(item for item in call.case.items() if item[0] not in batch_dims))


def _layout_refusal(kernel: Kernel, call: Call) -> str | None:
    for name, tensor in call.tensors.items():
        is_taken_as_it_is = name in call.op.never_copied or name in call.packed
        if is_taken_as_it_is and name not in kernel.strided and not is_dense(tensor):
            return f"needs {name} contiguous and 16-byte aligned, and {name} is never copied"
    return None


def _obstacle(kernel: Kernel, verdict: Verdict | None, call: Call, platform: Platform, policy: Policy) -> str | None:
    """Why the kernel is out before it is asked about the arguments."""
    if verdict is not None and verdict.status != "available" and not verdict.awaits_call:
        return verdict.reason if verdict.status == "disabled" else f"{verdict.status}: {verdict.reason}"
    if call.records_gradients and not kernel.is_reference:
        return "autograd is recording for an input, and only the reference has gradients"
    needs_import = not prober.is_loaded(kernel, platform, policy.disable)
    if lifecycle.is_frozen() and (verdict is None or (needs_import and not verdict.awaits_call)):
        return kernel.refusal(platform, call) or NOT_DEMANDED if kernel.on_demand else NOT_PROBED
    agreement = store.agreements.get(platform)
    agreed = agreement.kernels.get((kernel.op, kernel.id)) if agreement else {}
    if agreed is None:
        return "not every rank has it"
    if refusal := prober.refusal(kernel, call, {**(verdict.refusals if verdict else {}), **agreed}):
        return refusal
    if DETERMINISM.index(kernel.determinism) < DETERMINISM.index(policy.determinism):
        return f'its determinism is "{kernel.determinism}", and "{policy.determinism}" is asked for'
    if policy.determinism == "none" and not policy.forced(kernel.op) and not agreement:
        return set_aside.reason_for(kernel, call)
    return None


def _assess(kernel: Kernel, call: Call, platform: Platform, policy: Policy) -> Candidate:
    """On the assumption that it passes the trials that it still awaits."""
    verdict = prober.known(kernel, platform, policy.disable)
    candidate = Candidate(kernel.id, _obstacle(kernel, verdict, call, platform, policy), kernel)
    if candidate.reason or kernel.is_reference:
        return candidate
    judged = _representatives_of(call) if policy.determinism == "batch" else [call]
    reasons = [kernel.refusal(platform, one) for one in judged]
    reason = next(filter(None, reasons), None)
    if reason and not all(reasons):
        reason = f'under "batch" a kernel must take every batch size: {reason}'
    if not reason and call not in judged and (refusal := kernel.refusal(platform, call)):
        # If it takes these sizes laid out densely, it objects to the strides, and another kernel may serve.
        reason = None if kernel.refusal(platform, call.op.build(call.case, META)) else refusal
    candidate.reason = reason or _layout_refusal(kernel, call)
    if candidate.reason:
        return candidate
    try:
        candidate.priority = kernel.priority_for(platform, judged[0])
        candidate.lossy = any(kernel.is_lossy(platform, one) for one in judged)
    except Exception as error:
        candidate.reason = f"its `priority` or `lossy` raised {describe(error)}"
        return candidate
    option = call.op.contract.lossy_option
    allowed = call.values[option] if option else None
    if candidate.lossy and allowed is False:
        candidate.reason = f"it is lossy, and the call says {option}=False"
    elif candidate.lossy and not allowed and kernel.op not in policy.lossy:
        candidate.reason = f"it is lossy, and the policy's `lossy` does not name {kernel.op}"
    return candidate


def versions_of(verdicts: Iterable[Verdict | None]) -> dict[str, str]:
    versions = {"kernel-hal": __version__, "torch": str(torch.__version__)}
    for verdict in filter(None, verdicts):
        versions.update({name: finding.version for name, finding in verdict.libraries.items() if finding.version})
    return versions


def _apply_plan(why: Explanation, entries: Sequence[Entry], invariant: bool) -> None:
    """Move the plan's choice to the front. Several entries, as under "batch", each have a vote."""
    for candidate in why.candidates:
        problem = next(filter(None, (entry.rejected.get(candidate.kernel) for entry in entries)), None)
        if problem and candidate.reason is None:
            candidate.reason = f"in tuning it {plain(problem)}"
        if not invariant:
            candidate.time_us = entries[0].times_us.get(candidate.kernel)
            tactic = entries[0].tactics.get(candidate.kernel)
            if tactic in candidate.declared.tactics:
                candidate.tactic = tactic
            elif tactic:
                valid = ", ".join(candidate.declared.tactics) or "none"
                warn_once(f"{why.op}: the plan's tactic {tactic!r} is not one of {candidate.kernel}'s; valid: {valid}")
    eligible = {candidate.kernel: candidate for candidate in why.eligible}
    if why.basis != "priority" or not eligible:
        return
    measured = {kernel for entry in entries for kernel in entry.preference}
    if any(candidate.lossy and kernel not in measured for kernel, candidate in eligible.items()):
        why.notes.append("the plan was tuned without the lossy kernel that is now allowed")
        return
    votes = Counter(next((kernel for kernel in entry.preference if kernel in eligible), "") for entry in entries)
    winner = max(eligible, key=votes.__getitem__)
    if votes[winner]:
        why.candidates.sort(key=lambda candidate: candidate.kernel != winner)
        why.basis = "plan"
    if not invariant and entries[0].winner and entries[0].winner not in eligible:
        reasons = {candidate.kernel: candidate.reason for candidate in why.candidates}
        note = (
            f"the plan's {entries[0].winner} is not eligible: {reasons.get(entries[0].winner, 'no such kernel here')}"
        )
        why.notes.append(note)
        warn_once(f"{why.op}: {note}", key=(why.op, entries[0].winner, "ineligible"))


def _hopeful_ranking(
    call: Call, platform: Platform, policy: Policy, kernels: Sequence[Kernel], barred: dict[Kernel, str], use_plan: bool
) -> Explanation:
    candidates = [
        Candidate(kernel.id, barred[kernel], kernel) if kernel in barred else _assess(kernel, call, platform, policy)
        for kernel in kernels
    ]
    candidates.sort(key=lambda candidate: (not candidate.lossy, -candidate.priority))
    versions = versions_of(prober.known(kernel, platform, policy.disable) for kernel in kernels)
    basis = "force" if policy.forced(call.op.name) else "autograd" if call.records_gradients else "priority"
    why = Explanation(call.op.name, platform, label(call.case), candidates, basis, [], versions)
    why.notes += [f"skipping {name}: {reason}" for name, reason in plugins.failures.items()]
    if use_plan:
        entries, notes = store.entries_for(call, platform, policy.determinism, versions)
        why.notes += notes
        if entries:
            _apply_plan(why, entries, policy.determinism == "batch")
    why.candidates.sort(key=lambda candidate: candidate.reason is not None)
    return why


def _without_trials(untried: Sequence[Kernel], why: Explanation, policy: Policy) -> dict[Kernel, str]:
    """Those that are out while nothing may be probed. One that had all its trials serves a variant unforeseen."""
    barred = {}
    for kernel in untried:
        verdict = prober.known(kernel, why.platform, policy.disable)
        if verdict and verdict.awaits_call:
            barred[kernel] = "it accepts no sample, and has not been tried on a call: make this call beforehand"
        elif verdict is None or lifecycle.is_put_off(kernel, why.platform, policy.disable):
            barred[kernel] = NOT_PROBED
    # During capture a child process does no harm, and the wait is better than the reference or other bits.
    others = [c for c in why.eligible if c.declared not in barred and not c.declared.is_reference]
    if others and policy.determinism == "none":
        return barred
    return {k: reason for k, reason in barred.items() if not lifecycle.is_put_off(k, why.platform, policy.disable)}


def rank(
    call: Call,
    device: torch.device,
    policy: Policy,
    use_plan: bool = True,
    all_vendors: bool = False,
    only_best: bool = False,
    with_trials: bool = True,
) -> Explanation:
    """Probes what has to be. `device` is the call's, except for a call made of meta tensors.

    With `only_best`, kernels are probed best first until one passes, and those after it may yet fail. Without
    trials, any may.
    """
    op, platform, disabled = call.op, platform_of(device), policy.disable
    forced_id = policy.forced(op.name)
    forced = discovery.find_kernel(op, forced_id) if forced_id else None
    policies.warn_of_unknown_disabled(disabled)
    wanted = [] if call.records_gradients else lifecycle.note_use(op, device, policy, only=forced)
    # Reading a verdict walks its library's files, so a first call reads only those that it comes to need.
    if only_best and (not wanted or store.has_entries(op.name, platform)):  # A plan holds for certain versions.
        put_off = (k for k in discovery.kernels_of(op, platform) if lifecycle.is_put_off(k, platform, disabled))
        prober.recall(wanted or put_off, device, disabled)
    # One that is tried in this process could not be later, during capture.
    here = (kernel for kernel in wanted if discovery.is_registered_here(kernel) and not kernel.on_demand)
    prober.probe(here if only_best else wanted, device, disabled)
    kernels = discovery.kernels_of(
        op, None if all_vendors or (forced and forced.unsupported_on(platform)) else platform
    )
    barred = {kernel: f"{forced_id} is forced" for kernel in kernels if forced not in (None, kernel)}

    def is_untried(kernel: Kernel) -> bool:
        return prober.awaits_trial(kernel, prober.known(kernel, platform, disabled), platform, call)

    while True:
        why = _hopeful_ranking(call, platform, policy, kernels, barred, use_plan)
        eligible = [candidate.declared for candidate in why.eligible]
        untried = list(filter(is_untried, eligible[:1] if only_best else eligible))
        if untried and not wanted:
            if more := _without_trials(list(filter(is_untried, eligible)), why, policy):
                barred |= more
                continue
            untried = [kernel for kernel in untried if lifecycle.is_put_off(kernel, platform, disabled)]
        if not (untried and with_trials):
            break
        prober.probe(untried, device, disabled, call=call)
    if only_best and not lifecycle.is_frozen() and NOT_PROBED in barred.values():
        info_once(f"{op.name} is captured before all its kernels were probed; call hal.prepare first to get the best")
    _refuse_unsafe_choice(why, call, policy)
    return why


def _refuse_unsafe_choice(why: Explanation, call: Call, policy: Policy) -> None:
    """Two cases where the next kernel in line is no remedy."""
    if not why.eligible:
        return
    best, reason = why.eligible[0].declared, None
    if best.is_reference and any(candidate.reason == NOT_PROBED for candidate in why.candidates):
        reason = "it would stand in for kernels that were not prepared: call hal.prepare first"
    elif best.is_reference and any(candidate.reason == NOT_DEMANDED for candidate in why.candidates):
        reason = "it would stand in for a kernel that is probed on demand: make this call before hal.freeze()"
    elif policy.determinism == "batch" and (refusal := best.refusal(why.platform, call)):
        reason = f'{best.id} declares "batch" yet refuses this batch ({refusal}), and another would change the bits'
    for candidate in why.eligible if reason else ():
        candidate.reason = reason


def _staged(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    out = kwargs.pop("out", None) if op.results else None
    call, stage = op.call(*args, **kwargs), op.contract.stage
    return op.checked(call.values | ({op.positional[0]: call.pass_to(stage)} if stage else {}), out)


def explain(op: str, /, *args: Any, **kwargs: Any) -> Explanation:
    """Which kernel `ops.call(op, *args, **kwargs)` would run, and why not the others."""
    discovery.backends()
    call = _staged(find_op(op), args, kwargs)
    return rank(call, call.device, policies.current(), all_vendors=True)
