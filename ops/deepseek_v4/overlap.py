"""Runs two independent chains of small kernels side by side."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from hal.platforms.devices import is_capturing

A = TypeVar("A")
B = TypeVar("B")

_MOST_ROWS = 256
"""More rows fill the GPU from one stream."""


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def side_by_side(x: Tensor, first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """Both read the rows `x`. Only a graph gains from a second stream; eager calls are bound by the host."""
    if len(x) > _MOST_ROWS or torch.compiler.is_compiling() or not is_capturing(x.device):
        return first(), second()
    main, side = torch.accelerator.current_stream(x.device), _side_stream(x.device)
    side.wait_stream(main)
    with side:
        aside = second()
    result = first()
    main.wait_stream(side)
    return result, aside
