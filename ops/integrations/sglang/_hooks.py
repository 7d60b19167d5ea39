"""Putting hooks into SGLang, and making sure that they are there."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hal.base.failures import describe
from ops.integrations._engine.sites import UnsupportedEngine, require_signature, resolve


class Hook(NamedTuple):
    target: str
    around: Callable[..., Any]
    """Gets SGLang's own function, then the call's arguments."""
    parameters: Sequence[str]
    declared_by: str | None = None
    """The function that has those parameters, where the target only passes on what it is given."""


def install(hooks: Sequence[Hook]) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for hook in hooks:
        require_signature(hook.declared_by or hook.target, hook.parameters)
    # Not by `register`: the loader would apply those after the last plugin, and only log a failure. Nor by an early
    # `apply_hooks`, after which SGLang ignores other plugins' hooks on the same targets.
    for hook in hooks:
        try:
            original = resolve(hook.target)
            HookRegistry._apply_target(hook.target, [(HookType.AROUND, hook.around, None)])
        except Exception as error:
            raise UnsupportedEngine(f"SGLang could not apply the hook on {hook.target}: {describe(error)}") from error
        if getattr(resolve(hook.target), "__wrapped__", None) is not original:
            raise UnsupportedEngine(f"SGLang did not apply the hook on {hook.target}")


def is_replaced(target: str) -> bool:
    """Whether another plugin has put its own function in the place of ours."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    return any(kind is HookType.REPLACE for kind, *_ in HookRegistry._hooks.get(target, ()))
