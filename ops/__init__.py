"""The ops, by name through `call` or as typed functions. docs/ops.md has their contracts."""

import importlib
import pkgutil
import sys
from typing import TYPE_CHECKING, Any

from hal.dispatch.define import functions as _functions
from hal.op.registry import all_ops as _all_ops
from hal.op.registry import find_op as _find_op
from hal.op.registry import registry as _registry

_ON_DEMAND = ("deepseek_v4", "integrations", "models")

if TYPE_CHECKING:  # At run time, the families' ops and result types come from the scan below.
    from ops import deepseek_v4 as deepseek_v4
    from ops import integrations as integrations
    from ops.activation import *
    from ops.attention import *
    from ops.gemm import *
    from ops.indexer import *
    from ops.mhc import *
    from ops.moe import *
    from ops.norm import *
    from ops.quant import *
    from ops.rope import *
    from ops.sampling import *
else:

    def __getattr__(name: str) -> Any:
        """Also finds the ops that users and plugins define."""
        if name in _ON_DEMAND:
            return importlib.import_module(f"{__name__}.{name}")
        if name.startswith("_") or name not in _all_ops():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _functions[name]


for _module in pkgutil.iter_modules(__path__):
    if _module.name not in _ON_DEMAND:
        importlib.import_module(f"{__name__}.{_module.name}")
for _op in _registry.values():
    if _op.reference.__module__.startswith(f"{__name__}."):
        globals()[_op.name] = _functions[_op.name]
        globals().update({_op.result_type.__name__: _op.result_type} if _op.result_type else {})
# Where pickles of release 0.1.0 look for result types.
for _old, _family in {"markov": "sampling", "splits": "moe", "topk": "indexer"}.items():
    sys.modules[f"{__name__}.{_old}"] = sys.modules[f"{__name__}.{_family}"]


def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run the op of this name on the best kernel for these arguments."""
    try:
        function = _functions[name]
    except (KeyError, TypeError):
        function = None
    return (function or _functions[_find_op(name).name])(*args, **kwargs)


def names() -> list[str]:
    return sorted(_all_ops())
