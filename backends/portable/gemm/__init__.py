"""The dense GEMMs."""

from backends.common.linear import STRIDED
from backends.portable.runtime import declare

_SPLIT_K = {f"splits{splits}": {"splits": splits} for splits in (1, 4, 16)}

BF16 = declare("gemm_bf16_fp32", f"{__name__}.bf16:launcher", strided={"b"}, tactics=_SPLIT_K, adapts_to_batch=True)
FP8_BLOCK = declare(
    "gemm_fp8_block",
    f"{__name__}.fp8_block:launcher",
    strided={"b"},
    extras={"e8m0"},
    tactics=_SPLIT_K,
    adapts_to_batch=True,
)
LINEAR = {op: declare(op, f"{__name__}.linear:{op}", strided=STRIDED[op], adapts_to_batch=True) for op in STRIDED}
