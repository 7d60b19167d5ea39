"""Finds the symbols that a kernel needs."""

import functools
import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from hal.backend import OWN_PACKAGE, Kernel, library_of
from hal.errors import describe, is_out_of_memory
from hal.logs import plain
from hal.probe.verdict import Finding, Verdict

Homes = Mapping[str, Sequence[int]]
"""For each symbol, the indexes of the homes to try, in order."""

_TORCH_OPS = "torch.ops."


def is_installed(library: str) -> bool:
    """Looks for a top-level package without importing it."""
    if library in sys.modules:
        return sys.modules[library] is not None
    try:
        return importlib.util.find_spec(library) is not None
    except (ImportError, ValueError):
        return False


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()


def installed_version(library: str) -> str:
    # Several share a namespace package such as `cuda`; always take the same one.
    for distribution in sorted(_distributions().get(library, ())):
        try:
            return plain(importlib.metadata.version(distribution))
        except importlib.metadata.PackageNotFoundError:
            continue
    return ""


def fetch(home: str) -> Any:
    """The object at "module", "module:attribute.path" or "module:torch.ops.namespace.name"."""
    module, _, path = home.partition(":")
    found: Any = importlib.import_module(module)
    if path.startswith(_TORCH_OPS):
        found, path = torch.ops, path.removeprefix(_TORCH_OPS)
    for attribute in path.split(".") if path else ():
        found = getattr(found, attribute)
    if found is None:  # What libraries put in the place of an optional function.
        raise AttributeError(path)
    return found


def load(kernel: Kernel, verdict: Verdict) -> dict[str, Any]:
    return {symbol: fetch(homes[verdict.homes[symbol]]) for symbol, homes in kernel.needs.items()}


class Importer:
    """Imports each module at most once, and remembers how that went."""

    def __init__(
        self, fatal: Mapping[str, Finding] | None = None, announce: Callable[[str | None], None] = lambda module: None
    ) -> None:
        """`fatal` names the modules that ended or stalled an earlier process; `announce` hears of each import."""
        self._findings = dict(fatal or {})
        self._announce = announce
        self._op_providers: dict[str, str] = {}

    def resolve(self, kernel: Kernel, homes: Homes) -> Verdict:
        """Available, with the homes that work, or the verdict on the first symbol that has none."""
        libraries: dict[str, Finding] = {}
        found: dict[str, int] = {}
        for symbol, indexes in homes.items():
            misses = []
            for index in indexes:
                home = kernel.needs[symbol][index]
                finding = libraries[library_of(home)] = self._library(kernel, library_of(home))
                if finding.status == "available":
                    finding = self._symbol(home, kernel.needs[symbol])
                if finding.status == "available":
                    found[symbol] = index
                    break
                if finding.status == "unverified" or finding.missing_module:
                    libraries[home.partition(":")[0]] = finding  # So that the verdict does not outlast its cause.
                misses.append(finding)
            else:
                status = min((miss.status for miss in misses), key=("unverified", "broken", "absent").index)
                reason = "; ".join(dict.fromkeys(miss.reason for miss in misses if miss.status == status))
                return Verdict(status, reason, libraries=libraries)
        libraries.pop(OWN_PACKAGE, None)
        return Verdict("available", homes=found, libraries=libraries)

    def _library(self, kernel: Kernel, name: str) -> Finding:
        finding = self._import(name)
        known = kernel.backend.libraries.get(name) if kernel.backend else None
        if finding.status == "available" and known and known.identify:
            try:
                impostor = known.identify(sys.modules[name])
            except Exception as error:
                return Finding("broken", f"identifying {name} raised {describe(error)}", finding.version)
            if impostor:
                return Finding("absent", plain(impostor))
        return finding

    def _symbol(self, home: str, alternatives: Sequence[str]) -> Finding:
        module, _, path = home.partition(":")
        finding = self._import(module)
        if finding.status != "available":
            return finding
        missing = Finding("absent", f"{module} has no {path}")
        # torch.ops is shared: an op that another home registered would be missing where only this one is imported.
        provider = self._op_providers.get(path.removeprefix(_TORCH_OPS).replace(".", "::", 1))
        if provider and provider != library_of(home) and provider in map(library_of, alternatives):
            return missing
        try:
            fetch(home)
        except AttributeError:
            return missing
        except Exception as error:
            return Finding("broken", f"looking up {path} in {module} raised {describe(error)}")
        return finding

    def _import(self, module: str) -> Finding:
        if module not in self._findings:
            ops_before = set(torch._C._dispatch_get_all_op_names())
            self._announce(module)
            self._findings[module] = _try_import(module)
            self._announce(None)
            for name in set(torch._C._dispatch_get_all_op_names()) - ops_before:
                self._op_providers[name] = library_of(module)
        return self._findings[module]


def _try_import(module: str) -> Finding:
    library = library_of(module)
    try:
        imported = importlib.import_module(module)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        missing = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
        if missing and f"{module}.".startswith(f"{missing}."):
            return Finding(
                "absent", f"{library} is not installed" if missing == library else f"{library} has no {module}"
            )
        return Finding(
            "unverified" if is_out_of_memory(error) else "broken",
            f"importing {module} raised {describe(error)}",
            installed_version(library),
            "" if is_installed(library_of(missing) or library) else library_of(missing),
        )
    return Finding("available", version=_version_of(imported) if module == library != OWN_PACKAGE else "")


def _version_of(module: ModuleType) -> str:
    version = vars(module).get("__version__")
    return plain(version) if isinstance(version, str) else installed_version(module.__name__)
