"""FlashInfer's mHC and paged top-k. The mHC functions live in `flashinfer.mhc` alone."""

from . import mhc as mhc
from . import topk
from ._library import library as _library
from .topk import TopKTieBreak as TopKTieBreak

__version__ = "0.6.18.post1"
_library.reexport(globals(), topk)
