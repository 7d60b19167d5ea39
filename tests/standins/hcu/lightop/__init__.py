"""LightOp's new layout. `lightop.attention` and `lightop.sampling` need an import of their own."""

from . import fuse_topk_transform
from . import op as op
from ._library import library as _library

__version__ = "0.6.0+das.dtk2604"
_library.reexport(globals(), fuse_topk_transform)
