"""The earlier home of two BoltOPs functions."""

from standin_kit import boltops_core

from .._library import library

mhc_post_fwd = library.function(boltops_core.mhc_post_fwd)
pre_big_fuse_tilelang = library.function(boltops_core.pre_big_fuse_tilelang)
library.hide_missing(globals())
