"""`linear_fp8` and `output_projection`: our kernels and DeepGEMM's, and where each leads."""

import torch

import hal
from backends.common.checks import has_aligned_rows, require
from backends.common.in_house import declare_launcher
from backends.common.launch import ceil_pow2
from backends.common.linear import STRIDED, Linear, on_problem
from backends.nvidia import HOPPER_AND_BLACKWELL, backend
from backends.nvidia.runtime import CUDA_PRIORITY, PDL_HOOKS, declare_cuda, declare_with_pdl
from backends.nvidia.runtime.deep_gemm import RUNTIME
from backends.portable import gemm as portable
from ops.gemm import E8M0

_CUDA_LEADS_UP_TO = 2048  # Rows, from `hal bench linear_fp8`.
_THIN_MAX_K = 8192
_DEEP_GEMM = {"linear_fp8": "deep_gemm:fp8_gemm_nt", "output_projection": "deep_gemm:fp8_einsum"}


def _weight_takes(problem: Linear) -> str | None:
    _, N, K = problem.weight.shape
    return require(
        (problem.weight.dtype == torch.float8_e4m3fn, "a weight of e4m3fn"),
        (N % 8 == 0 and K % 128 == 0, "N to be a multiple of 8 and K of 128"),
    )


def _quantising_takes(problem: Linear) -> str | None:
    return require((problem.fp8_activations, "fp8_activations=True")) or _weight_takes(problem)


def _layout_takes(problem: Linear) -> str | None:
    weight, (groups, N, K) = problem.weight, problem.weight.shape
    is_one_matrix = groups == 1 or (N % 256 == 0 and weight.stride(0) == N * weight.stride(1))
    return require(
        (problem.x.itemsize == 2, "bf16 or fp16"),
        (has_aligned_rows(weight[0], 1) and weight.stride(1), "rows of the weight that are dense and 16-byte aligned"),
        (is_one_matrix, "groups that lie back to back, with N a multiple of 256"),
        (not problem.rotary or problem.rotary % 8 == problem.head_dim % 8 == 0, "D and R to be multiples of 8"),
        (groups * K <= 2**20, "rows of at most 2^20 values"),
    )


def _cuda_takes(platform: hal.Platform, problem: Linear) -> str | None:
    return _quantising_takes(problem) or _layout_takes(problem)


def _thin_takes(platform: hal.Platform, problem: Linear) -> str | None:
    is_thin = len(problem.x) == 1 and problem.weight.shape[2] <= _THIN_MAX_K
    return (
        require((is_thin, f"one row, and K of at most {_THIN_MAX_K}"))
        or _weight_takes(problem)
        or _layout_takes(problem)
    )


def _deep_gemm_takes(platform: hal.Platform, problem: Linear) -> str | None:
    return _quantising_takes(problem) or require(
        (problem.x.dtype == torch.bfloat16, "bf16"),
        (problem.positions is None or problem.weight.shape[1] % 128 == 0, "N to be a multiple of 128"),
        (problem.scale.dtype == E8M0 or platform.arch == "sm90", "e8m0 scales on Blackwell"),
    )


def _deep_gemm_priority(platform: hal.Platform, problem: Linear) -> int:
    rows = ceil_pow2(len(problem.x))
    return CUDA_PRIORITY + 10 if rows > _CUDA_LEADS_UP_TO else 160 if rows > 64 else 100


for _op, _portable in portable.LINEAR.items():
    declare_with_pdl(_portable)
    declare_cuda(
        _op,
        f"{__package__}.fused_linear:{_op}",
        accepts=on_problem(_op, _cuda_takes),
        strided=STRIDED[_op],
        adapts_to_batch=True,
    )
    declare_cuda(
        _op,
        f"{__package__}.thin_linear:{_op}",
        name="cuda_thin",
        accepts=on_problem(_op, _thin_takes),
        strided=STRIDED[_op],
        priority=CUDA_PRIORITY - 10,
        determinism="run",
    )
    declare_launcher(
        backend,
        _op,
        "deep_gemm",
        f"{__package__}.deep_gemm_linear:{_op}",
        needs={"gemm": _DEEP_GEMM[_op], **RUNTIME, "triton": "triton", **PDL_HOOKS},
        accepts=on_problem(_op, _deep_gemm_takes),
        strided=STRIDED[_op] - {"weight"},
        determinism="run",
        archs=HOPPER_AND_BLACKWELL,
        priority=on_problem(_op, _deep_gemm_priority),
        writes_out=True,
    )
