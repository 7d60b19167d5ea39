"""TRT-LLM, DeepGEMM, FlashInfer, FlashMLA, cuBLAS and Transformer Engine, and our kernels with Hopper's extras."""

# Importing these declares their kernels.
from backends.nvidia import attention, blackwell, block_gemm, decode, mhc, own, rows  # noqa: F401
from backends.nvidia.registry import backend as backend
