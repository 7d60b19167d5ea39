"""SGLang on the ops. Its plugin loader calls `register` in every process, where HAL_ROUTE is set."""

from ops.integrations._engine import checking
from ops.integrations._engine.parts import requested
from ops.integrations._engine.sites import require_version
from ops.integrations.sglang import _cache, _gemm, _layers, _markov, _mhc, _topk
from ops.integrations.sglang._hooks import install
from ops.integrations.sglang._lifecycle import Lifecycle

VERSIONS = ("1.0.1",)
SITES = (*_mhc.SITES, *_topk.SITES, *_gemm.SITES, *_markov.SITES, *_layers.SITES, *_cache.SITES)
PARTS = tuple(dict.fromkeys(site.part for site in SITES))

_registered = False


def register() -> None:
    """Hooks the parts that HAL_ROUTE names. Raises a `hal.HalError` unless every hook is in place."""
    global _registered
    parts = requested(PARTS)
    if _registered or not parts:
        return
    require_version("sglang", VERSIONS)
    checking.is_on()  # A misspelt setting should fail now.
    lifecycle = Lifecycle(PARTS, [site for site in SITES if site.part in parts])
    install(lifecycle.hooks())
    _registered = True
    lifecycle.report()
