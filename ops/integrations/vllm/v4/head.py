"""The part `head`: the GEMM that gives the logits, which cuBLAS would make depend on the batch."""

from typing import Any

from torch import Tensor

import ops
from ops.integrations._engine import sites
from ops.integrations.vllm.site import ROUNDING, beside


def route(model: Any) -> None:
    processor = model.logits_processor
    stock = sites.require_signature(processor._apply_head, ("lm_head", "hidden_states", "embedding_bias"))

    def logits(lm_head: Any, hidden: Tensor, bias: None) -> Tensor:
        rows = ops.gemm_bf16_fp32(hidden.flatten(0, -2), lm_head.weight.data)
        return rows.unflatten(0, hidden.shape[:-1]).to(processor.head_dtype or hidden.dtype)

    processor._apply_head = beside("head", logits, stock, ROUNDING)
