from standin_kit.library import Library

library = Library("flashinfer", RuntimeError("no CUDA installation found"))
