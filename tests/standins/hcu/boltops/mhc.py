from standin_kit import boltops_core

from . import _library

mhc_pre_big_fuse = _library.function(boltops_core.mhc_pre_big_fuse)
pre_big_fuse_tilelang = _library.function(boltops_core.pre_big_fuse_tilelang)
mhc_post_fwd = _library.function(boltops_core.mhc_post_fwd)
_library.hide_missing(globals())
