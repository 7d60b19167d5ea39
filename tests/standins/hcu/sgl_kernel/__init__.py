"""sgl-kernel built for Hygon's DTK. Importing it is what fills torch.ops.sgl_kernel."""

from standin_kit.library import Library, architecture
from standin_kit.sgl_core import register_activation, register_topk

__version__ = "0.4.6.post1"
_library = Library("sgl_kernel", ImportError("libgalaxyhip.so.5: cannot open shared object file"))
deepseek_v4_topk_transform_512 = register_topk(_library, architecture("gfx936"))
register_activation(_library)
_library.hide_missing(globals())
