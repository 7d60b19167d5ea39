from standin_kit.library import Library, architecture

library = Library("aiter", RuntimeError("ROCm version file not found"))
ARCH = architecture("gfx942")
# Like the real import, an architecture that AITER does not know is a KeyError.
COMPUTE_UNITS = {"gfx942": 304, "gfx950": 256, "gfx90a": 104}[ARCH]
