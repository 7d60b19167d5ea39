"""Lets vLLM build V4 on a CPU without AMX, where it has no fp8 or MXFP4 kernel of its own and ours will serve."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.quantization import fp8, mxfp4


@contextlib.contextmanager
def kernels_put_off(missing: list[Exception]) -> Iterator[None]:
    """vLLM chooses kernels as it builds each module. Its refusals go into `missing`, for a part that stays stock."""

    def lenient(choose: Callable[..., Any], unused: Any) -> Callable[..., Any]:
        def choice(*args: Any, **kwargs: Any) -> Any:
            try:
                return choose(*args, **kwargs)
            except (ValueError, NotImplementedError) as error:
                missing.append(error)
                return unused

        return choice

    choices = [
        (fp8, "init_fp8_linear_kernel", SimpleNamespace(input_quant_key=lambda: None)),
        (fp8, "select_fp8_moe_backend", (Fp8MoeBackend.CPU, cpu_moe.CPUExpertsFp8)),
        (mxfp4, "select_deepseek_v4_mxfp4_moe_backend", (mxfp4.Mxfp4MoeBackend.CPU, cpu_moe.CPUExpertsMxfp4)),
    ]
    with contextlib.ExitStack() as stack:
        for module, name, unused in choices:
            stack.enter_context(mock.patch.object(module, name, lenient(getattr(module, name), unused)))
        yield
