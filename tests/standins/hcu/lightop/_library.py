from standin_kit.library import Library, architecture

# Without DTK the import joins a path onto ROCM_HOME = None.
library = Library("lightop", TypeError("expected str, bytes or os.PathLike object, not NoneType"))
ARCH = architecture("gfx936")
