"""The state of every library and kernel on a device."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from hal import discovery, policies
from hal.backend import OWN_PACKAGE, Kernel
from hal.definition import Op
from hal.platforms import platform_of
from hal.probe import prober, symbols
from hal.probe.verdict import Finding, Verdict
from hal.version import __version__


def survey(
    ops: Sequence[Op], device: torch.device, only: Sequence[str] = (), refresh: bool = False
) -> dict[Kernel, Verdict]:
    """`only` names backends or kernel ids."""
    disabled, platform = policies.current().disable, platform_of(device)
    policies.warn_of_unknown_disabled(disabled)
    wanted = {name.lower() for name in only}
    kernels = [
        kernel
        for op in ops
        for kernel in discovery.kernels_of(op)
        if not wanted or wanted & {kernel.id.lower(), kernel.backend.name.lower() if kernel.backend else ""}
    ]
    prober.probe(kernels, device, disabled, refresh=refresh)
    return {kernel: prober.known(kernel, platform, disabled) or Verdict("unverified") for kernel in kernels}


def _finding(name: str, verdicts: dict[Kernel, Verdict]) -> Finding:
    if name.lower() in policies.current().disable:
        return Finding("disabled", "named in HAL_DISABLE", symbols.installed_version(name))
    if not symbols.is_installed(name):
        return Finding("absent", "not installed")
    for verdict in verdicts.values():
        if name in verdict.libraries:
            return verdict.libraries[name]
    return Finding("unverified", "not imported, since no kernel came to need it", symbols.installed_version(name))


def _libraries(verdicts: dict[Kernel, Verdict], device: torch.device) -> dict[str, dict[str, str]]:
    libraries = {"torch": {"status": "available", "version": str(torch.__version__), "reason": "", "fix": ""}}
    for kernel, verdict in verdicts.items():
        if kernel.backend is None or kernel.unsupported_on(platform_of(device)):
            continue
        for name in kernel.libraries:
            if name == OWN_PACKAGE:
                continue
            if name not in libraries:
                finding = _finding(name, verdicts)
                libraries[name] = {
                    "status": finding.status,
                    "version": finding.version,
                    "reason": finding.reason,
                    "fix": "",
                }
            # A library that imports may still lack a symbol, or code for this GPU.
            lets_down = verdict.status in ("absent", "broken") and list(verdict.libraries)[-1:] == [name]
            if libraries[name]["status"] in ("absent", "broken") or lets_down:
                known = kernel.backend.libraries.get(name)
                libraries[name]["fix"] = (
                    known.install if known and known.install else f"install a build of {name} for this machine"
                )
    others = {name for kernel in verdicts for name in kernel.libraries} - {*libraries, OWN_PACKAGE}
    for name in sorted(filter(symbols.is_installed, others)):
        reason = f"no kernel uses it on {platform_of(device).vendor}:{platform_of(device).arch}"
        libraries[name] = {
            "status": "unsupported",
            "version": symbols.installed_version(name),
            "reason": reason,
            "fix": "",
        }
    return libraries


def machine(verdicts: dict[Kernel, Verdict], device: torch.device) -> dict[str, Any]:
    """The part that the commands' JSON has in common."""
    return {
        "schema": 1,
        "kernel_hal": __version__,
        "python": sys.version.split()[0],
        "platform": {**asdict(platform_of(device)), "device": str(device)},
        "libraries": _libraries(verdicts, device),
        "backends": {
            **{backend.name: {"status": "loaded", "reason": ""} for backend in discovery.backends()},
            **{
                f"{name} (not loaded)" if name in {b.name for b in discovery.backends()} else name: {
                    "status": "broken",
                    "reason": reason,
                }
                for name, reason in discovery.failures.items()
            },
        },
    }
