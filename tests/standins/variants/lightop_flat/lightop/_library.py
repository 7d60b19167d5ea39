from standin_kit.library import Library

# Without DTK the import joins a path onto ROCM_HOME = None.
library = Library("lightop", TypeError("expected str, bytes or os.PathLike object, not NoneType"))
