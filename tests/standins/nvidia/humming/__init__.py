"""Humming on Hopper, as far as its indexed GEMM over MXFP4 goes."""

__version__ = "0.1.19"
