"""The variant of a call: what besides its sizes may send a kernel down another path."""

import math
from dataclasses import dataclass, field

import torch

from hal.backend.kernel import Kernel
from hal.base.layout import is_dense, span
from hal.op.arguments import Case, dtype_name, label
from hal.op.call import Call
from hal.op.definition import Op

Traits = frozenset[str]
"""Such as "x=float16", "sinks=None", "limit given" and "cache padded"."""
Layout = list[int]
"""The offset from an aligned address and then the strides, in elements."""


def _layout_name(tensor: torch.Tensor) -> str:
    if tensor.dim() and tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
        return "transposed"
    # Only where it departs from a dense tensor, whose rows may have any length.
    steps = [
        stride * tensor.element_size()
        for dim, stride in enumerate(tensor.stride())
        if tensor.shape[dim] > 1 and stride != math.prod(tensor.shape[dim + 1 :])
    ]
    return "unaligned" if any(step % 16 for step in (tensor.data_ptr(), *steps)) else "padded"


def _strided(kernel: Kernel, call: Call) -> dict[str, torch.Tensor]:
    """The tensors that reach the kernel with other strides than the usual ones."""
    tensors = call.tensors.items() if kernel.strided else ()
    return {name: t for name, t in tensors if name in kernel.strided and not is_dense(t)}


def switches_of(op: Op) -> list[str]:
    """The options that have a few values, or may be left out."""
    options = ((name, op.parameters[name]) for name in op.options if name != op.contract.lossy_option)
    return [
        name
        for name, parameter in options
        if parameter.kind is not torch.device
        and (parameter.is_optional or parameter.choices or parameter.kind in (bool, torch.dtype))
    ]


def traits_of(kernel: Kernel, call: Call) -> Traits:
    op, tensors = call.op, call.tensors
    traits = [f"{name}={dtype_name(tensors[name].dtype) if name in tensors else None}" for name in op.tensors]
    for name in switches_of(op):
        parameter, value = op.parameters[name], call.case.get(name, call.values[name])
        is_named = value is None or parameter.choices or parameter.kind in (bool, torch.dtype)
        traits.append(f"{name}={value}" if is_named else f"{name} given")
    return frozenset((*traits, *(f"{name} {_layout_name(t)}" for name, t in _strided(kernel, call).items())))


def _laid_out(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A copy with these strides, or longer ones where its shape needs them, and NaN or nonsense in the gaps."""
    offset, *strides = layout
    if len(strides) < tensor.dim():
        return tensor
    strides, extent = strides[len(strides) - tensor.dim() :], 1
    for dim in sorted(range(tensor.dim()), key=lambda dim: (strides[dim] or math.inf, -dim)):
        strides[dim] = max(strides[dim], extent) if tensor.shape[dim] > 1 else strides[dim]
        extent += strides[dim] * max(tensor.shape[dim] - 1, 0)
    memory = tensor.new_empty(offset + extent)
    view = memory.as_strided(tensor.shape, strides, offset)
    if not tensor.is_meta:
        memory.view(torch.uint8).fill_(0xFF)
        view.copy_(tensor)
    return view


@dataclass(frozen=True)
class Recipe:
    """A call in plain values, from which another process can make one like it."""

    case: Case
    layouts: dict[str, Layout] = field(default_factory=dict)

    @classmethod
    def of(cls, kernel: Kernel, call: Call) -> "Recipe":
        strided = _strided(kernel, call).items()
        return cls(call.case, {name: [t.data_ptr() % 16 // t.element_size(), *t.stride()] for name, t in strided})

    def build(self, op: Op, device: torch.device) -> Call:
        call = op.build(self.case, device)
        changed = {name: _laid_out(t, self.layouts[name]) for name, t in call.tensors.items() if name in self.layouts}
        return op.checked(call.with_tensors(changed).values) if changed else call

    def __str__(self) -> str:
        strides = (f"{name}.stride={tuple(layout[1:])}" for name, layout in self.layouts.items())
        return " ".join((label(self.case), *strides))


def bytes_of(call: Call) -> int:
    return sum(span(tensor) * tensor.element_size() for tensor in call.tensors.values())
