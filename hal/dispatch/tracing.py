"""Each op as `torch.ops.hal.<name>`, so that one compiled or exported graph serves every size.

The overload `into` is the same call with buffers for its results, packed operands, or both.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from hal import compat
from hal.backend.kernel import REFERENCE
from hal.base.logs import info_once
from hal.errors import ArgumentError, HalError, NoKernel
from hal.op.call import Call
from hal.op.definition import Op
from hal.op.outputs import as_buffers
from hal.op.packed import PackedWeight
from hal.op.reference import allocate, run_reference
from hal.selection import policies

Eager = Callable[..., Any]
"""Takes `out`, and then every argument by position."""

_library = torch.library.Library("hal", "DEF")
_SEPARATOR = "\n"
_AS_THEY_ARE = (int, float, str, type(None), torch.SymInt, torch.SymFloat, torch.SymBool)
# torch notes where each fake was registered, and `inspect` would look for this file among all loaded modules.
getattr(inspect, "modulesbyfile", {})[__file__] = __name__


def _schema(op: Op, has_buffers: bool) -> str:
    """Keywords are positional here, since torch's tracers do not follow tensors passed by keyword."""
    kinds: dict[str, Any] = {
        name: p.kind | None if p.is_optional or name in op.extras else p.kind for name, p in op.parameters.items()
    }
    buffers = [f"hal_out{index}" for index in range(len(op.results) * has_buffers)]
    if has_buffers:
        kinds |= {"hal_formats": str, **dict.fromkeys(buffers, torch.Tensor | None)}
    defaults = {} if has_buffers else dict.fromkeys(op.contract.extras)
    make, count = inspect.Parameter, len(op.results)
    parameters = [
        make(name, make.POSITIONAL_OR_KEYWORD, annotation=kind, default=defaults.get(name, make.empty))
        for name, kind in kinds.items()
    ]
    returns: Any = tuple[(torch.Tensor,) * count] if count > 1 else torch.Tensor if count else None  # type: ignore[misc]

    def prototype() -> None: ...

    prototype.__signature__ = inspect.Signature(parameters, return_annotation=returns)  # type: ignore[attr-defined]
    return torch.library.infer_schema(prototype, mutates_args=(*op.written, *buffers))


def _differentiably(call: Call) -> Any:
    name, policy = call.op.name, policies.current()
    if REFERENCE in policy.disable or policy.forced(name) not in (None, REFERENCE):
        raise NoKernel(f"{name}: autograd is recording for an input, and the policy rules out the reference")
    info_once(f"{name} runs {REFERENCE}, by autograd")
    return run_reference(call, policy.determinism == "batch")


def _no_gradient(*_: Any) -> NoReturn:
    raise HalError(f"with torch {torch.__version__}, hal's ops have no gradients as torch ops")


def _decoded(op: Op, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
    """`out` and the op's arguments, from those of either overload."""
    count, names = len(op.parameters), list(op.parameters)
    # torch drops the last arguments where they equal their defaults.
    values: list[Any] = [*arguments[:count], *[None] * (count - len(arguments))]
    values = [op.extras.get(name) if value is None else value for name, value in zip(names, values, strict=True)]
    if len(arguments) <= count:
        return None, values
    for name, descriptor in zip(op.packable, arguments[count].split(_SEPARATOR), strict=False):
        if descriptor:
            values[names.index(name)] = PackedWeight.described(values[names.index(name)], descriptor)
    buffers = tuple(arguments[count + 1 :])
    return buffers if any(buffer is not None for buffer in buffers) else None, values


def _encoded(op: Op, results: Sequence[torch.Tensor], out: Any) -> Any:
    """A custom op may not return its argument, so an empty tensor stands for each result that went to a buffer."""
    if out is not None:
        results = [r if buffer is None else r.new_empty(0) for r, buffer in zip(results, out, strict=True)]
    return tuple(results) if len(results) > 1 else results[0] if results else None


def _define(op: Op, overload_name: str, eager: Eager) -> Any:
    name = f"{op.name}.{overload_name}".removesuffix(".default")

    def real(*arguments: Any) -> Any:
        out, values = _decoded(op, arguments)
        return _encoded(op, op.as_tuple(eager(out, *values)), out)

    def fake(*arguments: Any) -> Any:
        out, values = _decoded(op, arguments)
        return _encoded(op, allocate(op.checked_in_order(values, out)), out)

    def with_autograd(*arguments: Any) -> Any:
        # Asked here, because below this key nothing is recorded and gradients would be silently wrong.
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        if (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)) or any(map(compat.has_tangent, tensors)):
            out, values = _decoded(op, arguments)
            if out is not None:
                raise ArgumentError(f"{op.name}: out: expected no buffer while autograd is recording, got one")
            return _encoded(op, op.as_tuple(_differentiably(op.checked_in_order(values))), None)
        with compat.below_autograd():  # type: ignore[misc]
            return overload(*arguments)

    _library.define(name + _schema(op, overload_name == "into"), tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hal::{name}", fake, lib=_library)
    overload = getattr(getattr(torch.ops.hal, op.name), overload_name)
    if compat.below_autograd:
        _library.impl(name, with_autograd, "Autograd")
    elif overload_name == "default" and not op.written:
        torch.library.register_autograd(overload, _no_gradient, lib=_library)
    return overload


def register(op: Op, eager: Eager) -> Eager:
    """Returns what a tracer runs in the place of `eager`."""
    default = _define(op, "default", eager)
    into = _define(op, "into", eager) if op.results or op.packable else None
    names, count, result_type = list(op.parameters), len(op.results), op.result_type
    packable = [names.index(name) for name in op.packable]
    devices = [names.index(name) for name, parameter in op.parameters.items() if parameter.kind is torch.device]
    numbers = [(names.index(name), p.kind) for name, p in op.parameters.items() if p.kind in (int, float, bool)]

    def traced(out: Any, *given: Any) -> Any:
        values, descriptors = list(given), []
        for index in devices:
            values[index] = None if values[index] is None else torch.device(values[index])
        for index, kind in numbers:
            if not isinstance(values[index], _AS_THEY_ARE):  # A NumPy scalar, which the compiler holds as an array.
                values[index] = kind(values[index])
        for index in packable:
            is_packed = isinstance(values[index], PackedWeight)
            descriptors.append(values[index].descriptor if is_packed else "")
            values[index] = values[index].data if is_packed else values[index]
        buffers = (None,) * count if out is None else as_buffers(op, out)
        if into is None or (out is None and not any(descriptors)):
            returned = default(*values)
        else:
            returned = into(*values, _SEPARATOR.join(descriptors), *buffers)
        results = returned if count > 1 else (returned,) * count
        results = [results[index] if buffers[index] is None else buffers[index] for index in range(count)]
        if result_type is None:
            return results[0] if count else None
        return tuple(results) if result_type is tuple else result_type(*results)

    return traced
