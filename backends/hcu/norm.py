"""The norms."""

from types import SimpleNamespace

from torch import Tensor

from backends.common.norm import add_rms_norm_on_copies, norm_takes
from backends.hcu import BELOW_OURS, LIGHTOP_FIRST, declare, in_lightop

_MODULES = "", ".norm", ".rmsnorm"
NEEDS = {"norm": in_lightop("rms_norm", *_MODULES)}


@declare(
    "rms_norm",
    "lightop",
    needs=NEEDS,
    accepts=norm_takes,
    priority=LIGHTOP_FIRST,
    writes_out=True,
)
def rms_norm(lib: SimpleNamespace, x: Tensor, weight: Tensor, *, eps: float, out: Tensor) -> None:
    lib.norm(x, weight, eps, out=out)  # Without `out` it overwrites x.


declare(
    "add_rms_norm",
    "lightop",
    needs={"add_norm": in_lightop("fused_add_rms_norm", *_MODULES)},
    accepts=norm_takes,
    priority=BELOW_OURS,
    writes_out=True,
    in_place=True,
)(add_rms_norm_on_copies)
