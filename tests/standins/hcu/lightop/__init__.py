"""LightOp's new layout. Its modules by category, such as `lightop.attention`, need an import of their own."""

from . import fuse_silu_mul_quant, fuse_topk_transform, rmsnorm
from . import op as op
from ._library import library as _library

__version__ = "0.6.0+das.dtk2604"
for _module in (fuse_silu_mul_quant, fuse_topk_transform, rmsnorm):
    _library.reexport(globals(), _module)
