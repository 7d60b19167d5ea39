"""What fills the sparse attention's caches: our kernels for `qkv_prepare` and `compress_kv`."""

from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import has_aligned_rows, require
from backends.nvidia.runtime import declare_cuda, declare_with_pdl
from backends.portable import attention as portable
from ops.attention.cache import PACKED_BYTES, PACKED_D, is_packed
from ops.attention.entries import is_indexers


def _compress_takes(platform: hal.Platform, *tensors: Tensor, hadamard: bool, fp8_dtype: Any, **__: Any) -> str | None:
    _, _, ape, norm_weight, _, cos_sin, state, *_, cache, _ = tensors
    head_dim, window = len(norm_weight), ape.numel() // len(norm_weight)
    is_attentions = is_packed(cache) and (head_dim, cache.shape[2]) == (PACKED_D, PACKED_BYTES) and not hadamard
    word = 8 if is_attentions else 4
    return require(
        (
            is_attentions or (head_dim == 128 and is_indexers(cache, head_dim)),
            "attention's packed cache without hadamard, or the indexer's with d = 128",
        ),
        (window == 8 or (window == 128 and is_attentions), "windows of 8 tokens, or of 128 for attention's cache"),
        (fp8_dtype in (None, torch.float8_e4m3fn), "e4m3fn"),
        (cos_sin.shape[1] % 4 == 0, "an R that is a multiple of 4"),
        (has_aligned_rows(state), "state rows that are dense and 16-byte aligned"),
        (cache.data_ptr() % word == cache.stride(0) % word == 0, f"pages that are {word}-byte aligned"),
    )


declare_cuda(
    "compress_kv",
    f"{__package__}.compress:launcher",
    accepts=_compress_takes,
    strided={"kv", "score", "state", "state_table", "cache"},
)
declare_with_pdl(portable.PREPARE)
declare_with_pdl(portable.COMPRESS)
