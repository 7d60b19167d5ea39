"""The portable Triton kernels again, with programmatic dependent launch."""

from dataclasses import replace
from typing import Any

from torch import Tensor

import hal
from backends._own import declare
from backends.nvidia.registry import ONLY_HOPPER, backend
from backends.portable import catalog


def _gemm_priority(platform: hal.Platform, a: Tensor, b: Tensor, **_: Any) -> int:
    return 150 if b.stride(1) == 1 and len(a) <= (256 if len(b) <= 2048 else 16) else 70


# With more launches in flight, the others gain nothing or lose.
_PRIORITIES: dict[str, Any] = {
    "hc_combine": 150,
    "mhc_post": 150,
    "gemm_bf16_fp32": _gemm_priority,
    "markov_greedy_step": 150,
    "grouped_splits": 150,
    "rms_norm": 150,
    "add_rms_norm": 150,
    "swiglu": 150,
    "quant_fp8": 150,
    "gemm_fp8_block": lambda platform, a, *_, **__: 150 if len(a) <= 128 else 45,
    "indexer_logits": lambda platform, q, *_: 150 if len(q) <= 512 else 90,
    "indexer_cache_write": 150,
    "sparse_mla_decode": 70,
    "sparse_cache_write": 150,
}

for _kernel in catalog.KERNELS:
    if _kernel.op in _PRIORITIES:
        _needs = {**_kernel.needs, "hooks": "backends.nvidia.kernels.dependent_launch:HOOKS"}
        declare(backend, replace(_kernel, needs=_needs), "triton_pdl", priority=_PRIORITIES[_kernel.op], **ONLY_HOPPER)
