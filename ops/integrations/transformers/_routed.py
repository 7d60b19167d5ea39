"""What the routed modules have in common."""

from typing import ClassVar

from torch import nn

from hal import compat
from ops.integrations.transformers._placement import has_foreign_forward, is_offloaded

IMPLEMENTATION = "hal"
"""Our name in transformers' attention, mask and experts registries."""


class Routed(nn.Module):
    """Comes before a stock class in the bases of the class that its instances are given.

    A routed class changes only `forward` and keeps no state, so weights, hooks, copies and files stay as they were.
    """

    ops: ClassVar[tuple[str, ...]]


def is_watched(module: nn.Module) -> bool:
    """Whether someone's hook or wrapper expects this module to be called, and may change what passes through."""
    hooks = compat.hooks_on(module)
    if hooks is None or hooks[1] or not all(map(_only_records, hooks[0])):
        return True
    return "forward" in module.__dict__ and (has_foreign_forward(module) or is_offloaded(module))


def _only_records(hook: object) -> bool:
    """transformers leaves these on the layers for good, after the first `output_hidden_states`."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def may_bypass(module: nn.Module, *classes: type) -> bool:
    """Whether an op may do this module's work without calling it. A device map may have put its weights elsewhere."""
    return type(module) in classes and not is_watched(module)
