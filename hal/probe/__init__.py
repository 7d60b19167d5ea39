"""Finds out, safely and once, which kernels work on this machine."""
