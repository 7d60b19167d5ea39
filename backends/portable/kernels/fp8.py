"""fp8 on every GPU. Which fp8 types Triton knows depends on the vendor, so kernels take the bytes."""

import torch
import triton
import triton.language as tl

from hal import Platform

PLAIN, NATIVE_FN, FN, FNUZ = (tl.constexpr(code) for code in range(4))


def encoding(dtype: torch.dtype, platform: Platform) -> int:
    if dtype == torch.float8_e4m3fn:
        has_hardware = platform.vendor == "nvidia" and not platform.simulated and int(platform.arch[2:]) >= 89
        return (NATIVE_FN if has_hardware else FN).value
    return (FNUZ if dtype == torch.float8_e4m3fnuz else PLAIN).value


def as_stored(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


@triton.jit
def decoded(stored, ENCODING: tl.constexpr, dtype: tl.constexpr):
    if ENCODING == PLAIN:
        return stored.to(dtype)
    elif ENCODING == NATIVE_FN:
        return stored.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:
        # The same bits in an fp16, subnormals included, are the value divided by 2^8, or by 2^7 for fnuz.
        bits = stored.to(tl.uint16)
        value = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True).to(tl.float32)
        is_nan = (bits & 0x7F) == 0x7F if ENCODING == FN else bits == 0x80
        return tl.where(is_nan, float("nan"), value * (256.0 if ENCODING == FN else 128.0)).to(dtype)
