"""What every stand-in library has in common: the STANDIN_* switches and ways to fail."""

import functools
import os
import sys

import torch


def _listed_in(variable):
    return {item.strip() for item in os.environ.get(variable, "").split(",")}


def architecture(default):
    return os.environ.get("STANDIN_ARCH") or default


def is_broken(library_name):
    return library_name in _listed_in("STANDIN_BROKEN")


def is_newer(library_name):
    return library_name in _listed_in("STANDIN_NEWER")


def require(condition, message, error=RuntimeError):
    if not condition:
        raise error(message)


def abort_unless(condition, message):
    """Stand for abort(), a host crash or a device fault: nothing a caller could catch and survive."""
    if not condition:
        print(f"stand-in abort: {message}", file=sys.stderr, flush=True)
        os.abort()


def exit_with(status, message):
    print(message, file=sys.stderr, flush=True)
    os._exit(status)


def require_dtype(dtype, error=RuntimeError, **tensors):
    for name, tensor in tensors.items():
        require(tensor.dtype == dtype, f"{name} must be {dtype}, got {tensor.dtype}", error)


def require_shape(name, tensor, shape, error=RuntimeError):
    require(tensor.shape == shape, f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}", error)


def require_contiguous(error=RuntimeError, **tensors):
    for name, tensor in tensors.items():
        require(tensor.is_contiguous(), f"{name} must be contiguous", error)


class Library:
    """One importable stand-in. Creating it raises `import_error` if STANDIN_BROKEN lists it."""

    def __init__(self, name, import_error=None):
        if import_error is not None and is_broken(name):
            raise import_error
        self.name = name
        self._missing = {
            entry.removeprefix(f"{name}.") for entry in _listed_in("STANDIN_MISSING") if entry.startswith(f"{name}.")
        }
        # torch unregisters an op when its torch.library.Library is collected.
        self._op_registrations = []

    def function(self, implementation):
        """Mark a public function: its calls are logged, and `reexport` passes it on."""

        @functools.wraps(implementation)
        def logged(*args, **kwargs):
            if log_path := os.environ.get("STANDIN_CALLS"):
                with open(log_path, "a") as log:
                    log.write(f"{self.name}.{implementation.__name__}\n")
            return implementation(*args, **kwargs)

        logged.is_public = True
        return logged

    def torch_op(self, namespace, parameters, returns="()"):
        """Register the decorated function as `torch.ops.<namespace>.<its name>`."""

        def register(implementation):
            op_name = implementation.__name__
            if self.has(op_name):
                registration = torch.library.Library(namespace, "FRAGMENT")
                registration.define(f"{op_name}({parameters}) -> {returns}")
                registration.impl(op_name, self.function(implementation), "CPU")
                self._op_registrations.append(registration)
            return implementation

        return register

    def has(self, function_name):
        return function_name not in self._missing

    def hide_missing(self, module_globals):
        for function_name in self._missing:
            module_globals.pop(function_name, None)

    def reexport(self, module_globals, source, only=None):
        """Like `from source import *`, so a function hidden in `source` is absent here too."""
        for name, value in vars(source).items():
            if getattr(value, "is_public", False) and (only is None or name in only):
                module_globals[name] = value
