"""Spares a short-lived interpreter the work that has no say in its results. It runs before torch is imported."""

import atexit
import functools
import gc
import sys
from importlib.machinery import PathFinder

_NEVER_COMPILING = ("hal.probe.child", "tests.support.fork_server")


class _WithoutDynamo:
    """torch's meta kernels import Dynamo, which takes longer than torch itself, only to switch it off."""

    def find_spec(self, name, path, target=None):
        if name != "torch._compile":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            module._disable_dynamo = functools.partial(_disable_once_imported, module._disable_dynamo)

        spec.loader.exec_module = execute_and_patch
        return spec


def _disable_once_imported(disable, fn=None, recursive=True):
    if fn is None:
        return functools.partial(_disable_once_imported, disable, recursive=recursive)
    disabled = disable(fn, recursive)

    @functools.wraps(fn)
    def inner(*args, **kwargs):
        return (disabled if "torch._dynamo" in sys.modules else fn)(*args, **kwargs)

    return inner


def shorten():
    gc.set_threshold(100_000)  # Collecting is a fifth of the time that torch takes to import,
    atexit.register(gc.freeze)  # and most of the time that it takes to exit.
    if "torch" not in sys.modules and any(name in argument for argument in sys.orig_argv for name in _NEVER_COMPILING):
        sys.meta_path.insert(0, _WithoutDynamo())
