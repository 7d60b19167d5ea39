"""`paged_attention` on FlashAttention 3 for Hopper, its own package or vLLM's copy, and on FlashInfer for Blackwell."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import hal
from backends.common import paged_attention as paged
from backends.common.checks import require, within_int32
from backends.nvidia import BLACKWELL, HOPPER, backend
from backends.nvidia.attention.flashinfer_dense import WORKSPACE_BYTES
from backends.nvidia.runtime import ahead_of_triton_if, flashinfer_pdl

_declare = functools.partial(backend.kernel, "paged_attention", strided=paged.STRIDED)


def _priority(rank: int, platform: hal.Platform, q: Tensor, *tensors: Tensor, **_: Any) -> int:
    return ahead_of_triton_if(paged.is_prefill(q, tensors[2]), rank)


def _flash_takes(
    has_sinks: bool, platform: hal.Platform, q: Tensor, *tensors: Tensor, sinks: Tensor | None, **options: Any
) -> str | None:
    k_cache, v_cache, page_table, *_ = tensors
    fits_sinks = sinks is None or (sinks.dtype == q.dtype == torch.bfloat16 and len(sinks) <= 64)
    return require(
        *paged.usual_needs(q, k_cache, v_cache, page_table, options["softmax_scale"]),
        (k_cache.dtype == q.dtype, "caches of q's dtype: with fp8 ones it would round q too"),
        (q.shape[2] <= 256, "D of at most 256"),
        (has_sinks or sinks is None, "no sinks"),
        (fits_sinks, "sinks and q in bf16, and at most 64 heads"),
    )


@_declare(
    "flash_attn_3",
    needs={"attend": "flash_attn_interface:flash_attn_with_kvcache"},
    accepts=functools.partial(_flash_takes, False),
    priority=functools.partial(_priority, 100),
    determinism="run",
    archs=HOPPER,
)
def _flash(lib: SimpleNamespace, q: Tensor, *tensors: Tensor, **options: Any) -> Tensor:
    k_cache, v_cache, page_table, seq_lens, query_starts = tensors
    out = lib.attend(
        q,
        k_cache,
        v_cache,
        cache_seqlens=seq_lens.clamp(0, paged.longest_request(k_cache, page_table)),
        page_table=page_table,
        cu_seqlens_q=query_starts,
        max_seqlen_q=len(q),
        softmax_scale=options["softmax_scale"],
        causal=True,
        window_size=paged.window_size(options["window"]),
    )
    rows = torch.arange(len(q), device=q.device)
    return paged.zero_rows(out.contiguous(), (rows < query_starts[0]) | (rows >= query_starts[-1]))


@_declare(
    "vllm_flash_attn_3",
    needs={
        "attend": "vllm.vllm_flash_attn:flash_attn_varlen_func",
        "extension": "vllm.vllm_flash_attn:torch.ops._vllm_fa3_C.fwd",
        "triton": "triton",
        "bound": f"{__package__}.flash_attention_bounds:bound",
    },
    accepts=functools.partial(_flash_takes, True),
    priority=functools.partial(_priority, 105),
    determinism="run",
    archs=HOPPER,
    writes_out=True,
)
def _vllm_flash(lib: SimpleNamespace, q: Tensor, *tensors: Tensor, out: Tensor, **options: Any) -> None:
    k_cache, v_cache, page_table, seq_lens, query_starts = tensors
    longest = paged.longest_request(k_cache, page_table)
    lib.attend(
        q,
        k_cache,
        v_cache,
        max_seqlen_q=len(q),
        cu_seqlens_q=query_starts,
        max_seqlen_k=longest,
        seqused_k=lib.bound(seq_lens, query_starts, longest, out),
        softmax_scale=options["softmax_scale"],
        causal=True,
        window_size=paged.window_size(options["window"]),
        block_table=page_table,
        out=out,
        fa_version=3,
        s_aux=options["sinks"],
    )


def _flashinfer_takes(platform: hal.Platform, q: Tensor, *tensors: Tensor, **options: Any) -> str | None:
    k_cache, v_cache, page_table, *_ = tensors
    return require(
        *paged.usual_needs(q, k_cache, v_cache, page_table, options["softmax_scale"]),
        (k_cache.dtype == q.dtype, "caches of q's dtype"),
        (k_cache.stride() == v_cache.stride(), "the same strides in both caches"),
        (q.shape[2] in (64, 128, 256), "D of 64, 128 or 256"),
        (k_cache.shape[1] in (16, 32, 64), "pages of 16, 32 or 64 tokens"),
        within_int32(q),
    )


@_declare(
    "flashinfer",
    needs={
        "decode": "flashinfer.decode:trtllm_batch_decode_with_kv_cache",
        "prefill": "flashinfer.prefill:trtllm_batch_context_with_kv_cache",
    },
    accepts=_flashinfer_takes,
    priority=functools.partial(_priority, 100),
    archs=BLACKWELL,
    writes_out=True,
)
def _flashinfer(
    lib: SimpleNamespace, q: Tensor, k_cache: Tensor, v_cache: Tensor, *tensors: Tensor, out: Tensor, **options: Any
) -> None:
    """Its TRT-LLM kernels. The wrappers of its others plan on the host, from lengths that only the GPU has."""
    table, lengths, starts, most_queries, longest, is_void = paged.Batch.of(q, k_cache, *tensors)
    operands = q, (k_cache, v_cache), q.new_empty(WORKSPACE_BYTES, dtype=torch.uint8)
    sinks = options["sinks"]
    keywords = {
        "block_tables": table,
        "seq_lens": lengths,
        "bmm1_scale": options["softmax_scale"],
        "bmm2_scale": 1.0,
        "window_left": paged.window_size(options["window"])[0],
        "out": out,
        "sinks": None if sinks is None else sinks.float(),
        "kv_layout": "NHD",
        "enable_pdl": flashinfer_pdl(lib),
    }
    if most_queries == 1:
        lib.decode(*operands, max_seq_len=longest, backend="trtllm-gen", **keywords)
    else:
        sums = {"cum_seq_lens_q": starts, "cum_seq_lens_kv": pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))}
        lib.prefill(*operands, max_q_len=most_queries, max_kv_len=longest, batch_size=len(table), **sums, **keywords)
    paged.zero_rows(out, is_void)
