"""DeepGEMM. Its host checks raise RuntimeError."""

from standin_kit.library import is_newer

from . import _attention, _fp4, _gemm, _new_mqa, _old_mqa
from ._library import library as _library

__version__, _mqa = ("0.2.5", _new_mqa) if is_newer("deep_gemm") else ("0.1.4", _old_mqa)
for _module in (_attention, _fp4, _gemm, _mqa):
    _library.reexport(globals(), _module)
