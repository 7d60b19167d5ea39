"""All that hangs off an op's reference function. docs/defining-ops.md is the manual."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from hal.op.arguments import Case

if TYPE_CHECKING:
    from hal.op.call import Call

Results = tuple[torch.Tensor, ...]
Built = tuple[Any, ...]
"""A call's positional arguments. A dict at the end holds its keywords."""


@dataclass(frozen=True, kw_only=True)
class Contract:
    """Callables take the op's arguments, except as noted."""

    inputs: Callable[..., Built | torch.Tensor]
    """Gets an `Inputs` and a case's fields, all with defaults."""
    name: str | None = None
    """By default the reference's, less a "_reference" at its end."""
    check: Callable[..., None] | None = None
    """Gets an `Arguments` first. By default the annotations are checked, and the sizes follow from `inputs`."""
    check_values: Callable[..., None] | None = None
    """Like `check`, but it may read values. It runs before the reference on a CPU, and under the policy of its name."""
    outputs: Callable[..., Any] | None = None
    """Returns uninitialised results. By default their shapes follow from the reference."""
    tolerance: float | Callable[["Call"], float] | None = None
    """By default it follows from the narrowest dtype."""
    samples: Sequence[Case] = ({},)
    """What the probe tries, smallest first. Between them they should reach each path that serving takes."""
    edge_cases: Sequence[Case] = ()
    benchmarks: Sequence[Case] = ({},)
    batch_dims: tuple[str, ...] | None = None
    """The first one counts rows. By default, the first size of `inputs`."""
    per_row: tuple[str, ...] | Callable[..., tuple[str, ...]] | None = None
    """The arguments whose first dimension counts rows; empty where rows depend on each other."""
    may_overwrite: Mapping[str, str] = field(default_factory=dict)
    """For a result, the input that its `out` may be."""
    dry_run: bool = True
    """Whether the reference is run on the first sample as the op is defined, to check the roles against it."""

    select: Callable[["Call", torch.Tensor], dict[str, Any]] | None = None
    """Where other arguments say which row is which: gets some rows, ascending, and returns those arguments."""
    as_stored: tuple[str, ...] = ()
    """Operands that the fp64 reference gets unwidened: it widens them piece by piece, or their dtype is an encoding."""
    extras: tuple[str, ...] = ()
    """Optional tensors and options, last in the signature, that only the kernels which declare them know of."""
    features: Mapping[str, Callable[["Call"], bool]] = field(default_factory=dict)
    """Kinds of call that came after the op's release. Only the kernels that name one in their `extras` get it."""
    error: Callable[["Call", Results, Results], float] | None = None
    """For results that relative L2 cannot judge. Gets the call, its results and the expected ones."""
    canonical: bool = False
    """Whether a deterministic kernel must return exactly the reference's results."""
    batch_invariant: Callable[..., Any] | None = None
    """The reference under "batch"; by default it is run a row at a time."""
    stage: Callable[..., torch.Tensor] | None = None
    """Runs on every call and replaces the first argument: for values that come from the host."""
    lossy_option: str | None = None
    """An option by which a call allows or refuses lossy kernels, whatever the policy says."""
    eager: Callable[..., Any] | None = None
    """What an engine would write in torch, where the reference is slower for the sake of exactness."""
    reference_competes: bool = True
    """False where on a GPU it does many times a kernel's work. Tuning then times it only for lack of a kernel."""
    traffic: Callable[["Call"], int] | None = None
    """The fewest bytes to move, where that is not every input and result once."""
