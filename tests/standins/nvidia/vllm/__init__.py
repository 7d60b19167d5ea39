"""vLLM, as far as the torch ops of its extension and its FlashAttention go.

variants/vllm has its copies of other libraries.
"""

__version__ = "0.35.0"
