"""sgl-kernel built for ROCm. Importing it is what fills torch.ops.sgl_kernel."""

from standin_kit.library import Library, architecture
from standin_kit.sgl_core import register_activation, register_topk

__version__ = "0.4.6.post1"
_library = Library("sgl_kernel", ImportError("libamdhip64.so.7: cannot open shared object file"))
deepseek_v4_topk_transform_512 = register_topk(_library, architecture("gfx942"))
register_activation(_library)
_library.hide_missing(globals())
