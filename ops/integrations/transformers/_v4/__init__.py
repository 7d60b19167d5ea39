"""DeepSeek-V4."""

import copy
import math
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts, DeepseekV4MLP

from ops.integrations.transformers._dense import RoutedMlp
from ops.integrations.transformers._family import Family
from ops.integrations.transformers._routed import IMPLEMENTATION
from ops.integrations.transformers._v4 import experts, quantised
from ops.integrations.transformers._v4.attention import RoutedAttention
from ops.integrations.transformers._v4.compression import RoutedIndexer
from ops.integrations.transformers._v4.norms import RoutedRMSNorm, RoutedUnweightedRMSNorm
from ops.integrations.transformers._v4.streams import (
    RoutedDecoderLayer,
    RoutedHyperConnection,
    RoutedHyperHead,
    start_relay,
)


class RoutedSharedExpert(RoutedMlp, DeepseekV4MLP): ...


class _DeepseekV4(Family):
    quant_methods, quantised = ("fp8",), quantised.QUANTISED

    def objection(self, module: nn.Module) -> str | None:
        if (
            isinstance(module, DeepseekV4MLP | DeepseekV4Experts | FP8Experts)
            and not 0 < (module.limit or 0) < math.inf
        ):
            return f"has the swiglu_limit {module.limit}, and swiglu takes a finite one above 0"
        return quantised.objection(module) if isinstance(module, self.quantised) else None

    def connect(self, model: PreTrainedModel) -> None:
        base: Any = model.base_model
        if start_relay not in base._forward_pre_hooks.values():
            _give_own_config(model)
            base.register_forward_pre_hook(start_relay, with_kwargs=True)
        elif model.config is not base.config:  # The base model was accelerated by itself.
            _give_own_config(model)
        model.set_attn_implementation(IMPLEMENTATION)
        model.set_experts_implementation(IMPLEMENTATION)

    def ops_of(self, module: nn.Module) -> tuple[str, ...]:
        if isinstance(module, DeepseekV4Experts | quantised.RoutedFP8Experts):
            config: Any = module.config
            return experts.OPS if config._experts_implementation == IMPLEMENTATION else ()
        if isinstance(module, RoutedAttention):
            projection = ("output_projection",) * isinstance(module.o_a_proj, quantised.RoutedFP8GroupedLinear)
            return (*module.ops, *projection) if module.config._attn_implementation == IMPLEMENTATION else ()
        return super().ops_of(module)

    def stock_parts(self, model: PreTrainedModel) -> dict[str, str]:
        chosen = {"attention": model.config._attn_implementation, "experts": model.config._experts_implementation}
        switched = {part: f"the model was set to {name!r}" for part, name in chosen.items() if name != IMPLEMENTATION}
        return switched | super().stock_parts(model)


def _give_own_config(model: PreTrainedModel) -> None:
    """The implementations are chosen in the config, which other models may share."""
    own = copy.deepcopy(model.config)
    for module in model.modules():
        if isinstance(vars(module).get("config"), type(own)):
            vars(module)["config"] = own


DEEPSEEK_V4 = _DeepseekV4(
    [
        RoutedDecoderLayer,
        RoutedHyperConnection,
        RoutedHyperHead,
        RoutedRMSNorm,
        RoutedUnweightedRMSNorm,
        RoutedAttention,
        RoutedIndexer,
        RoutedSharedExpert,
        experts.RoutedTopKRouter,
        experts.RoutedHashRouter,
        quantised.RoutedFP8Linear,
        quantised.RoutedFP8GroupedLinear,
        quantised.RoutedFP8Experts,
    ],
    {
        "indexer scores": "indexer_logits takes fp8 keys, which would change the entries that are chosen",
        "the compressors' pooling": "compress_kv keeps its state in pages, and transformers' cache does not",
        "embeddings and unquantised projections": "no op computes them",
    },
)
