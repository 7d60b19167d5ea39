from . import fuse_topk_transform as _source
from ._library import library

library.reexport(globals(), _source, only=["topk_transform_1024"])
