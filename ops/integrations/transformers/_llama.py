"""Llama and the models that share its norm and MLP. The classes are written out so that they can be pickled."""

from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.mistral.modeling_mistral import MistralMLP, MistralRMSNorm
from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP, Qwen2RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP, Qwen3RMSNorm

from ops.integrations.transformers._dense import RoutedMlp, RoutedNorm
from ops.integrations.transformers._family import Family


class RoutedLlamaRMSNorm(RoutedNorm, LlamaRMSNorm): ...


class RoutedLlamaMLP(RoutedMlp, LlamaMLP): ...


class RoutedMistralRMSNorm(RoutedNorm, MistralRMSNorm): ...


class RoutedMistralMLP(RoutedMlp, MistralMLP): ...


class RoutedQwen2RMSNorm(RoutedNorm, Qwen2RMSNorm): ...


class RoutedQwen2MLP(RoutedMlp, Qwen2MLP): ...


class RoutedQwen3RMSNorm(RoutedNorm, Qwen3RMSNorm): ...


class RoutedQwen3MLP(RoutedMlp, Qwen3MLP): ...


_STOCK = {
    "attention": "its keys and values are apart, and the attention ops take one tensor that is both",
    "projections, embeddings and rotary positions": "they are not routed",
}

LLAMA_STYLE = {
    "Llama": Family([RoutedLlamaRMSNorm, RoutedLlamaMLP], _STOCK),
    "Mistral": Family([RoutedMistralRMSNorm, RoutedMistralMLP], _STOCK),
    "Qwen2": Family([RoutedQwen2RMSNorm, RoutedQwen2MLP], _STOCK),
    "Qwen3": Family([RoutedQwen3RMSNorm, RoutedQwen3MLP], _STOCK),
}
