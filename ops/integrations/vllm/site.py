"""Checking mode for a site that is a plain function of its arguments."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ops.integrations._engine import checking

ROUNDING = 2e-2
"""The tolerance where the two sides differ only in how they round to bf16."""


def beside(site: str, ours: Callable[..., Any], stock: Callable[..., Any], tolerance: float) -> Callable[..., Any]:
    """`ours`, which in checking mode is compared with `stock`. That gets copies, since it may work in place."""
    if not checking.is_on():
        return ours

    def both(*args: Any, **kwargs: Any) -> Any:
        results = ours(*args, **kwargs)
        copies = [arg.clone() if isinstance(arg, Tensor) else arg for arg in args]
        checking.compare(site, results, stock(*copies, **kwargs), tolerance)
        return results

    return both
