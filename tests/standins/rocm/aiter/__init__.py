"""AMD's AITER. `aiter.mla` is imported with the package, which Hygon's fork does not do."""

from . import mla as mla
from ._library import library as _library
from .ops import gemm_op_a16w16, mhc, topk
from .utility import dtypes as dtypes

__version__ = "0.1.21"
for _module in (gemm_op_a16w16, mhc, topk):
    _library.reexport(globals(), _module)
del gemm_op_a16w16, mhc, topk
