"""Declares the kernels that we wrote, each from the function that plans its launches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import hal
from backends._planning import Run, Target


@dataclass(frozen=True)
class OwnKernel:
    op: str
    needs: Mapping[str, str]
    """With "plan", which takes a `Target` and the op's arguments, and perhaps "hooks" for that `Target`."""
    accepts: Callable[..., str | None] | None = None
    strided: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    adapts_to_batch: bool = True
    """Whether the batch shapes its sums; then a second, batch-invariant kernel is declared as well."""
    tactics: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def planner(invariant: bool) -> Callable[..., Run]:
    def plan(lib: SimpleNamespace, *args: Any, **kwargs: Any) -> Run:
        return lib.plan(Target(lib.platform, invariant, lib.tactic, getattr(lib, "hooks", {})), *args, **kwargs)

    return plan


def declare(backend: hal.Backend, kernel: OwnKernel, name: str, priority: Any, **traits: Any) -> None:
    """`traits` are further keywords of `Backend.kernel`."""
    traits |= {"needs": kernel.needs, "accepts": kernel.accepts, "strided": kernel.strided, "extras": kernel.extras}
    traits["planned"] = True
    level: Any = "run" if kernel.adapts_to_batch else "batch"
    backend.kernel(kernel.op, name, determinism=level, priority=priority, tactics=kernel.tactics, **traits)(
        planner(False)
    )
    if kernel.adapts_to_batch:
        lower = (lambda *args, **kwargs: priority(*args, **kwargs) - 5) if callable(priority) else priority - 5
        backend.kernel(kernel.op, f"{name}_invariant", determinism="batch", priority=lower, **traits)(planner(True))
