"""The moments of SGLang's start-up at which the ops are prepared, agreed among the ranks and frozen."""

from collections.abc import Callable, Sequence
from typing import Any

import hal
from hal.base.logs import info_once
from hal.platforms.devices import platform_of, resolve_device
from hal.selection import policies
from ops.integrations._engine import checking
from ops.integrations._engine.parts import Summary
from ops.integrations.sglang._hooks import Hook, is_replaced
from ops.integrations.sglang._site import Site


class Lifecycle:
    def __init__(self, parts: Sequence[str], sites: Sequence[Site]) -> None:
        policies.current()  # Later, a site would take a misspelt HAL_ variable for a call that it cannot serve.
        self._parts, self._sites = parts, sites
        self._why_stock: dict[Site, str] = {}
        self._is_prepared = False

    def hooks(self) -> list[Hook]:
        return [
            *(site.hook() for site in self._sites),
            Hook("sglang.srt.model_executor.model_runner.ModelRunner.load_model", self._before_loading, ()),
            Hook("sglang.srt.managers.scheduler.Scheduler.init_all_cuda_graphs", self._after_capture, ()),
        ]

    def _before_loading(self, load_model: Callable[[Any], Any], runner: Any) -> Any:
        # The device is chosen and the ranks have met, and the probe's children still find the GPU's memory free.
        if not self._is_prepared:  # A draft model comes second, and not on every rank.
            self._prepare(runner.device)
            self._is_prepared = True
        return load_model(runner)

    def _prepare(self, device: str) -> None:
        from sglang.srt.runtime_context import get_exec, get_parallel

        settings = get_exec()
        for site in self._sites:
            if why := _obstacle(site, settings, device):
                self._why_stock[site], site.is_on = why, False
        self.report()
        if names := sorted({op for site in self._sites if site.is_on for op in site.ops}):
            hal.prepare(names, device)
            # Each rank repeats mHC and the router, and must get the same bits. An elastic rank may start alone.
            ranks = get_parallel().tp_group
            if ranks.world_size > 1 and settings.moe.elastic_ep_backend is None:
                hal.share_plan(ranks.cpu_group, device=device)

    def _after_capture(self, capture: Callable[[Any], Any], scheduler: Any) -> Any:
        result = capture(scheduler)
        if self._is_prepared:
            hal.freeze()
        return result

    def report(self) -> None:
        summary = Summary()
        for part in self._parts:
            sites = [site for site in self._sites if site.part == part]
            if not sites:
                summary.stock(part, "not in HAL_ROUTE")
            for site in sites:
                if site in self._why_stock:
                    summary.stock(part, self._why_stock[site])
                else:
                    summary.routed(part)
        info_once(summary.line() + " Checking mode is on." * checking.is_on())


def _obstacle(site: Site, settings: Any, device: str) -> str | None:
    if platform_of(resolve_device(device)).arch == "unknown":
        return f"no backend knows this {device} device"
    if settings.deterministic.rl_on_policy_target is not None:
        return "--rl-on-policy-target needs the trainer's bits"
    if settings.deterministic.enable_deterministic_inference and policies.current().determinism != "batch":
        return "--enable-deterministic-inference needs HAL_DETERMINISM=batch"
    if site.part == "mhc" and settings.comm.enable_symm_mem:
        return "--enable-symm-mem wants its results in NCCL's memory"
    return f"another plugin replaces {site.name}" if is_replaced(site.path) else None
