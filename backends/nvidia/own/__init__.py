"""Our kernels that need Hopper. Importing these declares them."""

from backends.nvidia.own import cuda, dependent, scheduled  # noqa: F401
