"""Turns a kernel into a function of one call's tensors, with all other work done beforehand."""

import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from hal.backend import Kernel
from hal.definition import Call, Op
from hal.layout import is_dense
from hal.platforms import Platform, on_device

Run = Callable[..., Any]
"""Takes the op's tensors by position, those that are keywords of the op too."""


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _repair_for(tensor: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor] | None:
    if not is_dense(tensor):
        return _copy
    # torch calls a tensor contiguous whatever the stride of a dimension of size 1; libraries read that stride.
    strides, step = [], 1
    for size in reversed(tensor.shape):
        strides.append(step)
        step *= max(size, 1)
    shape, usual = tensor.shape, tuple(reversed(strides))
    return None if tensor.stride() == usual else lambda tensor: tensor.as_strided(shape, usual)


@functools.cache
def _applier(op: Op, takes_lib: bool, extras: tuple[str, ...]) -> Callable[..., Run]:
    """Written out for the op's signature, since repacking *args would double a warm call's cost."""
    passed = ["lib"] * takes_lib + [*op.positional, *(f"{name}={name}" for name in op.keywords_with(extras))]
    return eval(
        f"lambda function, lib, {', '.join(op.options)}: lambda {', '.join(op.tensors)}: function({', '.join(passed)})"
    )


def as_run(call: Call, function: Callable[..., Any], lib: SimpleNamespace | None = None) -> Run:
    """For a function of the op's arguments, after `lib` if there is one."""
    options = (call.values[name] for name in call.op.options)
    return _applier(call.op, lib is not None, call.extras)(function, lib, *options)


def row_by_row(call: Call) -> Any:
    """A library picks its algorithm by shape and address, so each row goes alone, in memory of its own."""
    op, per_row = call.op, call.per_row
    rows = [
        op.as_tuple(op.reference(**{**call.values, **{n: _copy(t[row : row + 1]) for n, t in per_row.items()}}))
        for row in range(len(next(iter(per_row.values()))))
    ]
    return op.as_result([torch.cat(parts) for parts in zip(*rows, strict=True)])


def run_reference(call: Call, batch_invariant: bool = False) -> Any:
    op, device_type = call.op, call.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return run_reference(call, batch_invariant)
    if not batch_invariant or call.is_empty:
        return op.reference(**call.values)
    return op.contract.batch_invariant(**call.values) if op.contract.batch_invariant else row_by_row(call)


def _bind_plainly(kernel: Kernel, lib: SimpleNamespace, call: Call, batch_invariant: bool) -> Run:
    op, case, device = call.op, call.case, call.device
    if kernel.is_reference:
        options = {name: call.values[name] for name in op.options}  # Not `call`, which would keep its tensors alive.
        return lambda *tensors: run_reference(
            Call(op, dict(zip(op.tensors, tensors, strict=True), **options), case, device), batch_invariant
        )
    if call.is_empty:
        return as_run(call, op.contract.allocate)
    if kernel.planned:
        with on_device(device):
            run = call.pass_to(kernel.function, lib)
        known = [index for index, name in enumerate(op.tensors) if name not in {*op.contract.extras} - kernel.extras]
        return run if len(known) == len(op.tensors) else lambda *tensors: run(*[tensors[index] for index in known])
    return as_run(call, kernel.function, lib)


def bind(
    kernel: Kernel,
    symbols: Mapping[str, Any],
    platform: Platform,
    call: Call,
    tactic: str | None = None,
    batch_invariant: bool = False,
) -> Run:
    """The result serves every call with the same `layout`."""
    lib = SimpleNamespace(**{"platform": platform, "tactic": kernel.tactics.get(tactic or ""), **symbols})
    tensors = call.tensors
    repairs = {n: r for n, t in tensors.items() if n not in kernel.strided and (r := _repair_for(t))}
    if kernel.planned:  # A plan looks at the tensors, so it must see them as the kernel will get them.
        call = call.with_tensors({name: repair(tensors[name]) for name, repair in repairs.items()})
    run = _bind_plainly(kernel, lib, call, batch_invariant)
    if repairs:
        run = _repairing(run, [repairs.get(name) for name in call.op.tensors])
    if call.device.type == "cuda" and torch.cuda.device_count() > 1:
        run = on_gpu(run, call.device.index)
    return run


def _repairing(run: Run, repairs: list[Callable[[torch.Tensor], torch.Tensor] | None]) -> Run:
    return lambda *tensors: run(*[fix(t) if fix else t for fix, t in zip(repairs, tensors, strict=True)])


def on_gpu(run: Run, index: int) -> Run:
    current_device = torch.cuda.current_device

    def guarded(*tensors: torch.Tensor) -> Any:
        if current_device() == index:
            return run(*tensors)
        with torch.cuda.device(index):
            return run(*tensors)

    return guarded
