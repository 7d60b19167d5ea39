"""Attention over paged caches."""

from ops.attention.compress import *
from ops.attention.dense import *
from ops.attention.kv_cache import *
from ops.attention.paged import *
from ops.attention.prepare import *
from ops.attention.sparse import *
