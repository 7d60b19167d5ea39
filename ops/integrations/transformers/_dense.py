"""The norm and the gated MLP, which every known family has."""

from torch import Tensor, nn
from transformers.activations import SiLUActivation

import ops
from ops.integrations.transformers._routed import Routed, may_bypass

SILU = (SiLUActivation, nn.SiLU)


class RoutedNorm(Routed):
    ops = ("rms_norm",)
    weight: nn.Parameter
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        return ops.rms_norm(hidden_states, self.weight, eps=self.variance_epsilon)


class RoutedMlp(Routed):
    ops = ("swiglu",)
    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear
    act_fn: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        if not may_bypass(self.act_fn, *SILU):
            return super().forward(x)
        return self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x), limit=self.__dict__.get("limit")))
