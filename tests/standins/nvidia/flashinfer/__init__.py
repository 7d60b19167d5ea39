"""FlashInfer. The mHC functions, the GEMM and the quantiser live in their own modules alone."""

from standin_kit.library import is_newer

from . import activation, attn_scores, fused_moe, norm, topk
from . import decode as decode
from . import gemm as gemm
from . import mhc as mhc
from . import mla as mla
from . import prefill as prefill
from ._library import library as _library
from .topk import TopKTieBreak as TopKTieBreak

__version__ = "0.7.8" if is_newer("flashinfer") else "0.6.18.post1"
for _module in (activation, norm, topk, *[attn_scores] * is_newer("flashinfer")):
    _library.reexport(globals(), _module)
_library.reexport(globals(), fused_moe, only={"mxfp8_quantize"})
