"""Builds an op's public function. A warm call is one dictionary look-up and the kernel."""

import functools
import inspect
import linecache
from collections.abc import Callable
from typing import Any, TypeVar, cast, get_args

import torch
from torch._subclasses.fake_tensor import FakeTensor

from hal import policies, tracing
from hal.definition import Contract, Op, registry
from hal.dispatch import Dispatcher

F = TypeVar("F", bound=Callable[..., Any])

# Written out for each signature, since a key built by a generic loop costs twice as much. `key` covers all that
# the argument check and eligibility depend on. `hint` is a cheap part of it: it finds the latest choice for
# these sizes, whose guards then compare the rest in C.
_TEMPLATE = """\
def {name}({parameters}):
{prologue}
    try:
        hint = {hint}
        choice = guarded(hint)
        if choice is None or not choice[2]({required}) or ({addresses}) & 15{optional}:
            key = None if type({first}) is FakeTensor else (
                scope(), deterministic(), grad_enabled() and ({any_gradient}), {traits}
            )
            choice = lookup(key)
    except Exception:
        hint = key = choice = None
    if choice is None:
        return miss(hint, key, {values})
    try:
        return {run}
    except Exception as error:
        return recover(choice[1], error, {values})
"""

functions: dict[str, Callable[..., Any]] = {}
result_types: dict[str, type] = {}


def _source(op: Op, gated: bool) -> str:
    names = list(op.signature.parameters)
    values = ", ".join(names)
    traits, gradients = [], []
    for name in op.tensors:
        layout = f"{name}.shape, {name}.stride(), {name}.dtype, {name}.device, {name}.data_ptr() & 15"
        is_optional = name in op.optional
        traits.append(f"None if {name} is None else ({layout})" if is_optional else layout)
        gradients.append(f"{name} is not None and {name}.requires_grad" if is_optional else f"{name}.requires_grad")
    options = [f"{name}, type({name})" for name in op.options]  # The type, because 1 == 1.0 == True.
    required = [name for name in op.tensors if name not in op.optional]
    shapes = [f"{name}.shape" for name in required if name in (names[0], *op.contract.large)]
    shapes += [f"{name} is None or {name}.shape" for name in op.optional]
    # A guard takes no None, so each optional tensor has its own.
    optional = (
        f" or {name} is not None and (not choice[{index}]({name}) or {name}.data_ptr() & 15)"
        for index, name in enumerate(op.optional, start=3)
    )

    def wrapped(result: str) -> str:
        return f"new_tuple(Result, {result})" if op.result_type else result

    prologue = []
    if gated:
        arguments = ", ".join(f"as_device({n})" if torch.device in get_args(op.types[n]) else n for n in names)
        traced = f"Result(*traced({arguments}))" if op.result_type else f"traced({arguments})"
        prologue += ["if is_compiling():", f"    return {traced}"]
    if op.contract.stage:
        passed = ", ".join([*op.positional, *(f"{name}={name}" for name in op.keywords)])
        prologue.append(f"{names[0]} = stage({passed})")
    untyped = [p.replace(annotation=inspect.Parameter.empty) for p in op.signature.parameters.values()]
    return _TEMPLATE.format(
        name=op.name,
        parameters=str(inspect.Signature(untyped))[1:-1] if gated else values,
        prologue="\n".join(f"    {line}" for line in prologue),
        any_gradient=" or ".join(gradients),
        first=names[0],
        traits=", ".join(traits + options),
        hint=", ".join(["scope(), deterministic(), grad_enabled()", *shapes, *options]),
        required=", ".join(required),
        addresses=" | ".join(f"{name}.data_ptr()" for name in required),
        optional="".join(optional),
        values=values,
        run=wrapped(f"choice[0]({', '.join(op.tensors)})"),
    )


def _as_device(device: Any) -> torch.device | None:
    return None if device is None else torch.device(device)


def _generate(op: Op, dispatcher: Dispatcher, gated: bool) -> Callable[..., Any]:
    namespace = {
        "torch": torch,  # For a default that is a dtype.
        "FakeTensor": FakeTensor,
        "is_compiling": torch.compiler.is_compiling,
        "scope": policies.scope.get,
        "deterministic": torch._C._get_deterministic_algorithms,
        "grad_enabled": torch.is_grad_enabled,
        "guarded": dispatcher.guarded.get,
        "lookup": dispatcher.choices.get,
        "miss": dispatcher.miss,
        "recover": dispatcher.recover,
        "traced": dispatcher.traced,
        "stage": op.contract.stage,
        "as_device": _as_device,
        "new_tuple": tuple.__new__,
        "Result": op.result_type,
    }
    source, filename = _source(op, gated), f"<hal {op.name}{'' if gated else ' body'}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # For tracebacks.
    exec(compile(source, filename, "exec"), namespace)
    return namespace[op.name]


def define_op(contract: Contract) -> Callable[[F], F]:
    """Make the decorated torch function the reference of an op, and return the function that dispatches."""

    def define(reference: F) -> F:
        op = registry[reference.__name__] = Op(reference, contract)
        dispatcher = Dispatcher(op)
        dispatcher.traced = tracing.register(op, body=_generate(op, dispatcher, gated=False))
        function = functions[op.name] = _generate(op, dispatcher, gated=True)
        functools.update_wrapper(function, reference)
        del function.__wrapped__  # type: ignore[attr-defined]  # Else a tracer may take the reference for the op.
        if op.result_type:
            result_types[op.result_type.__name__] = op.result_type
        return cast(F, function)

    return define
