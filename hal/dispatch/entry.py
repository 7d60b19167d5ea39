"""Builds an op's public function. A warm call is one dictionary look-up and the kernel."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hal import compat
from hal.base.codegen import function_from
from hal.dispatch import tracing
from hal.dispatch.dispatcher import Dispatcher
from hal.op.definition import Op
from hal.op.outputs import as_buffers
from hal.selection import policies

# Written out for each signature, since a key built by a generic loop costs twice as much. The key covers all that
# the argument check and eligibility depend on. The hint is a cheap part of it: it finds the latest choice for
# these sizes, whose guards then compare the rest in C. Each name of ours starts with hal_, as none of an op's may.
_TEMPLATE = """\
def hal_entry({parameters}):
{prologue}
    try:
        hal_hint = hal_scope(), hal_deterministic(), hal_grad_enabled(), hal_modes(), {forward_ad}, {hint}
        hal_choice = hal_guarded(hal_hint)
        if hal_choice is None or not hal_choice[2]({required}) or ({addresses}) & 15{optional}:
            hal_key = None if hal_is_intercepted() else (
                (hal_hint[:{rowless}], hal_grad_enabled() and ({any_gradient}), {traits}), ({shapes},)
            )
            hal_choice = hal_lookup(hal_key)
    except hal_Exception:
        hal_hint = hal_key = hal_choice = None
    if hal_choice is None:
        return hal_miss(hal_hint, hal_key, {values})
    try:
        return {run}
    except hal_Exception as hal_error:
        return hal_recover(hal_choice[1], hal_error, {values})
"""
_STATES = 5
"""The parts of a hint before the options."""


def _source(op: Op, parameters: str, prologue: Sequence[str] = (), buffers: Sequence[str] = ()) -> str:
    optional = (*op.optional, *buffers)
    required = [name for name in op.tensors if name not in optional]
    traits, gradients = [], []
    for name in (*op.tensors, *buffers):
        # A tensor of zeros may have no memory, and so address 0.
        layout = f"{name}.stride(), {name}.dtype, {name}.device, ({name}.data_ptr() or 1) & 15"
        layout += f", hal_type({name}), {name}.is_neg()" + f", {name}.is_conj()" * (op.contract.check is None)
        traits.append(f"None if {name} is None else ({layout})" if name in optional else layout)
        gradients.append(f"{name} is not None and " * (name in optional) + f"{name}.requires_grad")
    options = [f"{name}, hal_type({name})" for name in op.options]  # The type, because 1 == 1.0 == True.
    shapes = [f"{name}.shape" for name in required if name == required[0] or name in op.never_copied]
    shapes += [f"{name} is None or {name}.shape" for name in op.optional] + [f"{name} is None" for name in buffers]
    # A guard takes no None, so each optional tensor has its own.
    guards = (
        f" or {name} is not None and (not hal_choice[{index}]({name}) or {name}.data_ptr() & 15)"
        for index, name in enumerate(optional, start=3)
    )
    run = f"hal_choice[0]({', '.join((*op.tensors, *buffers))})"
    if not op.results:
        run = f"({run}, None)[1]"
    return _TEMPLATE.format(
        parameters=parameters,
        prologue="\n".join(f"    {line}" for line in prologue),
        any_gradient=" or ".join(gradients),
        forward_ad=compat.FORWARD_AD_LEVEL,
        traits=", ".join(traits),
        hint=", ".join(options + shapes),
        rowless=_STATES + 2 * len(options),
        shapes=", ".join(
            f"None if {n} is None else " * (n in optional) + f"{n}.shape" for n in (*op.tensors, *buffers)
        ),
        required=", ".join(required),
        addresses=" | ".join(f"{name}.data_ptr()" for name in required),
        optional="".join(guards),
        values=", ".join((*op.parameters, *buffers)),
        run=f"hal_new_tuple(hal_Result, {run})" if op.result_type else run,
    )


def _generate(source: str, dispatcher: Dispatcher, is_in_torch_op: bool, **more: Any) -> Callable[..., Any]:
    """Inside the torch op, every tracer and transform has had its turn already."""
    return function_from(
        source,
        "hal_entry",
        hal_type=type,
        hal_Exception=Exception,
        hal_modes=compat.dispatch_modes,
        hal_forward_ad=compat.forward_ad,
        hal_scope=policies.scope.get,
        hal_deterministic=compat.is_deterministic,
        hal_grad_enabled=torch.is_grad_enabled,
        hal_guarded=dispatcher.guarded.get,
        hal_lookup=dispatcher.choices.get,
        hal_is_intercepted=bool if is_in_torch_op else compat.is_intercepted,
        hal_miss=dispatcher.miss if is_in_torch_op else dispatcher.miss_or_trace,
        hal_recover=dispatcher.recover,
        hal_stage=dispatcher.op.contract.stage,
        hal_new_tuple=tuple.__new__,
        hal_Result=dispatcher.op.result_type,
        **more,
    )


class Entries:
    """An op's generated functions. Only the public one is made before it is needed."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.traced = tracing.register(op, functools.partial(self.eager, True))
        self.dispatcher = Dispatcher(op, self.traced)
        self._by_position = functools.cache(self._generate_by_position)

    def eager(self, is_in_torch_op: bool, out: Any, *values: Any) -> Any:
        """Every argument by position."""
        buffers = () if out is None else as_buffers(self.op, out)
        return self._by_position(is_in_torch_op, len(buffers))(*values, *buffers)

    def _generate_by_position(self, is_in_torch_op: bool, buffer_count: int) -> Callable[..., Any]:
        op, buffers = self.op, [f"hal_out{index}" for index in range(buffer_count)]
        source = _source(op, ", ".join((*op.parameters, *buffers)), self._staging, buffers)
        return _generate(source, Dispatcher(op, self.traced), is_in_torch_op)

    @property
    def _staging(self) -> list[str]:
        op = self.op
        passed = ", ".join([*op.positional, *(f"{name}={name}" for name in op.keywords)])
        return (
            ["if not hal_is_intercepted():", f"    {op.positional[0]} = hal_stage({passed})"]
            if op.contract.stage
            else []
        )

    def public(self) -> Callable[..., Any]:
        op, values = self.op, ", ".join(self.op.parameters)
        declared = list(op.signature.parameters.values())
        prologue = ["if hal_is_compiling():", f"    return hal_traced({'out' if op.results else None}, {values})"]
        if op.results:
            declared.append(inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None))
            prologue += ["if out is not None:", f"    return hal_eager(False, out, {values})"]
        bare = inspect.Signature([p.replace(annotation=p.empty, default=p.empty) for p in declared])
        source = _source(op, str(bare)[1:-1], prologue + self._staging)
        hooks = {
            "hal_is_compiling": torch.compiler.is_dynamo_compiling,
            "hal_traced": self.traced,
            "hal_eager": self.eager,
        }
        function: Any = _generate(source, self.dispatcher, False, **hooks)
        defaults = {p.name: p.default for p in declared if p.default is not p.empty}
        function.__defaults__ = tuple(defaults.pop(name) for name in op.positional if name in defaults)
        function.__kwdefaults__ = defaults
        function.__code__ = function.__code__.replace(co_name=op.name)
        function.__name__ = function.__qualname__ = op.name
        # Not functools.wraps: a tracer may follow __wrapped__, and take the reference for the op.
        function.__module__, function.__doc__ = op.reference.__module__, op.reference.__doc__
        function.__annotations__ = dict(getattr(op.reference, "__annotations__", {}))
        return function
