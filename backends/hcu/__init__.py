"""LightOp, sgl-kernel, BoltOPs, and Hygon's AITER and FlashMLA, on Hygon's HCUs.

Written from their source, without the hardware. So none declares a determinism level, which would be untested.
"""

from backends.hcu import attention, gemm, indexer, mhc, rows  # noqa: F401  # Importing them declares their kernels.
from backends.hcu.registry import backend as backend
