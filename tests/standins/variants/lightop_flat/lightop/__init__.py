"""LightOp's old flat layout: the top-k transform is in `lightop.fuse_topk_transform` and nowhere else."""

from . import _library as _library

__version__ = "0.5.0+das.dtk25042"
