"""The vLLM plugin, which `hal_route` loads when HAL_ROUTE is set. docs/vllm.md describes it."""

from ops.integrations._engine import checking, parts, sites

VERSION = "0.35.0"
V4_PARTS = ("mhc", "attention", "experts", "head")
PARTS = (*V4_PARTS, "norm", "activation", "paged_attention")


def register() -> None:
    """vLLM calls it in every process. Only a worker goes on to import a model's code."""
    requested = parts.requested(PARTS)
    checking.is_on()  # A misspelt setting should fail now.
    sites.require_version("vllm", VERSION)
    from ops.integrations.vllm import worker

    worker.install(requested)
