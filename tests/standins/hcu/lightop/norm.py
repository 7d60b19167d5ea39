from . import rmsnorm as _source
from ._library import library

library.reexport(globals(), _source)
