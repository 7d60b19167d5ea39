from standin_kit.library import Library, architecture

library = Library("aiter", RuntimeError("rocminfo found no HCU"))
ARCH = architecture("gfx936")
