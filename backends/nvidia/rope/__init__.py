"""Rotary position embedding: our kernel with PDL, and the libraries'."""

from backends.nvidia.rope import libraries  # noqa: F401
from backends.nvidia.runtime import declare_with_pdl
from backends.portable import rope as portable

declare_with_pdl(portable.ROPE)
