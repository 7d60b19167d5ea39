"""Finds the backends, and lists each op's kernels."""

import functools
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path

from hal import memo
from hal.backend import REFERENCE, Backend, Kernel
from hal.definition import Op, registry
from hal.errors import ArgumentError, UnknownKernel, describe
from hal.logs import warn_once

ENTRY_POINT_GROUP = "hal.backends"

_lock = memo.ForkSafeLock()
_started = False
_backends: dict[str, Backend] = {}
_registered_here: set[Backend] = set()
failures: dict[str, str] = {}
"""Why a backend could not be loaded, by its name."""


def shadowing(package: str) -> str | None:
    """The cause, if `import ops` or `import backends` would find another project's package."""
    ours = Path(__file__).resolve().parent.parent / package
    if package in sys.modules:
        module = sys.modules[package]
        origin = getattr(module, "__file__", None) or repr(module)
    else:
        spec = importlib.util.find_spec(package)
        origin = (spec.origin or repr(spec)) if spec else None
    if origin is None or Path(origin).resolve().parent == ours:
        return None
    return (
        f"`import {package}` finds {origin}, which shadows kernel-hal's package in {ours}; "
        "rename or uninstall the other one"
    )


def backends() -> list[Backend]:
    global _started
    with _lock:
        if not _started:
            _started = True  # Before loading: a plugin may call back into hal as it is imported.
            try:
                _discover()
            except BaseException:
                _started = False
                raise
        return list(_backends.values())


def _discover() -> None:
    from stevedore import NamedExtensionManager  # Only now: it slows `import hal`.

    def reraise(manager: object, entry_point: object, error: BaseException) -> None:
        raise error

    def load(name: str, target: str) -> object:
        # A manager each, because one manager gives up on all its plugins at an AssertionError or SystemExit.
        class OneTarget(NamedExtensionManager):  # type: ignore[type-arg]
            def list_entry_points(self) -> list:  # type: ignore[type-arg]
                return [point for point in super().list_entry_points() if point.value == target]

        return OneTarget(ENTRY_POINT_GROUP, [name], on_load_failure_callback=reraise)[name].plugin

    cause = shadowing("backends") or shadowing("ops")
    if cause:
        _fail("built-in backends", cause)
    points = {(p.name, p.value) for p in NamedExtensionManager(ENTRY_POINT_GROUP, []).list_entry_points()}
    loaders: dict[tuple[str, str], Callable[[], object]] = {p: functools.partial(load, *p) for p in points}
    # A checkout that is not installed has no entry points.
    for module in pkgutil.iter_modules([str(Path(__file__).resolve().parent.parent / "backends")]):
        point = module.name, f"backends.{module.name}:backend"
        if cause:
            loaders.pop(point, None)
        elif module.ispkg:
            loaders.setdefault(point, functools.partial(_import_built_in, module.name))
    for name, target in sorted(loaders, key=lambda point: (not point[1].startswith("backends."), point)):
        try:
            _add(loaders[name, target]())
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            _fail(name, f"its entry point {target} failed to load: {describe(error)}")


def _import_built_in(name: str) -> object:
    return importlib.import_module(f"backends.{name}").backend


def _fail(name: str, reason: str) -> None:
    failures[name] = reason
    warn_once(f"skipping {name}: {reason}")


def _add(backend: object) -> Backend:
    if not isinstance(backend, Backend):
        raise ArgumentError(f"expected a hal.Backend, got {type(backend).__name__}")
    if _backends.setdefault(backend.name.lower(), backend) is not backend:
        raise ArgumentError(f"another backend is already named {backend.name!r}")
    backend.on_change = memo.forget_choices
    for kernel in backend.kernels:
        if registry and kernel.op not in registry:
            warn_once(f"{kernel.id} is a kernel of {kernel.op!r}, which is not an op; ops: {', '.join(registry)}")
    return backend


def register(backend: Backend) -> None:
    """Add a backend defined in this process. Its kernels are tried in this process too."""
    with _lock:
        if backend not in backends():
            _registered_here.add(_add(backend))
    memo.forget_choices()


def is_registered_here(kernel: Kernel) -> bool:
    return kernel.backend in _registered_here


@functools.cache
def reference_of(op: Op) -> Kernel:
    strided, extras = frozenset(op.contract.large), frozenset(op.contract.extras)
    return Kernel(op=op.name, id=REFERENCE, function=op.reference, determinism="batch", strided=strided, extras=extras)


def kernels_of(op: Op) -> list[Kernel]:
    declared = [kernel for backend in backends() for kernel in backend.kernels if kernel.op == op.name]
    return [*declared, reference_of(op)]


def find_kernel(op: Op, kernel_id: str) -> Kernel:
    kernels = kernels_of(op)
    for kernel in kernels:
        if kernel.id.lower() == kernel_id.lower():
            return kernel
    unloaded = "".join(f"; {name}: {reason}" for name, reason in failures.items())
    raise UnknownKernel(f"{op.name} has no kernel {kernel_id!r}; valid: {', '.join(k.id for k in kernels)}{unloaded}")


def reset() -> None:
    global _started
    _started = False
    _backends.clear()
    _registered_here.clear()
    failures.clear()
