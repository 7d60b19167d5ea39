"""FlashInfer. The mHC functions, the GEMM and the quantiser live in their own modules alone."""

from . import activation, norm, topk
from . import gemm as gemm
from . import mhc as mhc
from ._library import library as _library
from .topk import TopKTieBreak as TopKTieBreak

__version__ = "0.6.18.post1"
for _module in (activation, norm, topk):
    _library.reexport(globals(), _module)
