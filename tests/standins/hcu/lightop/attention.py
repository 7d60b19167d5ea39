from . import fuse_topk_transform as _source
from . import gemmopt as _gemmopt
from ._library import library

library.reexport(globals(), _source, only=["topk_transform_512"])
library.reexport(globals(), _gemmopt)
