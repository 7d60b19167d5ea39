"""FlashMLA's decode entry and its dense kernel, which DeepSeek's and Hygon's builds expose alike."""

import dataclasses

import torch

from .attention import VALUE_DIM, attend
from .library import abort_unless, exit_with, require, require_contiguous, require_dtype, require_shape
from .memory import is_vector_aligned, row_start

_PAGE_SIZE = 64
_REQUEST_OVERHEAD_PAGES = 5


@dataclasses.dataclass
class FlashMLASchedMeta:
    have_initialized: bool = False
    config: tuple | None = None
    # Dense, per request: the length it had when the plan was made, and the first token of each split.
    # Sparse: how many slots of each list a request had then.
    tile_scheduler_metadata: list | torch.Tensor | None = None
    num_splits: torch.Tensor | None = None


def get_mla_metadata(*args, **kwargs):
    return FlashMLASchedMeta(), None


def _plan(lengths, partitions):
    """Deal the whole batch's pages out evenly, so one request's splits depend on all the others."""
    page_counts = [-(-length // _PAGE_SIZE) for length in lengths]
    total = sum(page_counts) + _REQUEST_OVERHEAD_PAGES * len(lengths)
    share = -(-total // partitions)
    plan, room = [], share
    for length, pages in zip(lengths, page_counts, strict=True):
        starts, dealt = [], 0
        while dealt < pages:
            room = room if room > 0 else share
            starts.append(dealt * _PAGE_SIZE)
            taken = min(room, pages - dealt)
            dealt, room = dealt + taken, room - taken
        room -= _REQUEST_OVERHEAD_PAGES
        plan.append((length, starts))
    return plan


def _check_dense(q, k_cache, block_table, cache_seqlens, head_dim_v):
    require(q.dtype in (torch.bfloat16, torch.float16), f"q cannot be {q.dtype}")
    require_dtype(q.dtype, k_cache=k_cache)
    require_dtype(torch.int32, block_table=block_table, cache_seqlens=cache_seqlens)
    for name, tensor in (("q", q), ("k_cache", k_cache), ("block_table", block_table)):
        require(tensor.stride(-1) == 1, f"{name} must have a contiguous last dimension")
    require_contiguous(cache_seqlens=cache_seqlens)
    batch, _, heads, head_dim = q.shape
    require(head_dim in (512, 576) and head_dim_v == VALUE_DIM, "unsupported head dimensions")
    require(batch > 0, "batch size must be positive")
    require_shape("k_cache", k_cache, (len(k_cache), _PAGE_SIZE, k_cache.shape[2], head_dim))
    require(heads % k_cache.shape[2] == 0, "the KV heads must divide the query heads")
    require_shape("cache_seqlens", cache_seqlens, (batch,))
    require_shape("block_table", block_table, (batch, block_table.shape[1]))


def decoder(multiprocessors, query_rows_per_block, compiled_head_dims, sparse_decode):
    """`flash_mla_with_kvcache` for one build. With no multiprocessors the build cannot run here."""

    def flash_mla_with_kvcache(
        q,
        k_cache,
        block_table,
        cache_seqlens,
        head_dim_v,
        tile_scheduler_metadata,
        num_splits=None,
        softmax_scale=None,
        causal=False,
        is_fp8_kvcache=False,
        indices=None,
        attn_sink=None,
        extra_k_cache=None,
        extra_indices_in_kvcache=None,
        topk_length=None,
        extra_topk_length=None,
    ):
        meta = tile_scheduler_metadata
        require(isinstance(meta, FlashMLASchedMeta), "expected a FlashMLASchedMeta", AssertionError)
        require(num_splits is None, "num_splits must be None", AssertionError)
        config = (*q.shape[:3], *k_cache.shape[1:3], causal, is_fp8_kvcache)
        config += tuple(None if slots is None else slots.shape[-1] for slots in (indices, extra_indices_in_kvcache))
        config += (None if extra_k_cache is None else extra_k_cache.shape[1],)
        require(meta.config in (None, config), "arguments are inconsistent with sched_meta", AssertionError)
        meta.have_initialized, meta.config = True, config
        require(multiprocessors, "decode is not supported on this architecture")
        scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale

        extra = (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
        if indices is not None:
            require(not causal, "causal must be False when sparse attention is enabled", AssertionError)
            require(head_dim_v == VALUE_DIM, "only head_size_v == 512 is supported")
            return sparse_decode(q, (k_cache, indices, topk_length), extra, attn_sink, scale, is_fp8_kvcache, meta)
        sparse_only = (attn_sink, topk_length, *extra)
        require(all(value is None for value in sparse_only), "sparse-only argument given", AssertionError)
        _check_dense(q, k_cache, block_table, cache_seqlens, head_dim_v)
        batch, query_count, heads, head_dim = q.shape
        if head_dim not in compiled_head_dims:
            exit_with(1, f"Assertion failed: no dense kernel for head dim {head_dim}")
        if not (is_vector_aligned(q) and is_vector_aligned(k_cache)):
            exit_with(1, "CUDA error: misaligned address")

        kv_heads = k_cache.shape[2]
        group = heads // kv_heads
        if meta.tile_scheduler_metadata is None:
            abort_unless(cache_seqlens.min() >= 0, "illegal memory access: negative length")
            query_blocks = -(-query_count * group // query_rows_per_block)
            partitions = max(multiprocessors // kv_heads // query_blocks, 1)
            meta.tile_scheduler_metadata = _plan(cache_seqlens.tolist(), partitions)

        out = q.new_empty(batch, query_count, heads, VALUE_DIM)
        lse = torch.empty(batch, heads, query_count, dtype=torch.float32)
        for request, (length, split_starts) in enumerate(meta.tile_scheduler_metadata):
            pages = row_start(block_table, request, -(-length // _PAGE_SIZE)).long()
            abort_unless(((pages >= 0) & (pages < len(k_cache))).all(), "illegal memory access: page id")
            keys = k_cache[pages].flatten(0, 1)[:length]
            for kv_head in range(kv_heads):
                shared = slice(kv_head * group, (kv_head + 1) * group)
                values, sums = attend(q[request, :, shared], keys[:, kv_head], scale, causal, split_starts, q.dtype)
                out[request, :, shared] = values
                lse[request, shared] = sums.T
        return out, lse.masked_fill_(lse == -torch.inf, torch.inf)

    return flash_mla_with_kvcache
