"""Hygon's fork of AITER: no `mla`, no fused mHC, no per-row top-k, and a `moe_c_op` that AMD's lacks."""

from ._library import library as _library
from .ops import mhc as _mhc
from .ops import moe_c_op as _moe_c_op
from .utility import dtypes as dtypes

__version__ = "0.1.7"
_library.reexport(globals(), _mhc)
_library.reexport(globals(), _moe_c_op)
