"""A site: a function of SGLang's, and ours that takes its place."""

import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hal.base.failures import describe, must_propagate
from hal.base.logs import warn_once
from hal.errors import ArgumentError, NoKernel
from hal.platforms.devices import is_capturing
from ops.integrations._engine import checking
from ops.integrations.sglang._hooks import Hook

Arguments = dict[str, Any]

BF16_TOLERANCE = 1e-2
"""The ops' bound against float64, and as much again for SGLang's kernel."""


class Unserved(Exception):
    """This call stays with SGLang, for the reason given. Raised before anything is written."""


def _returned(returned: Any, given: Arguments) -> checking.Results:
    return returned


def copies_of(*names: str) -> Callable[[Arguments], Arguments]:
    return lambda given: {name: given[name].clone() for name in names if given[name] is not None}


@dataclass(eq=False)
class Site:
    part: str
    target: str
    """Below `sglang`."""
    ours: Callable[..., Any]
    """It has the target's parameters, under the same names."""
    ops: Sequence[str]
    tolerance: float = BF16_TOLERANCE
    compared: Callable[[Any, Arguments], checking.Results] = _returned
    """What checking mode compares, from what a call returned and its arguments afterwards."""
    scratch: Callable[[Arguments], Arguments] = lambda given: {}
    """What SGLang's code gets in checking mode, in place of the arguments that either side writes."""
    declared_by: str | None = None
    is_on: bool = True

    @property
    def path(self) -> str:
        return f"sglang.{self.target}"

    @property
    def name(self) -> str:
        owner, function = self.target.split(".")[-2:]
        return f"{owner}.{function}" if owner[0].isupper() else function

    def hook(self) -> Hook:
        named = [p.name for p in inspect.signature(self.ours).parameters.values() if p.kind not in _VARIADIC]
        return Hook(self.path, self._around, named, self.declared_by and f"sglang.{self.declared_by}")

    def _around(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self.is_on or _thread.is_inside:
            return stock(*args, **kwargs)
        _thread.is_inside = True
        try:
            return self._checked(stock, args, kwargs) if checking.is_on() else self.ours(*args, **kwargs)
        except (Unserved, ArgumentError, NoKernel) as refusal:
            key = self.target, str(refusal) if isinstance(refusal, Unserved) else type(refusal).__name__
            warn_once(f"HAL_ROUTE: a call of {self.name} ({self.part}) stays stock: {refusal}", key)
        finally:
            _thread.is_inside = False
        return stock(*args, **kwargs)

    def _checked(self, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments) -> Any:
        call = inspect.signature(self.ours).bind(*args, **kwargs)
        call.apply_defaults()
        given = dict(call.arguments)
        if is_capturing(next(value for value in given.values() if isinstance(value, Tensor)).device):
            warn_once("HAL_ROUTE_CHECK: nothing is checked inside CUDA graphs; add --disable-cuda-graph to check all")
            return self.ours(*args, **kwargs)
        call.arguments.update(self.scratch(given))
        returned, name = self.ours(*args, **kwargs), f"{self.part}: {self.name}"
        try:
            expected = self.compared(stock(*call.args, **call.kwargs), call.arguments)
        except Unserved:
            return returned
        except Exception as error:
            if must_propagate(error):
                raise
            warn_once(f"HAL_ROUTE_CHECK: SGLang's own {self.name} raised {describe(error)}", ("raised", self.target))
            checking.record(f"{name}, where SGLang's code raised", torch.inf, self.tolerance)
            return returned
        checking.compare(name, self.compared(returned, given), expected, self.tolerance)
        return returned


class _Thread(threading.local):
    is_inside = False
    """Sites call each other, and so do our adapters of SGLang's kernels. Those inner calls mean SGLang's own code."""


_thread = _Thread()
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
