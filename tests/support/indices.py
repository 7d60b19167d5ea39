"""Calls whose indices hold anything."""

import torch

INDEXED = [
    ("mla_decode", {"B": 4, "heads": 2, "tokens": 64}),
    ("mla_decode", {"B": 4, "heads": 2, "tokens": 32, "page_size": 4}),
    ("paged_attention", {"T": 9, "B": 8, "heads": 1, "kv_heads": 1, "D": 16, "tokens": 40}),
    ("paged_attention", {"T": 2, "heads": 1, "kv_heads": 1, "D": 16, "tokens": 600, "window": 590}),
    ("kv_cache_write", {"T": 8, "kv_heads": 1, "slot_dtype": "int64"}),
    ("indexer_logits", {"M": 4, "heads": 8, "tokens": 128}),
    ("indexer_logits", {"M": 4, "heads": 8, "tokens": 32, "page_size": 4}),
    ("sparse_mla_decode", {"M": 1, "heads": 2, "W": 8, "C": 8}),
    ("sparse_mla_decode", {"M": 1, "heads": 2, "W": 8, "C": 8, "packed": False}),
    ("topk_transform", {"M": 8, "L": 128, "k": 4}),
    ("topk_transform", {"M": 8, "L": 128, "k": 4, "shifted": True}),
    ("indexer_prefill_logits", {"M": 8, "heads": 8, "N": 70, "L": 100}),
    ("indexer_cache_gather", {"N": 70, "B": 7, "page_size": 4}),
    ("sparse_cache_write", {"M": 8, "slot_dtype": "int64"}),
    ("sparse_cache_write", {"M": 8, "packed": False}),
    ("indexer_cache_write", {"M": 8}),
    ("output_projection", {"M": 8, "heads": 1, "D": 128, "G": 1, "N": 8, "fp8_activations": True}),
    ("rope", {"M": 8, "heads": 1}),
    ("qkv_prepare", {"M": 8, "heads": 1}),
    ("indexer_query", {"M": 8, "heads": 1}),
    ("compress_kv", {"M": 8, "d": 128, "cache_kind": "indexer"}),
    ("grouped_gemm", {"M": 9, "G": 7, "N": 64, "K": 128}),
    ("grouped_gemm", {"M": 9, "G": 7, "N": 64, "K": 128, "dtype": "float8_e4m3fn"}),
    ("grouped_gemm", {"M": 9, "G": 7, "N": 16, "K": 32, "b_dtype": "uint8"}),
    ("moe_route", {"M": 4, "E": 8, "k": 2, "V": 4}),
    ("fused_moe", {"M": 4, "E": 4, "H": 32, "I": 32, "k": 2, "w_dtype": "float8_e4m3fn", "id_dtype": "int64"}),
    ("fused_moe", {"M": 12, "E": 2, "H": 32, "I": 32, "k": 2, "w_dtype": "uint8"}),
    ("markov_greedy_step", {"B": 8, "V": 64, "R": 16}),
]


def with_wild_indices(call):
    """The call with each of its integer tensors in turn filled with values far outside any operand, and some inside."""
    for name, tensor in call.tensors.items():
        if tensor.dtype in (torch.int32, torch.int64):
            limits = torch.iinfo(tensor.dtype)
            values = tensor.new_tensor([-1, 10**6, limits.min, limits.max, 3, -(10**6), limits.max - 3, 1])
            yield call.with_tensors({name: values.repeat(tensor.numel())[: tensor.numel()].view(tensor.shape)})
