"""The moments of a worker's start-up at which the model is routed, warmed up and frozen."""

import functools
from collections.abc import Sequence
from typing import Any

from vllm import envs
from vllm.distributed import is_global_first_rank
from vllm.model_executor.model_loader import base_loader
from vllm.v1.worker.worker_base import WorkerWrapperBase

import hal
from ops.integrations._engine import checking, sites
from ops.integrations.vllm.routing import Routing, logger


def install(requested: Sequence[str]) -> None:
    repack = sites.require_signature(
        base_loader.process_weights_after_loading, ("model", "model_config", "target_device")
    )
    if hasattr(repack, "__wrapped_by_hal__"):
        return
    # vLLM keys its compile cache by these, and would otherwise load a graph that was traced without our ops.
    envs.environment_variables["HAL_ROUTE"] = lambda: ",".join(requested)
    loading: list[Routing] = []

    @functools.wraps(repack)
    def route_then_repack(model: Any, model_config: Any, target_device: Any) -> None:
        """Until vLLM repacks them, the weights are this rank's share in the checkpoint's layout."""
        for routing in loading:
            routing.route(model, target_device)
        repack(model, model_config, target_device)

    def load_model(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        config = wrapper.worker.vllm_config
        if checking.is_on() and not config.model_config.enforce_eager:
            raise hal.ArgumentError("HAL_ROUTE_CHECK needs --enforce-eager, since a graph cannot compare results")
        wrapper.hal_routing = routing = Routing(config, requested)
        loading.append(routing)
        try:
            with routing.while_loading():
                result = wrapper.worker.load_model(*args, **kwargs)
        finally:
            loading.clear()
        if is_global_first_rank():
            logger.info("%s", routing.line())
        return result

    def compile_or_warm_up_model(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        """The caches exist by now, and vLLM captures its graphs next."""
        if routing := vars(wrapper).get("hal_routing"):
            routing.warm_up(wrapper.worker.model_runner)
            hal.freeze()
        return wrapper.worker.compile_or_warm_up_model(*args, **kwargs)

    route_then_repack.__wrapped_by_hal__ = True  # type: ignore[attr-defined]
    base_loader.process_weights_after_loading = route_then_repack
    # Executors reach any platform's worker through this wrapper, which forwards what it lacks.
    WorkerWrapperBase.load_model = load_model
    WorkerWrapperBase.compile_or_warm_up_model = compile_or_warm_up_model
