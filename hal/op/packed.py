"""Weights and caches in a kernel's own layout."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hal import compat
from hal.base import plugins
from hal.base.layout import contiguous_copy, is_dense
from hal.errors import ArgumentError
from hal.op.arguments import dtype_name
from hal.op.inputs import dtype_named

FORMAT_SUFFIX = ".format"
"""A case names the format of the weight `b` under "b.format"."""


@dataclass(frozen=True)
class WeightFormat:
    """Made by `Backend.weight_format`."""

    id: str
    pack: Callable[[Tensor], Tensor]
    unpack: Callable[["PackedWeight"], Tensor]
    holds: Callable[[Tensor], bool] | None = None
    """Whether it has room for a weight's values, where some have none."""

    def packed(self, weight: Tensor) -> "PackedWeight":
        data = self.pack(weight.detach())
        return PackedWeight(data if is_dense(data) else contiguous_copy(data), self.id, weight.shape, weight.dtype)


formats: dict[str, WeightFormat] = {}


def find_format(name: object) -> WeightFormat:
    if name not in formats:
        for plugin in plugins.everything():
            getattr(plugin, "kernels", None)  # A backend declares its formats with its kernels.
    if not isinstance(name, str) or name not in formats:
        raise ArgumentError(f"no backend here has the weight format {name!r}; valid: {', '.join(formats) or 'none'}")
    return formats[name]


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """What `hal.pack` makes of a weight or a cache. It is no tensor, so nothing can read it in the wrong layout."""

    data: Tensor = field(repr=False)
    format: str
    shape: torch.Size
    """Like `dtype`, that of the weight before it was packed."""
    dtype: torch.dtype
    descriptor: str = field(init=False, repr=False)
    """All but the data, as text that a compiled graph can hold."""

    requires_grad = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "descriptor", json.dumps([self.format, list(self.shape), dtype_name(self.dtype)]))

    @classmethod
    def described(cls, data: Tensor, descriptor: str) -> "PackedWeight":
        name, shape, dtype = json.loads(descriptor)
        return cls(data, name, torch.Size(shape), dtype_named(dtype))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        return self.holding(self.data.to(device=device))

    def holding(self, data: Tensor) -> "PackedWeight":
        return PackedWeight(data, self.format, self.shape, self.dtype)

    def unpack(self) -> Tensor:
        """The weight as it was before it was packed."""
        return find_format(self.format).unpack(self)

    def data_for(self, plain: Tensor) -> Tensor:
        """What `data` would be for other values."""
        return find_format(self.format).packed(plain).data

    def placeholder(self) -> Tensor:
        """A tensor of the weight's shape and dtype that takes no memory, for an op's `check` and `outputs`."""
        return self.data.new_empty((), dtype=self.dtype).expand(self.shape)

    # With these, the warm path's key tells packed weights apart as it does tensors, at no cost to plain calls.
    def stride(self) -> tuple[Any, ...]:
        return self.format, self.data.shape, self.data.stride(), self.data.dtype

    def data_ptr(self) -> int:
        return self.data.data_ptr()

    def is_neg(self) -> bool:
        return self.data.is_neg()

    def is_conj(self) -> bool:
        return self.data.is_conj()


torch.serialization.add_safe_globals([PackedWeight])
compat.register_pytree_node(
    PackedWeight,
    lambda weight: ([weight.data], weight.descriptor),
    lambda leaves, descriptor: PackedWeight.described(next(iter(leaves)), descriptor),
    serialized_type_name="hal.PackedWeight",
    flatten_with_keys_fn=lambda weight: ([(compat.attribute_key("data"), weight.data)], weight.descriptor),
)
