"""The indexer's scores on DeepGEMM and FlashInfer, and top-k on FlashInfer."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends.common.checks import (
    require,
)
from backends.common.in_house import declare_launcher
from backends.common.indexer import paged_topk_takes
from backends.nvidia import AMPERE_ON, BLACKWELL, HOPPER_AND_BLACKWELL, HOPPER_ON, backend
from backends.nvidia.runtime import ahead_of_triton_if
from backends.nvidia.runtime.deep_gemm import RUNTIME
from ops.indexer import usable_lengths

_LOGITS_LEAD_ABOVE = 512  # Rows; a library takes four launches or more. From `hal bench indexer_logits`.
_ROW_STATES_BYTES = 2**20
_WITH_128_KIB_SMEM = HOPPER_AND_BLACKWELL | {"sm80", "sm87"}


def _queries_take(q: Tensor) -> str | None:
    return require(
        (q.dtype == torch.float8_e4m3fn, "e4m3fn"),
        (q.shape[1] in (32, 64) and q.shape[2] in (32, 64, 128), "32 or 64 heads, and D of 32, 64 or 128"),
    )


def _logits_take(
    platform: hal.Platform, q: Tensor, weights: Tensor, k_cache: Tensor, page_table: Tensor, _: Tensor
) -> str | None:
    return _queries_take(q) or require(
        (k_cache.shape[1] == 64, "pages of 64 tokens"),
        (len(k_cache) and 0 < page_table.shape[1] < 2**24, "at least one page, and fewer than 2^24 a row"),
        (k_cache.stride(0) % 16 == 0 and k_cache.data_ptr() % 16 == 0, "pages that start at multiples of 16 bytes"),
        (len(q) <= 8192, "at most 8192 rows, whose schedule must fit in shared memory"),
    )


def _flashinfer_logits_take(platform: hal.Platform, q: Tensor, *tensors: Tensor) -> str | None:
    padded_width = tensors[2].shape[1] * 64 + 256
    return _logits_take(platform, q, *tensors) or require((len(q) * padded_width < 2**31, "fewer than 2^31 scores"))


def _declare_logits(name: str, launcher: str, priority: int, needs: dict[str, str], **traits: Any) -> None:
    declare_launcher(
        backend,
        "indexer_logits",
        name,
        f"{__package__}.library_logits:{launcher}",
        needs={**needs, "triton": "triton"},
        priority=lambda platform, q, *_: ahead_of_triton_if(len(q) > _LOGITS_LEAD_ABOVE, priority),
        **{"accepts": _logits_take, "strided": {"k_cache"}, "determinism": "run", **traits},
    )


def _deep_gemm_needs(symbol: str) -> dict[str, str]:
    return {"logits": f"deep_gemm:{symbol}", "schedule": "deep_gemm:get_paged_mqa_logits_metadata", **RUNTIME}


# The newer API drops the first name. On sm100 it takes only microscaled keys, which this cache does not hold.
_declare_logits("deep_gemm", "launcher", 100, _deep_gemm_needs("fp8_paged_mqa_logits"), archs=HOPPER_AND_BLACKWELL)
_declare_logits(
    "deep_gemm_fp4_api",
    "fp4_api_launcher",
    95,
    _deep_gemm_needs("fp8_fp4_paged_mqa_logits"),
    archs=HOPPER_ON - BLACKWELL,
)
_declare_logits(
    "flashinfer",
    "flashinfer_launcher",
    90,
    {"logits": "flashinfer:fp8_paged_mqa_logits"},
    archs=BLACKWELL,
    accepts=_flashinfer_logits_take,
)


def _prefill_takes(
    platform: hal.Platform, q: Tensor, weights: Tensor, keys: Tensor, *_: Tensor, width: int | None
) -> str | None:
    return _queries_take(q) or require(
        (len(keys) and width != 0, "at least one key and one column"),
        (max(len(keys), width or 0, len(q) * q.shape[1]) <= 2**30, "at most 2^30 keys, columns and query heads"),
    )


def _declare_prefill(name: str, launcher: str, priority: int, symbol: str, archs: frozenset[str]) -> None:
    declare_launcher(
        backend,
        "indexer_prefill_logits",
        name,
        f"{__package__}.library_logits:{launcher}",
        needs={"logits": f"deep_gemm:{symbol}", "library": "deep_gemm", "triton": "triton", **RUNTIME},
        accepts=_prefill_takes,
        # It gives an SM two rows at a time, and never splits a row.
        priority=lambda platform, q, *_, **__: ahead_of_triton_if(len(q) >= platform.num_sms, priority),
        determinism="run",
        archs=archs,
    )


_declare_prefill("deep_gemm", "prefill_launcher", 100, "fp8_mqa_logits", HOPPER_AND_BLACKWELL)
_declare_prefill("deep_gemm_fp4_api", "fp4_api_prefill_launcher", 95, "fp8_fp4_mqa_logits", HOPPER_ON - BLACKWELL)


def _flashinfer_takes(
    platform: hal.Platform, scores: Tensor, seq_lens: Tensor, page_table: Tensor, *, k: int, page_size: int
) -> str | None:
    return paged_topk_takes(scores, page_table, page_size) or require((k <= 2048, "k of at most 2048"))


def flashinfer_topk(
    is_sorted: bool,
    lib: SimpleNamespace,
    scores: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    *,
    k: int,
    page_size: int,
    out: tuple[Tensor, Tensor],
) -> None:
    """One level below `top_k_page_table_transform`, which shares its scratch between streams, and keeps it."""
    lengths, (slots, positions) = usable_lengths(scores, seq_lens, page_table, page_size), out
    # Breaking ties selects the kernel that keeps a row in one block, and needs no scratch.
    row_states = None if is_sorted else scores.new_zeros(_ROW_STATES_BYTES, dtype=torch.uint8)
    lib.module().radix_topk_page_table_transform(
        scores,
        slots,
        page_table,
        None,
        lengths,
        row_states,
        k,
        deterministic=is_sorted,
        tie_break=int(is_sorted),
        page_size=page_size,
        output_raw_indices=positions,
    )


_declare_topk = functools.partial(
    backend.kernel,
    "topk_transform",
    needs={"module": "flashinfer.topk:get_topk_module"},
    accepts=_flashinfer_takes,
    writes_out=True,
)
_declare_topk("flashinfer", archs=AMPERE_ON)(functools.partial(flashinfer_topk, False))
# Its order is repeatable, but it misses the op's tie rule on rows with both 0.0 and -0.0, so it declares no level.
_declare_topk("flashinfer_sorted", archs=_WITH_128_KIB_SMEM, priority=90)(functools.partial(flashinfer_topk, True))
