"""Each op as `torch.ops.hal.<name>`, so that one compiled or exported graph serves every size."""

from collections.abc import Callable
from typing import Any, get_args

import torch

from hal import policies
from hal.backend import REFERENCE
from hal.binding import run_reference
from hal.definition import Call, Op
from hal.errors import NoKernel
from hal.logs import info_once

_library = torch.library.Library("hal", "DEF")
_SCHEMA_TYPES = {
    torch.Tensor: "Tensor",
    torch.device: "Device",
    torch.dtype: "ScalarType",
    int: "int",
    float: "float",
    bool: "bool",
}


def _schema(op: Op) -> str:
    """Keywords are positional here, since torch's tracers do not follow tensors passed by keyword."""
    parameters = []
    for name in op.signature.parameters:
        kinds = get_args(op.types[name]) or (op.types[name],)
        marks = "(a!)" * (name == op.contract.writes) + "?" * (type(None) in kinds)
        parameters.append(f"{_SCHEMA_TYPES[kinds[0]]}{marks} {name}{'=None' * (name in op.contract.extras)}")
    results = f"({', '.join(['Tensor'] * len(op.result_type._fields))})" if op.result_type else "Tensor"
    return f"{op.name}({', '.join(parameters)}) -> {'()' if op.contract.writes else results}"


def _differentiably(call: Call) -> Any:
    name, policy = call.op.name, policies.current()
    if REFERENCE in policy.disable or policy.forced(name) not in (None, REFERENCE):
        raise NoKernel(f"{name}: autograd is recording for an input, and the policy rules out the reference")
    info_once(f"{name} runs {REFERENCE}, by autograd")
    return run_reference(call, policy.determinism == "batch")


def register(op: Op, body: Callable[..., Any]) -> Any:
    """`body` is the eager dispatcher, taking every argument by position."""

    def plainly(result: Any) -> Any:
        return tuple(result) if op.result_type else result

    def whole(values: tuple[Any, ...]) -> tuple[Any, ...]:
        """torch drops the last arguments where they equal their defaults."""
        return values + (None,) * (len(op.signature.parameters) - len(values))

    def fake(*values: Any) -> Any:
        return plainly(op.checked_in_order(whole(values)).pass_to(op.contract.allocate))

    def with_autograd(*values: Any) -> Any:
        # Asked here, because below this key nothing is recorded and gradients would be silently wrong.
        if torch.is_grad_enabled() and any(isinstance(v, torch.Tensor) and v.requires_grad for v in values):
            return plainly(_differentiably(op.checked_in_order(whole(values))))
        with torch._C._AutoDispatchBelowAutograd():
            return overload(*values)

    _library.define(_schema(op), tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(op.name, lambda *values: plainly(body(*whole(values))), "CompositeExplicitAutograd")
    _library.impl(op.name, with_autograd, "Autograd")
    torch.library.register_fake(f"hal::{op.name}", fake, lib=_library)
    overload = getattr(torch.ops.hal, op.name).default
    return overload
