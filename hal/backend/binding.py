"""Turns a kernel into a function of one call's tensors, with all other work done beforehand."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd.graph import increment_version

from hal.backend import results
from hal.backend.kernel import Kernel
from hal.backend.preconditions import checking_values
from hal.backend.results import Run
from hal.base.codegen import function_from
from hal.base.layout import repair_for
from hal.op.call import Call
from hal.op.reference import allocate, as_own_tensors, run_reference
from hal.platforms import Platform, Vendor
from hal.platforms.devices import on_device, vendor_of

Binder = Callable[[Call], Run]


def as_run(call: Call, function: Callable[..., Any], *leading: Any, with_out: bool = False) -> Run:
    """For a function of `leading` and the op's arguments. `with_out`, the results' buffers follow the tensors."""
    op = call.op
    buffers = [f"hal_out{index}" for index in range(len(op.results) * with_out)]
    keywords = [f"{name}={name}" for name in op.keywords_with(call.extras)]
    keywords += [f"out=({', '.join(buffers)})"] * with_out
    passed = ", ".join([*["hal_lib"] * len(leading), *op.positional, *keywords])
    source = f"def hal_run({', '.join((*op.tensors, *buffers))}):\n    return hal_function({passed})"
    options = {name: call.values[name] for name in op.options}
    return function_from(source, "hal_run", hal_function=function, hal_lib=next(iter(leading), None), **options)


def _in_torch(kernel: Kernel, call: Call, batch_invariant: bool) -> Run:
    """The reference; or, for zero rows, only the allocation."""
    op, remake = call.op, call.remaker()

    def run(*tensors: torch.Tensor) -> Any:
        call = remake(tensors)
        if not kernel.is_reference:
            return op.as_result(allocate(call))
        return op.as_result(as_own_tensors(call, op.as_tuple(run_reference(call, batch_invariant))))

    return run


def _planned(kernel: Kernel, lib: SimpleNamespace, call: Call) -> Run:
    op = call.op
    with on_device(call.device):
        run = call.pass_to(kernel.function, lib)
    unknown = [index for index, name in enumerate(op.tensors) if name in op.extras and name not in kernel.extras]
    return (lambda *tensors: run(*[t for i, t in enumerate(tensors) if i not in unknown])) if unknown else run


def bind(kernel: Kernel, symbols: Mapping[str, Any], platform: Platform, call: Call, *args: Any, **kwargs: Any) -> Run:
    """The result serves every call with the same `layout`, and with buffers laid out like `call.out`."""
    return binder(kernel, symbols, platform, call, *args, **kwargs)(call)


def binder(
    kernel: Kernel,
    symbols: Mapping[str, Any],
    platform: Platform,
    like: Call,
    tactic: str | None = None,
    batch_invariant: bool = False,
    pdl: bool = True,
    check_values: bool = False,
) -> Binder:
    """Binds calls that differ from this one at most in their row count, if both have several rows."""
    op, device, runs_kernel = like.op, like.device, not (kernel.is_reference or like.is_empty)
    lib = SimpleNamespace(**{"platform": platform, "tactic": kernel.tactics.get(tactic or ""), "pdl": pdl, **symbols})
    plain = {name: t for name, t in like.tensors.items() if name not in kernel.strided and name not in like.packed}
    unusual = [name for name, tensor in plain.items() if repair_for(tensor)]
    written = {op.tensors.index(name): name in like.packed for name in like.written} if runs_kernel else {}
    writes_out, vendor = runs_kernel and kernel.writes_out, vendor_of(device)
    has_other_gpus = bool(vendor.runtime) and vendor.device_count() > 1
    check_values = check_values or (kernel.is_reference and device.type == "cpu")
    for_any_rows = (
        as_run(like, kernel.function, lib, with_out=writes_out) if runs_kernel and not kernel.planned else None
    )

    def bound(call: Call) -> Run:
        repairs = {name: repair for name in unusual if (repair := repair_for(call.tensors[name]))}
        if for_any_rows:
            run = for_any_rows
        elif runs_kernel:  # A launcher looks at the tensors, so it must see them as the kernel will get them.
            run = _planned(
                kernel, lib, call.with_tensors({n: repair(call.tensors[n]) for n, repair in repairs.items()})
            )
        else:
            run = _in_torch(kernel, call, batch_invariant)
        if repairs:
            run = _repairing(run, {op.tensors.index(name): repair for name, repair in repairs.items()})
        if written:
            run = _noting_writes(run, written)
        if call.out is not None:
            run = results.into_buffers(run, call, writes_out, kernel.in_place)
        elif writes_out:
            run = results.allocating(run, call)
        if check_values:
            run = checking_values(run, call)
        return on_gpu(run, vendor, device) if has_other_gpus else run

    return bound


def _repairing(run: Run, repairs: Mapping[int, Callable[[torch.Tensor], torch.Tensor]]) -> Run:
    return lambda *tensors: run(*[repairs[i](t) if i in repairs else t for i, t in enumerate(tensors)])


def _noting_writes(run: Run, written: Mapping[int, bool]) -> Run:
    """Autograd must learn of a write that torch did not make, or it would use the new values for old gradients.

    `written` tells for each such operand whether it is packed.
    """

    def noting(*tensors: torch.Tensor) -> Any:
        increment_version(
            [tensors[index].data if is_packed else tensors[index] for index, is_packed in written.items()]
        )
        return run(*tensors)

    return noting


def on_gpu(run: Run, vendor: Vendor, device: torch.device) -> Run:
    current_device, index = getattr(vendor.runtime, "current_device", vendor.current_device), device.index

    def guarded(*tensors: torch.Tensor) -> Any:
        if current_device() == index:
            return run(*tensors)
        with vendor.on_device(device):
            return run(*tensors)

    return guarded
