"""AITER and sgl-kernel on AMD's gfx942 and gfx950.

Written from their source, without the hardware. So none declares a determinism level, which would be untested.
"""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hal
from backends import _aiter
from backends import _shared_adapters as shared
from backends._common import NOT_RUN, STAND_IN, composed, mhc_scalars, require
from backends.rocm import mla
from ops.topk import slots_of, usable_lengths

backend = hal.Backend(
    "rocm",
    {"rocm"},
    libraries={
        "aiter": _aiter.library("rocm", "build amd-aiter from github.com/ROCm/aiter"),
        "sgl_kernel": hal.Library("build SGLang's sgl-kernel for ROCm"),
    },
)
_declare = functools.partial(backend.kernel, archs={"gfx942", "gfx950"}, verified=STAND_IN)

_aiter.declare_common(_declare)


@_declare("mhc_post_pre", "aiter", needs={"fused": "aiter.ops.mhc:mhc_fused_post_pre"}, accepts=_aiter.post_takes)
def fused_post_pre(lib: SimpleNamespace, *tensors: Tensor, **options: Any) -> tuple[Tensor, ...]:
    post, comb, layer_input, new_residual = lib.fused(*tensors, *mhc_scalars(**options))
    return new_residual, layer_input, post.squeeze(2), comb


_declare("mhc_post_pre", "aiter_composed", needs=_aiter.PRE | _aiter.POST, accepts=_aiter.post_takes, priority=90)(
    composed(_aiter.post, _aiter.pre)
)


def _assembly_takes(platform: hal.Platform, a: Tensor, b: Tensor, **_: Any) -> str | None:
    whole_tiles = len(b) % 64 == 0 and b.shape[1] % 64 == 0
    return _aiter.gemm_takes(platform, a, b) or require((whole_tiles, "N and K to be multiples of 64"))


@_declare("gemm_bf16_fp32", "aiter", needs={"gemm": "aiter:gemm_a16w16_asm"}, accepts=_assembly_takes)
def assembly_gemm(lib: SimpleNamespace, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    out = a.new_empty(len(a), len(b), dtype=torch.float32)
    lib.gemm(a, b, out)
    return out


@_declare(
    "gemm_bf16_fp32",
    "aiter_triton",
    needs={"gemm": "aiter.ops.triton.gemm.basic.gemm_a16w16:gemm_a16w16"},
    accepts=_aiter.gemm_takes,
    priority=90,
)
def triton_gemm(lib: SimpleNamespace, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    return lib.gemm(a, b, dtype=torch.float32)


_declare(
    "gemm_bf16_fp32", "blas", accepts=shared.blas_takes, strided={"b"}, priority=80, simulable=False, verified=NOT_RUN
)(shared.blas_gemm)


@_declare(
    "topk_transform",
    "aiter",
    needs={"topk": "aiter:top_k_per_row_decode"},
    accepts=lambda platform, scores, seq_lens, page_table, **_: shared.paged_topk_takes(scores, page_table, 1),
    strided={"scores"},
    priority=90,  # Below sgl-kernel's, which also maps the pages.
)
def aiter_topk(
    lib: SimpleNamespace, scores: Tensor, seq_lens: Tensor, page_table: Tensor, *, k: int, page_size: int
) -> tuple[Tensor, Tensor]:
    positions = seq_lens.new_empty(len(scores), k)
    lengths = usable_lengths(scores, seq_lens, page_table, page_size)
    lib.topk(scores, 1, lengths, positions, len(scores), *scores.stride(), k=k)
    return slots_of(positions, page_table, page_size), positions


shared.declare_sgl_kernel_topk(_declare)
_declare("mla_decode", "aiter", needs={"decode": "aiter.mla:mla_decode_fwd"}, accepts=mla.takes)(mla.decode)
