"""The modules that transformers' fine-grained FP8 quantiser puts into a V4. The ops read their weights as they are."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8GroupedLinear, FP8Linear

import ops
from ops._common import FP8
from ops.gemm.scales import BLOCK, SCALES
from ops.integrations.transformers._dense import SILU
from ops.integrations.transformers._routed import IMPLEMENTATION, Routed, may_bypass

QUANTISED = (FP8Linear, FP8Experts)


def stored(module: FP8Linear) -> tuple[Tensor, Tensor]:
    """The weight and its scales. transformers marks them as trainable, which they are not."""
    return module.weight.detach(), module.weight_scale_inv.detach()


class RoutedFP8Linear(Routed, FP8Linear):
    ops = ("linear_fp8",)

    def forward(self, input: Tensor) -> Tensor:
        rows = ops.linear_fp8(input.reshape(-1, input.shape[-1]), *stored(self))
        output = rows.view(*input.shape[:-1], self.out_features)
        return output if self.bias is None else output + self.bias


class RoutedFP8GroupedLinear(Routed, FP8GroupedLinear):
    """Called only where attention cannot hand its weights to `output_projection`."""

    ops = ("linear_fp8",)

    def by_group(self) -> tuple[Tensor, Tensor]:
        weight, scale = (part.view(self.n_groups, -1, part.shape[1]) for part in stored(self))
        return weight, scale

    def forward(self, x: Tensor) -> Tensor:
        groups = zip(x.reshape(-1, *x.shape[-2:]).unbind(1), *self.by_group(), strict=True)
        return torch.stack([ops.linear_fp8(*operands) for operands in groups], 1).view(*x.shape[:-1], -1)


class RoutedFP8Experts(Routed, FP8Experts):
    ops = ("fused_moe",)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.config._experts_implementation != IMPLEMENTATION:
            return super().forward(hidden_states, top_k_index, top_k_weights)
        if not may_bypass(self.act_fn, *SILU):  # transformers' own loop, without its look-up of an implementation.
            return inspect.unwrap(FP8Experts.forward)(self, hidden_states, top_k_index, top_k_weights)
        weights = self.gate_up_proj.detach(), self.down_proj.detach()
        scales = {"w13_scale": self.gate_up_proj_scale_inv.detach(), "w2_scale": self.down_proj_scale_inv.detach()}
        return ops.fused_moe(hidden_states, *weights, top_k_weights.float(), top_k_index, limit=self.limit, **scales)


def objection(module: Any) -> str | None:
    """Why the ops cannot read this module's weights."""
    is_linear = isinstance(module, FP8Linear)
    is_mxfp4 = not is_linear and module.down_proj.dtype == torch.int8
    if not is_mxfp4 and tuple(module.block_size or ()) != (BLOCK, BLOCK):
        return f"has scales for blocks of {module.block_size}, and the ops take {BLOCK} x {BLOCK}"
    for name in ("weight",) if is_linear else ("gate_up_proj", "down_proj"):
        kinds = {name: (torch.int8,) if is_mxfp4 else FP8, f"{name}_scale_inv": SCALES}
        for part, dtypes in kinds.items():
            if (dtype := getattr(module, part).dtype) not in dtypes:
                return f"holds {part} in {dtype}, and the ops take {' or '.join(map(str, dtypes))}"
    if isinstance(module, FP8GroupedLinear) and (module.out_features % (BLOCK * module.n_groups) or module.has_bias):
        return f"has a bias, or groups that are not whole blocks of {BLOCK} rows"
    if not is_linear and not is_mxfp4 and module.intermediate_dim % BLOCK:
        return f"has fp8 experts {module.intermediate_dim} wide, which is not whole blocks of {BLOCK}"
    if getattr(module, "swiglu_alpha", None) is not None:
        return "has a swiglu_alpha, which fused_moe does not compute"
    return None
