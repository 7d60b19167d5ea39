"""TRT-LLM, DeepGEMM, FlashInfer, FlashMLA, cuBLAS and Transformer Engine, and our kernels with Hopper's extras."""

from backends.nvidia import attention, block_gemm, decode, mhc, own, rows  # noqa: F401  # Importing them declares their kernels.
from backends.nvidia.registry import backend as backend
