"""Runs an op's reference, and tells what its results will look like."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from hal import compat
from hal.base.failures import describe
from hal.base.layout import contiguous_copy, is_dense
from hal.errors import ArgumentError
from hal.op.call import Call
from hal.op.contract import Results
from hal.op.inputs import META
from hal.op.packed import PackedWeight


def row_by_row(call: Call) -> Any:
    """A library picks its algorithm by shape and address, so each row goes alone, in memory of its own."""
    op, per_row, rows = call.op, call.per_row, []
    for row in range(len(next(iter(per_row.values())))):
        alone = {name: contiguous_copy(tensor[row : row + 1]) for name, tensor in per_row.items()}
        rows.append(op.as_tuple(op.reference(**{**call.values, **alone})))
        for name in alone.keys() & op.written:
            per_row[name][row : row + 1] = alone[name]
    return op.as_result([torch.cat(parts) for parts in zip(*rows, strict=True)])


def run_reference(call: Call, batch_invariant: bool = False) -> Any:
    op, device_type = call.op, call.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return run_reference(call, batch_invariant)
    plain = call.with_weights(PackedWeight.unpack)
    returned = _run_plain(plain, batch_invariant)
    for name in call.packed.keys() & op.written:
        call.tensors[name].copy_(call.packed[name].data_for(plain.values[name]))
    return returned


def _run_plain(call: Call, batch_invariant: bool) -> Any:
    op = call.op
    if batch_invariant and not call.is_empty and op.contract.batch_invariant:
        return op.contract.batch_invariant(**call.values)
    if batch_invariant and not call.is_empty and call.per_row:
        return row_by_row(call)
    return op.reference(**call.values)


def widened(call: Call) -> Call:
    """The call in fp64, whose results kernels are judged against."""
    floats = {name: tensor for name, tensor in call.tensors.items() if tensor.is_floating_point()}
    return call.with_tensors({n: t.double() for n, t in floats.items() if n not in call.op.contract.as_stored})


def as_own_tensors(call: Call, results: Results) -> Results:
    """Contiguous, and with storage of their own: a user's reference may return a view, or an input itself."""
    taken, own = [tensor.untyped_storage() for tensor in call.tensors.values()], []
    for result in results:
        is_shared = any(result.untyped_storage() is storage for storage in taken)
        own.append(contiguous_copy(result) if is_shared or not is_dense(result) else result)
        taken.append(own[-1].untyped_storage())
    return tuple(own)


class ResultSpec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class _AllocateNothing(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        is_factory = func in (torch.Tensor.new_empty, torch.empty, torch.empty_like)
        return func(*args, **{**(kwargs or {}), **({"device": META} if is_factory else {})})


def result_specs(call: Call, may_allocate: bool = False) -> list[ResultSpec]:
    """Allocating them is quicker, but a caller who passes `out` may have no memory for that."""
    op = call.op
    if not op.results:
        return []
    call = call.with_weights(PackedWeight.placeholder)
    if op.contract.outputs:
        with contextlib.nullcontext() if may_allocate else _AllocateNothing():
            results = call.pass_to(op.contract.outputs)
    else:
        results = _shaped_by_reference(call)
    return [ResultSpec(result.shape, result.dtype) for result in op.as_tuple(results)]


def _shaped_by_reference(call: Call) -> Any:
    is_traced = any(map(compat.is_fake, call.tensors.values()))
    shapes_only = {name: torch.empty_like(t, device=None if is_traced else META) for name, t in call.tensors.items()}
    with torch.no_grad():
        try:
            return run_reference(call.with_tensors(shapes_only))
        except Exception as error:
            if is_traced or call.device == META:
                problem = f"its reference does not run on shapes alone ({describe(error)})"
                raise ArgumentError(
                    f"{call.op.name}: {problem}; if it reads values, give define_op outputs="
                ) from error
        return run_reference(call.with_tensors({name: tensor.clone() for name, tensor in call.written.items()}))


def allocate(call: Call) -> Results:
    """Uninitialised results."""
    op = call.op
    if op.contract.outputs:
        return op.as_tuple(call.with_weights(PackedWeight.placeholder).pass_to(op.contract.outputs))
    return tuple(torch.empty(shape, dtype=dtype, device=call.device) for shape, dtype in result_specs(call))
