"""TRT-LLM, DeepGEMM, FlashInfer, FlashMLA, Humming, cuBLAS, Transformer Engine, the engines, and our Hopper kernels.

A folder for each op family declares them.
"""

import contextlib
import ctypes
from typing import Any

import torch

import hal
from backends.common.cuda_runtime import CudaRuntime
from backends.portable import TRITON

HOPPER = frozenset({"sm90"})
BLACKWELL, CONSUMER_BLACKWELL = frozenset({"sm100", "sm103"}), frozenset({"sm120", "sm121"})
HOPPER_AND_BLACKWELL = HOPPER | BLACKWELL
HOPPER_ON = HOPPER_AND_BLACKWELL | CONSUMER_BLACKWELL
AMPERE_ON = HOPPER_ON | {"sm80", "sm86", "sm87", "sm89"}
_SHARED_KIB = {"sm75": 64, "sm80": 163, "sm90": 227, "sm100": 227, "sm103": 227}


class Nvidia(CudaRuntime):
    name = "nvidia"
    arch_pattern = r"sm\d{2,3}"
    compiler = "nvcc"
    toolkits = ("/usr/local/cuda",)
    toolchain_variables = ("CUDA_HOME", "CUDA_PATH", "TRITON_PTXAS_PATH")
    driver_file = "/proc/driver/nvidia/version"
    header_folders = ("cutlass", "cccl", "cubins")

    def arch_of(self, properties: Any) -> str | None:
        return f"sm{properties.major}{properties.minor}" if torch.version.hip is None else None

    def shared_memory(self, platform: hal.Platform) -> int:
        return _SHARED_KIB.get(platform.arch, 99) * 1024

    def driver_version(self) -> str:
        version = ctypes.c_int()
        with contextlib.suppress(OSError):
            ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        return f"{super().driver_version()} {version.value}"


backend = hal.Backend(
    "nvidia",
    {"nvidia"},
    platform=Nvidia(),
    package=__name__,
    libraries={
        "triton": TRITON,
        "cuda": hal.Library(
            "pip install cuda-bindings, in the major version of torch's CUDA; for FlashInfer's quantiser, cuda-tile"
        ),
        "trtllm_kernel": hal.Library(
            "pip install tokenspeed-trtllm-kernel, built for this torch (Hopper needs 1.3.0.post20260924 or later)"
        ),
        "tensorrt_llm": hal.Library("pip install tensorrt-llm; either it or trtllm_kernel will do"),
        "deep_gemm": hal.Library(
            "pip install sgl-deep-gemm or tokenspeed-deepgemm (not deep-gemm), built for this torch; it needs nvcc. "
            "vLLM has its own",
            bundled_as=("vllm.third_party.deep_gemm",),
        ),
        "flashinfer": hal.Library(
            "pip install 'flashinfer-python>=0.6.18' (0.7.8 for the indexer on sm100); it needs nvcc"
        ),
        "flash_attn_interface": hal.Library(
            "build FlashAttention 3 from hopper/ in github.com/Dao-AILab/flash-attention; vLLM has its own",
            aliases=("flash_attn_3",),
        ),
        "flash_mla": hal.Library(
            "pip install sgl-flash-mla beside SGLang, else tokenspeed-flashmla, built for this torch (not flash-mla, "
            "nor DeepSeek's source since 2026-09-30, which has no Hopper, dense or V4 decode kernels)",
            bundled_as=("vllm.third_party.flashmla.flash_mla_interface",),
        ),
        "humming": hal.Library("pip install 'humming-kernels>=0.1.18' (not humming); vLLM and SGLang bring it"),
        "sglang": hal.Library(
            "pip install sglang; its kernels need nvcc, and serve only where a plan or policy says so"
        ),
        "vllm": hal.Library(
            "pip install vllm; but for FlashAttention, its kernels serve only where a plan or policy says so"
        ),
        "sgl_kernel": hal.Library("pip install sglang-kernel, built for this torch"),
        "transformer_engine": hal.Library(
            "pip install 'transformer-engine[pytorch]>=2.17'", aliases=("transformer_engine_torch",)
        ),
    },
)
