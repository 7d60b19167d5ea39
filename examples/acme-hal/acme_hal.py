"""A backend for kernel-hal. It never imports acme_lib: hal does, once a child process has survived it."""

from types import SimpleNamespace

from torch import Tensor

import hal

backend = hal.Backend("acme", vendors={"cpu"}, libraries={"acme_lib": hal.Library("pip install acme-hal")})


def fits(platform: hal.Platform, residual: Tensor, pre: Tensor) -> str | None:
    return None if residual.shape[1] == 4 else "needs 4 streams"


@backend.kernel("hc_combine", "fused", needs={"combine": "acme_lib:combine"}, accepts=fits, determinism="run")
def fused(lib: SimpleNamespace, residual: Tensor, pre: Tensor) -> Tensor:
    out = residual.new_empty(residual.shape[0], residual.shape[2])
    lib.combine(out, residual, pre.float())
    return out
