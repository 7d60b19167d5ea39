"""AMD's AITER. `aiter.mla` is imported with the package, which Hygon's fork does not do."""

import os

from . import mla as mla
from ._library import VERSION as __version__  # noqa: F401
from ._library import library as _library
from .ops import activation, gemm_op_a8w8, gemm_op_a16w16, mhc, quant, rmsnorm, topk
from .ops.enum import ActivationType as ActivationType
from .ops.enum import QuantType as QuantType
from .utility import dtypes as dtypes

# The tuned tables are merged into a folder at a fixed place, which every user of the machine shares.
if temporary := os.environ.get("STANDIN_TEMP"):
    os.makedirs(os.path.join(temporary, "aiter_configs"), exist_ok=True)
for _module in (activation, gemm_op_a8w8, gemm_op_a16w16, mhc, quant, rmsnorm, topk):
    _library.reexport(globals(), _module)
del activation, gemm_op_a8w8, gemm_op_a16w16, mhc, quant, rmsnorm, topk
