"""Hygon's BoltOPs. Operator families are submodules that the caller imports."""

from standin_kit.library import Library

__version__ = "0.1.0"
_library = Library("boltops", ModuleNotFoundError("No module named 'tilelang'", name="tilelang"))
