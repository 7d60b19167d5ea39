import functools
import os

from standin_kit import topk
from standin_kit.library import require

_ADAPTIVE, _RADIX, _ONLY_512 = "0", "1", "2"


@functools.cache
def _backend():
    # The misspelling is LightOp's.
    backend = os.environ.get("SGL_USE_LIGHTOP_TOPK_BACKAND") or _ADAPTIVE
    require(backend in (_ADAPTIVE, _RADIX, _ONLY_512), f"unknown top-k backend {backend}")
    return backend


def transform(k, *arguments):
    require(k == 512 or _backend() != _ONLY_512, "top-k backend 2 requires K = 512")
    select = topk.select_stably if _backend() == _ADAPTIVE else topk.select_by_atomics
    topk.lightop_transform(k, select, *arguments)
