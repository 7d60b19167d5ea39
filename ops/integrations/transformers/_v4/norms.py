"""V4's two norms."""

from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RMSNorm, DeepseekV4UnweightedRMSNorm

import ops
from ops.integrations.transformers._dense import RoutedNorm
from ops.integrations.transformers._routed import Routed


class RoutedRMSNorm(RoutedNorm, DeepseekV4RMSNorm): ...


class RoutedUnweightedRMSNorm(Routed, DeepseekV4UnweightedRMSNorm):
    ops = ("rms_norm",)

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, eps=self.eps)
