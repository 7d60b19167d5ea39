"""What the launchers of our own kernels share. Imports neither Triton nor CUDA.

A launcher takes a `Target` and the op's arguments. It does all that depends on their layout alone, and returns a `Run`.
What it compiles must be what it compiles at one of the two powers of two around each size, as a warm-up has only those.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from hal import Platform

T = TypeVar("T")
Run = Callable[..., Any]
"""Takes the op's tensors by position, and then those of its results."""


@dataclass(frozen=True)
class Target:
    """What a launcher plans for."""

    lib: SimpleNamespace
    """The kernel's symbols, and what hal adds to them."""
    invariant: bool = False
    """Whether the batch must have no say in how a row is computed."""

    @property
    def platform(self) -> Platform:
        return self.lib.platform

    @property
    def pdl(self) -> bool:
        return self.lib.pdl

    @property
    def hooks(self) -> Mapping[str, Any]:
        """A vendor's PROLOGUE and PREFETCH functions for PDL, and the launch options that go with them."""
        return getattr(self.lib, "pdl_hooks", {}) if self.pdl else {}

    @property
    def key_tile(self) -> int:
        """The side of the square tiles in which a vendor keeps the keys of the indexer's pages, or 0 for plain rows."""
        return getattr(self.lib, "key_tile", 0)

    @property
    def has_large_smem(self) -> bool:
        """Whether the large tiles fit: in the shared memory of an H100, or in the 160 KiB of gfx950."""
        return self.platform.shared_memory >= 227 * 1024 or self.platform.arch == "gfx950"

    def tiling(self, default: T) -> T:
        """A tactic replaces fields of the tiling that the launcher would choose."""
        return default._replace(**self.lib.tactic) if self.lib.tactic else default  # type: ignore[attr-defined]


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def ceil_pow2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def floor_pow2(size: int) -> int:
    return 1 << size.bit_length() - 1


def clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))


def allocator(device: torch.device, dtype: torch.dtype, *shape: int) -> Callable[[], Tensor]:
    return functools.partial(torch.empty, shape, dtype=dtype, device=device)
