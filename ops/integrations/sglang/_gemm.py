"""The fp32 GEMMs of the router and the compressors, and the linear layers in block fp8."""

from typing import Any

import torch
from torch import Tensor

import ops
from ops.integrations.sglang._site import Site, Unserved, copies_of

_FP32_TOLERANCE = 1e-4
_FP8_TOLERANCE = 6e-2  # Each side may round the activations to fp8 in its own way.


def linear_bf16_fp32(x: Tensor, y: Tensor, *, hpc_kernel_min_m: int | None = None) -> Tensor:
    return ops.gemm_bf16_fp32(x, y)


def tiny_gemm(x: Tensor, w: Tensor, out: Tensor | None = None, *, out_dtype: torch.dtype | None = None) -> Tensor:
    if (out_dtype if out is None else out.dtype) != torch.float32:
        raise Unserved("its result is not fp32")
    return ops.gemm_bf16_fp32(x, w, out=out)


def fp8_linear(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    if not self.block_quant or self.use_mxfp8 or list(self.weight_block_size) != [128, 128]:
        raise Unserved("its scales are not for blocks of 128 x 128")
    is_repacked = getattr(layer, "use_intel_amx_backend", False) or getattr(layer.weight, "is_shuffled", False)
    if self.use_marlin or is_repacked or layer.weight_scale_inv.dtype != torch.float32:
        raise Unserved("SGLang has repacked its weight or its scales")
    if not isinstance(x, Tensor):
        raise Unserved("its input is already quantised")
    weight, scale = layer.weight.data, layer.weight_scale_inv.data  # Not as SGLang's subclasses of Parameter.
    y = ops.linear_fp8(x.reshape(-1, x.shape[-1]), weight, scale, fp8_activations=True)
    return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], y.shape[-1])


_FP32 = ["gemm_bf16_fp32"]
SITES = (
    Site("gemm", "kernels.ops.gemm.bf16_fp32.linear_bf16_fp32", linear_bf16_fp32, _FP32, _FP32_TOLERANCE),
    Site(
        "gemm", "kernels.ops.gemm.tiny_gemm.tiny_gemm_bf16", tiny_gemm, _FP32, _FP32_TOLERANCE, scratch=copies_of("out")
    ),
    Site("linear", "srt.layers.quantization.fp8.Fp8LinearMethod.apply", fp8_linear, ["linear_fp8"], _FP8_TOLERANCE),
)
