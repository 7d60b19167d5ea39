"""SGLang, as far as the kernels that it compiles at their first call go. They check their tensors and raise."""

from standin_kit.library import Library, is_newer

library = Library("sglang", ImportError("libnuma.so.1: cannot open shared object file"))
__version__ = "1.0.1" if is_newer("sglang") else "0.5.23"
