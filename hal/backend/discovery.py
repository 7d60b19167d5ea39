"""The backends that were loaded, and each op's kernels."""

import functools

from hal.backend.declaration import Backend
from hal.backend.kernel import REFERENCE, Kernel
from hal.base import memo, plugins
from hal.base.logs import warn_once
from hal.errors import ArgumentError, UnknownKernel
from hal.op.definition import Op
from hal.op.registry import registry
from hal.platforms import Platform, devices

_backends: dict[str, Backend] = {}
_looked_at: set[tuple[str, str]] = set()


def backends() -> list[Backend]:
    with plugins.lock:
        for (name, target), plugin in plugins.entry_points().items():
            if (name, target) not in _looked_at:
                _looked_at.add((name, target))
                try:
                    _add(plugin)
                except ArgumentError as error:
                    plugins.fail(name, f"its entry point {target} failed to load: {error}")
        return list(_backends.values())


def _add(backend: object) -> None:
    if not isinstance(backend, Backend):
        raise ArgumentError(f"expected a hal.Backend, got {type(backend).__name__}")
    if _backends.setdefault(backend.name.lower(), backend) is not backend:
        raise ArgumentError(f"another backend is already named {backend.name!r}")
    backend.on_change = memo.forget_choices
    if backend.platform:
        devices.reset()
    for kernel in backend.declared:
        if registry and kernel.op not in registry:
            warn_once(f"{kernel.id} is a kernel of {kernel.op!r}, which is not an op yet; ops: {', '.join(registry)}")


def register(backend: Backend) -> None:
    """Add a backend defined in this process. Its kernels are tried in this process too."""
    with plugins.lock:
        if backend not in backends():
            _add(backend)
            plugins.registered.append(backend)
    memo.forget_choices()


def is_registered_here(kernel: Kernel) -> bool:
    return kernel.backend in plugins.registered


@functools.cache
def reference_of(op: Op) -> Kernel:
    strided, extras = frozenset(op.never_copied), frozenset((*op.contract.extras, *op.contract.features))
    return Kernel(op=op.name, id=REFERENCE, function=op.reference, determinism="batch", strided=strided, extras=extras)


def declared_for(op_name: str, platform: Platform | None = None) -> list[Kernel]:
    """With a platform, other vendors' backends are left out, and their modules stay unloaded."""
    wanted = (backend for backend in backends() if platform is None or backend.serves(platform))
    return [kernel for backend in wanted for kernel in backend.kernels_of(op_name)]


def kernels_of(op: Op, platform: Platform | None = None) -> list[Kernel]:
    return [*declared_for(op.name, platform), reference_of(op)]


def find_declared(op_name: str, kernel_id: str) -> Kernel | None:
    owners = (backend for backend in backends() if kernel_id.lower().startswith(f"{backend.name.lower()}."))
    kernels = (kernel for backend in owners for kernel in backend.kernels_of(op_name))
    return next((kernel for kernel in kernels if kernel.id.lower() == kernel_id.lower()), None)


def find_kernel(op: Op, kernel_id: str) -> Kernel:
    if kernel := reference_of(op) if kernel_id.lower() == REFERENCE else find_declared(op.name, kernel_id):
        return kernel
    valid = ", ".join(kernel.id for kernel in kernels_of(op))
    unloaded = "".join(f"; {name}: {reason}" for name, reason in plugins.failures.items())
    raise UnknownKernel(f"{op.name} has no kernel {kernel_id!r}; valid: {valid}{unloaded}")


def reset() -> None:
    _backends.clear()
    _looked_at.clear()
