"""AMD's AITER. `aiter.mla` is imported with the package, which Hygon's fork does not do."""

from . import mla as mla
from ._library import library as _library
from .ops import activation, gemm_op_a8w8, gemm_op_a16w16, mhc, quant, rmsnorm, topk
from .utility import dtypes as dtypes

__version__ = "0.1.21"
for _module in (activation, gemm_op_a8w8, gemm_op_a16w16, mhc, quant, rmsnorm, topk):
    _library.reexport(globals(), _module)
del activation, gemm_op_a8w8, gemm_op_a16w16, mhc, quant, rmsnorm, topk
