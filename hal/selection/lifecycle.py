"""Preparing ops ahead of time, and the point after which nothing is probed."""

from collections.abc import Iterable

import torch

from hal.backend import discovery
from hal.backend.binding import bind
from hal.backend.kernel import Kernel
from hal.base import memo, plugins
from hal.base.failures import describe, must_propagate
from hal.base.logs import warn_once
from hal.errors import HalError, NoKernel
from hal.op.definition import Op
from hal.op.registry import find_op, registry
from hal.plans import store
from hal.platforms import Platform
from hal.platforms.devices import is_capturing, on_device, platform_of, resolve_device
from hal.probe import prober, symbols
from hal.probe.coverage import Coverage
from hal.selection import policies, set_aside
from hal.selection.policies import Policy

_frozen = False
_prepared: set[tuple[Op, Platform, prober.Disabled]] = set()
_called: dict[tuple[Op, torch.device, prober.Disabled], dict[Kernel, None]] = {}
"""The kernels that calls have chosen among. A call has only the best ones probed, and `freeze` sees to the rest."""


def is_frozen() -> bool:
    return _frozen


def why_no_probe(device: torch.device) -> str | None:
    return "after hal.freeze()" if _frozen else "during graph capture" if is_capturing(device) else None


def note_use(op: Op, device: torch.device, policy: Policy, only: Kernel | None = None) -> list[Kernel]:
    """Returns the op's kernels that may be probed now. Where none may be, it must have been prepared or called."""
    platform, obstacle = platform_of(device), why_no_probe(device)
    if obstacle is None:
        kernels = [only] if only else discovery.kernels_of(op, platform)
        _prepared.add((op, platform, policy.disable))
        _called.setdefault((op, device, policy.disable), {}).update(dict.fromkeys(kernels))
        return kernels
    if not any(prepared[:2] == (op, platform) for prepared in list(_prepared)):
        raise NoKernel(
            f"{op.name} has not been prepared on {platform}, and nothing is probed {obstacle}: "
            f"call hal.prepare([{op.name!r}]) first"
        )
    return []


def is_put_off(kernel: Kernel, platform: Platform, disabled: prober.Disabled) -> bool:
    """Whether its op's first call left some of its trials for later."""
    verdict = prober.known(kernel, platform, disabled)
    if _frozen or (verdict and (verdict.is_complete or verdict.status != "available")):
        return False
    return any(kernel in kernels and platform_of(key[1]) == platform for key, kernels in list(_called.items()))


def _due(kernels: Iterable[Kernel], platform: Platform, disabled: prober.Disabled) -> list[Kernel]:
    """All but the `on_demand` ones that are installed, and that no call, policy or plan has chosen."""
    policy, planned = policies.current(), store.winners(platform)

    def can_wait(kernel: Kernel) -> bool:
        is_named = policy.forced(kernel.op) == kernel.id or (kernel.op, kernel.id) in planned
        is_chosen = is_named or prober.is_loaded(kernel, platform, disabled)
        return not is_chosen and all(map(symbols.is_installed, kernel.libraries))

    return [kernel for kernel in kernels if not (kernel.on_demand and can_wait(kernel))]


def prepare(ops: Iterable[str] | None = None, device: torch.device | str | int | None = None) -> None:
    """Probe and import the kernels of these ops (default: all) now, for `device` (default: the current GPU)."""
    discovery.backends()
    chosen = list(registry.values()) if ops is None else [find_op(n) for n in ([ops] if isinstance(ops, str) else ops)]
    if not registry:
        raise HalError(plugins.shadowing("ops") or "no op is defined yet, so import ops first")
    place, disabled = resolve_device(device), policies.current().disable
    platform = platform_of(place)
    obstacle = why_no_probe(place)
    if obstacle:
        unprepared = [op.name for op in chosen if (op, platform, disabled) not in _prepared]
        if unprepared:
            raise HalError(f"cannot prepare {', '.join(unprepared)} {obstacle}")
        return
    set_aside.retry_all()
    store.local()  # A plan that cannot be read should fail now, not at the first call.
    kernels = [kernel for op in chosen for kernel in discovery.kernels_of(op, platform)]
    prober.probe(_due(kernels, platform, disabled), place, disabled, retry=True)
    for op in chosen:
        _prepared.add((op, platform, disabled))
        for kernel in _load_available(op, platform, disabled):
            if place.type != "cpu":
                _warm_up(op, kernel, place, disabled)


def _load_available(op: Op, platform: Platform, disabled: prober.Disabled) -> list[Kernel]:
    kernels = _due(discovery.kernels_of(op, platform), platform, disabled)
    verdicts = ((kernel, prober.known(kernel, platform, disabled)) for kernel in kernels)
    available = [kernel for kernel, verdict in verdicts if verdict and verdict.status == "available"]
    return [kernel for kernel in available if prober.load(kernel, platform, disabled) is not None]


def _warm_up(op: Op, kernel: Kernel, device: torch.device, disabled: prober.Disabled) -> None:
    """Libraries create handles and load modules on their first call, which graph capture forbids."""
    platform = platform_of(device)
    try:
        with on_device(device), torch.no_grad():
            recipe = Coverage(kernel, device).first()
            if recipe is None:
                return
            call = recipe.build(op, device)
            symbols = prober.load(kernel, platform, disabled) or {}
            call.pass_tensors_to(bind(kernel, symbols, platform, call, pdl=policies.current().pdl))
    except Exception as error:
        if must_propagate(error):
            raise
        warn_once(f"{kernel.id} passed the probe for {op.name}, but here it raised {describe(error)}")


def freeze() -> None:
    """From here on nothing is probed, imported or timed, and a kernel's error is not hidden by a fallback."""
    global _frozen
    if _frozen:
        return
    discovery.backends()
    store.local()
    disabled_now = policies.current().disable
    for device, disabled in dict.fromkeys(key[1:] for key in list(_called)):
        kernels = [k for key, called in list(_called.items()) if key[1:] == (device, disabled) for k in list(called)]
        prober.probe(_due(kernels, platform_of(device), disabled | disabled_now), device, disabled | disabled_now)
    for op, platform, disabled in list(_prepared):
        _load_available(op, platform, disabled | disabled_now)  # New shapes may choose any of them.
    set_aside.retry_all()
    _frozen = True
    memo.forget_choices()


def reset() -> None:
    global _frozen
    _frozen = False
    _prepared.clear()
    _called.clear()
