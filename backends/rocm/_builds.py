"""Tells AITER's builds apart without calling them, since a kernel that a build lacks may abort."""

import functools
import importlib
import inspect
import re
from types import ModuleType
from typing import Any

from hal.probe.symbols import installed_version

# By name: a function of AITER's, and the parameter that marks the builds which have the feature.
_FEATURES = {
    "gmm_of_aiter_0_1_16": ("aiter.ops.triton.gmm", "_gmm_grid", "enable_expensive_assertions"),
    "sparse_decode_of_aiter_0_1_20": ("aiter.ops.triton.attention.pa_decode_sparse", "pa_decode_sparse", "extra_cache"),
    "experts_with_a_choice_of_activations": ("aiter.fused_moe", "fused_moe", "quant_dtype_a"),
}


def __getattr__(name: str) -> Any:
    """A feature is a symbol of this module only where the build has it, so a kernel's `needs` can name it."""
    if name in _FEATURES:
        module, function, parameter = _FEATURES[name]
        if parameter in inspect.signature(getattr(importlib.import_module(module), function)).parameters:
            return True
    raise AttributeError(name)


@functools.cache
def release(aiter: ModuleType) -> tuple[int, ...]:
    """The last release that the build is known to include; () if its version does not say."""
    version = getattr(aiter, "__version__", None) or installed_version("aiter")
    found = re.match(r"v?(\d+)\.(\d+)\.(\d+)(\.?(?:dev|rc|a|b))?", str(version))
    return (int(found[1]), int(found[2]), int(found[3]) - bool(found[4])) if found else ()
