"""Maths, raw-memory access and fault injection shared by the stand-in libraries."""
