"""Judges values that were rounded as coarsely as fp8 is, where a kernel and the reference may part at a tie."""

import math

from torch import Tensor


def distance_to_tie(found: Tensor, nearest: Tensor, exact: Tensor) -> float:
    """How far an exact value must move for `found` to be its nearest, over its row's largest. The worst of them."""
    if exact.numel() == 0:
        return 0.0
    further = (found.double() - exact).abs() - (nearest.double() - exact).abs()
    errors = further.amax(-1) / (2 * exact.abs().amax(-1).clamp(min=1e-30))
    return errors.nan_to_num(math.inf, math.inf).clamp(min=0).max().item()
