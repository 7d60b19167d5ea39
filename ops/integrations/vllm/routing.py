"""Decides which parts of a loaded model are routed, and says so."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from vllm.distributed import get_tp_group
from vllm.logger import init_logger

import hal
from hal.selection import policies
from ops.integrations._engine.parts import Summary
from ops.integrations.vllm import V4_PARTS

logger = init_logger("vllm.kernel_hal")


def powers_of_two(most: int) -> list[int]:
    """From 1, and then `most` itself."""
    return sorted({most, *(1 << power for power in range(most.bit_length()))})


def _is_quantised(module: nn.Module) -> bool:
    return type(getattr(module, "quant_method", None)).__name__.startswith(("Fp8", "Mxfp4"))


class Routing:
    def __init__(self, config: Any, requested: Sequence[str]) -> None:
        self.config, self.requested, self.summary = config, requested, Summary()
        self.attentions: list[Any] = []
        self.warm_ups: list[Callable[[], None]] = []
        self.has_reached_draft = False
        self._device: torch.device | None = None
        self._is_shared = False
        self._missing_kernels: list[Exception] = []

    def while_loading(self) -> contextlib.AbstractContextManager[None]:
        if (
            self.config.device_config.device_type != "cpu"
            or self.config.model_config.hf_config.model_type != "deepseek_v4"
        ):
            return contextlib.nullcontext()
        from ops.integrations.vllm.v4 import cpu

        return cpu.kernels_put_off(self._missing_kernels)

    def route(self, model: nn.Module, device: torch.device) -> None:
        """The first model is the target, and a later one its draft."""
        from ops.integrations.vllm import activation, norm, paged_attention, v4

        self.has_reached_draft = is_draft = self._device is not None
        self._device = torch.empty(0, device=device).device
        if backbone := v4.backbone_of(model):
            v4.route(self, model, backbone, self._device)
        else:
            for part in filter(self.wants, V4_PARTS):
                self.summary.stock(part, "the draft model's" if is_draft else "the model is not DeepSeek-V4")
        for part, module in {"norm": norm, "activation": activation, "paged_attention": paged_attention}.items():
            if self.wants(part):
                module.route(self, model)
        if self._missing_kernels and any(map(_is_quantised, model.modules())):
            raise hal.HalError(
                "vLLM has no kernels of its own for V4 on this CPU, so attention and experts must both be routed, "
                f"and HAL_ROUTE_CHECK cannot run. {self.line()}"
            ) from self._missing_kernels[0]

    def wants(self, part: str) -> bool:
        return part in self.requested

    def prepare(self, ops: Sequence[str]) -> None:
        """Before any weight is packed, so that the ranks choose one format, and before the caches take the memory."""
        hal.prepare(ops, self._device)
        if get_tp_group().world_size > 1 and not self._is_shared:
            hal.share_plan(get_tp_group().cpu_group, device=self._device)
            self._is_shared = True

    def warm_up(self, runner: Any) -> None:
        """Compiles our kernels for every size of step, unless vLLM was told to skip its own warm-up."""
        if self._device is None or self._device.type == "cpu" or not self.config.kernel_config.enable_jit_warmup:
            return
        for warm_up in self.warm_ups:
            warm_up()
        for rows in powers_of_two(self.config.scheduler_config.max_num_batched_tokens):
            _, last_rows = runner._dummy_run(rows, skip_eplb=True)
            if last_rows is not None and not runner.is_pooling_model:
                with torch.inference_mode():
                    runner.get_model().compute_logits(last_rows)
            for attention in {attention.ratio: attention for attention in self.attentions}.values():
                for length in powers_of_two(self.config.model_config.max_model_len):
                    attention.warm_up(rows, length)

    def line(self) -> str:
        from ops.integrations.vllm import PARTS

        if self._device is None:
            for part in self.requested:
                self.summary.stock(
                    part, f"load format {self.config.load_config.load_format} repacks the weights itself"
                )
        for part in PARTS:
            if not self.wants(part):
                self.summary.stock(part, "not in HAL_ROUTE")
        line = self.summary.line()
        if policies.current().determinism == "batch":
            line += " Only the routed parts are batch-invariant."
        return line
