from . import moe_fused_gate as _source
from ._library import library

library.reexport(globals(), _source)
