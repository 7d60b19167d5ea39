"""AITER and sgl-kernel on AMD's gfx942 and gfx950.

Written from their source, without the hardware. So none declares a determinism level, which would be untested.
"""

from backends.rocm import gemm, indexer, mhc, mla, rows, sparse  # noqa: F401  # Importing them declares their kernels.
from backends.rocm.registry import backend as backend
