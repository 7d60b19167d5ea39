"""Hides the real vendor libraries that lie later on the path, so that a lane is the same on any machine.

It also makes a lane's many processes quicker.
"""

import contextlib
import os
import sys
from importlib.machinery import PathFinder

LIBRARIES = "aiter boltops deep_gemm flash_mla flashinfer lightop sgl_kernel tensorrt_llm trtllm_kernel"

earlier = sys.path[: sys.path.index(os.path.dirname(__file__))]
for name in [
    *LIBRARIES.split(),
    "flash_attn",
    "flash_attn_interface",
    "humming",
    "sglang",
    "transformer_engine",
    "vllm",
]:
    if PathFinder.find_spec(name, earlier) is None:
        sys.modules[name] = None

with contextlib.suppress(ImportError):  # Its own sitecustomize is shadowed by this one.
    import quick_start

    quick_start.shorten()
if os.environ.get("STANDIN_QUICK_TRITON"):  # Only from here does it reach the probe's child too.
    from tests.support.interpreter import speed_up

    speed_up()
