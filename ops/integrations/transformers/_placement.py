"""Device maps. The accelerate package wraps `forward` in a hook that moves a module's inputs, or its weights too."""

from typing import Any

from torch import nn


def _hook_on(module: nn.Module) -> Any:
    """The device map's hook, if the module's `forward` is that hook's wrapper."""
    hook, wrapped = module.__dict__.get("_hf_hook"), getattr(module.__dict__.get("forward"), "func", None)
    is_wrapper = getattr(wrapped, "__module__", None) == type(hook).__module__ == "accelerate.hooks"
    return hook if is_wrapper and type(hook).__name__ == "AlignDevicesHook" else None


def _holder(module: nn.Module) -> str:
    """The attribute with the module's own `forward`. Removing the hook leaves that on the instance."""
    return "_old_forward" if _hook_on(module) else "forward"


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether anything but a device map has replaced this instance's `forward`."""
    if "forward" not in module.__dict__:
        return False
    own = getattr(module, _holder(module))
    return getattr(own, "__func__", None) is not type(module).forward or own.__self__ is not module


def is_offloaded(module: nn.Module) -> bool:
    """Its weights are there only while it is called."""
    hook = _hook_on(module)
    return hook is not None and hook.offload


def change_class(module: nn.Module, routed: type[nn.Module]) -> None:
    module.__class__ = routed
    if "forward" in module.__dict__:
        setattr(module, _holder(module), routed.forward.__get__(module))
