"""Rotary position embedding: our kernel with PDL."""

from backends.nvidia.runtime import declare_with_pdl
from backends.portable import rope as portable

declare_with_pdl(portable.ROPE)
