"""What an op does with each tensor. An annotation in its reference's signature says which."""

import enum
from dataclasses import dataclass
from typing import Annotated, TypeAlias

from torch import Tensor


class Role(enum.Enum):
    INPUT = "input"
    WEIGHT = "weight"
    CACHE = "cache"
    MUTATED = "mutated"
    OUTPUT = "output"


@dataclass(frozen=True)
class Operand:
    role: Role
    may_copy: bool = False
    """Whether a kernel that needs it contiguous gets a copy. Otherwise that kernel is passed over."""
    is_cache: bool = False
    """Then it may be in a kernel's own format, as a weight may."""

    @property
    def is_written(self) -> bool:
        return self.role in (Role.CACHE, Role.MUTATED, Role.OUTPUT)


INPUT = Operand(Role.INPUT, may_copy=True)
"""That of a plain `Tensor`."""

LargeInput: TypeAlias = Annotated[Tensor, Operand(Role.INPUT)]
"""Read, and too large to copy, as a cache is that the op only reads."""
CacheInput: TypeAlias = Annotated[Tensor, Operand(Role.INPUT, is_cache=True)]
"""A `LargeInput` that other ops write as a `Cache`, and whose format `hal.pack` may choose."""
Weight: TypeAlias = Annotated[Tensor, Operand(Role.WEIGHT)]
"""Read, the same at every call, and never copied. It may be packed."""
SmallWeight: TypeAlias = Annotated[Tensor, Operand(Role.WEIGHT, may_copy=True)]
"""A weight that is copied where a kernel needs that, as block scales are."""
Cache: TypeAlias = Annotated[Tensor, Operand(Role.CACHE, is_cache=True)]
"""Stored into, and perhaps read afterwards. A second call changes nothing more, so a failed one may be repeated."""
Mutated: TypeAlias = Annotated[Tensor, Operand(Role.MUTATED)]
"""Updated from its own values, so a failed call is never repeated."""
Output: TypeAlias = Annotated[Tensor, Operand(Role.OUTPUT)]
"""The caller's buffer, overwritten without being read."""
