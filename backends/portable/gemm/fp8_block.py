"""`gemm_fp8_block`: the grouped GEMM with one group."""

from typing import Any

from torch import Tensor

from backends.common.launch import Run, Target
from backends.portable.moe import grouped_gemm


def launcher(target: Target, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, **options: Any) -> Run:
    run = grouped_gemm.launcher(target, a, b[None], None, **options)
    return lambda a, a_scale, b, b_scale, out: run(a, b, None, a_scale, b_scale, out)
