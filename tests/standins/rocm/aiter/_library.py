import functools
import inspect
import os

from standin_kit.library import Library, architecture, is_newer, require

library = Library("aiter", RuntimeError("ROCm version file not found"))
ARCH = architecture("gfx942")
# Like the real import, an architecture that AITER does not know is a KeyError.
COMPUTE_UNITS = {"gfx942": 304, "gfx950": 256, "gfx90a": 104}[ARCH]
TRUNCATES = ARCH != "gfx950"
VERSION = os.environ.get("STANDIN_AITER") or "0.1.20.post1"
LATER = 99
"""Stands for the releases after 0.1.21."""
RELEASE = LATER if is_newer("aiter") else int(VERSION.split(".")[2])
"""The n of 0.1.n."""


def since(release=0, **parameters):
    """The first release with the decorated function, and with each of some parameters."""

    def dated(function):
        if release > RELEASE:
            return None
        signature = inspect.signature(function)
        known = [p for p in signature.parameters.values() if parameters.get(p.name, 0) <= RELEASE]

        @functools.wraps(function)
        def as_released(*args, **kwargs):
            given = signature.bind(*args, **kwargs).arguments
            late = [name for name in given if parameters.get(name, 0) > RELEASE]
            require(not late, f"{function.__name__}() got unexpected arguments {late}", TypeError)
            return function(*args, **kwargs)

        as_released.__signature__ = signature.replace(parameters=known)
        return as_released

    return dated
