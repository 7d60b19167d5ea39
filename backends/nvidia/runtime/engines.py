"""What the adapters for the kernels inside SGLang and vLLM share."""

from collections.abc import Callable, Mapping
from typing import Any

from backends.nvidia import HOPPER_AND_BLACKWELL, backend

_PRIORITIES = {"sglang": 44, "vllm": 42, "flashinfer": 40}


def declare_behind(op: str, name: str, needs: Mapping[str, str], **traits: Any) -> Callable[..., Any]:
    """A kernel that benchmarks/engines.py finds no faster than ours, from a library that is slow to start."""
    traits = {"archs": HOPPER_AND_BLACKWELL, "determinism": "run", "on_demand": True, **traits}
    return backend.kernel(op, name, needs=needs, priority=_PRIORITIES[name.partition("_")[0]], **traits)


def in_sglang(path: str) -> str:
    return f"sglang.kernels.ops.{path}"


def in_vllm(op: str) -> str:
    """Importing the extension registers its torch ops."""
    return f"vllm._C_stable_libtorch:torch.ops._C.{op}"
