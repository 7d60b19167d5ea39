"""fp8 on every GPU. Which fp8 types Triton knows depends on the vendor, so `Launch` passes the bytes."""

import torch
import triton
import triton.language as tl

from hal import Platform
from ops.quant import FLOOR

PLAIN, NATIVE_FN, FN, FNUZ = (tl.constexpr(code) for code in range(4))
_FLOOR = tl.constexpr(FLOOR)


def encoding(dtype: torch.dtype, platform: Platform) -> int:
    if dtype == torch.float8_e4m3fn:
        has_hardware = platform.vendor == "nvidia" and not platform.simulated and int(platform.arch[2:]) >= 89
        return (NATIVE_FN if has_hardware else FN).value
    return (FNUZ if dtype == torch.float8_e4m3fnuz else PLAIN).value


def mma_type(platform: Platform, *dtypes: torch.dtype) -> tl.dtype | None:
    """The type in which the tensor cores take all these operands, if it is an fp8."""
    if platform.simulated or set(dtypes) != {platform.fp8_dtype}:
        return None
    if platform.arch == "gfx950" or encoding(dtypes[0], platform) == NATIVE_FN.value:
        return tl.float8e4nv
    return tl.float8e4b8 if platform.arch == "gfx942" else None


@triton.jit
def decoded(stored, ENCODING: tl.constexpr, dtype: tl.constexpr):
    if ENCODING == PLAIN:
        return stored.to(dtype)
    elif ENCODING == NATIVE_FN:
        return stored.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:
        # The same bits in an fp16, subnormals included, are the value divided by 2^8, or by 2^7 for fnuz.
        bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        if ENCODING == FN:  # Only NaN's code carries into the exponent's top bit, which makes it NaN again.
            value = (bits | ((bits + 0x80) & 0x4000)).to(tl.float16, bitcast=True) * 256.0
        else:
            value = tl.where(stored == 0x80, 0x7E00, bits).to(tl.int16).to(tl.float16, bitcast=True) * 128.0
        return value if dtype == tl.float16 else exactly(value.to(tl.float32), dtype)


@triton.jit
def exactly(value, dtype: tl.constexpr):
    """fp32 that bf16 holds exactly needs no rounding, which some GPUs would do in software."""
    if dtype == tl.bfloat16:
        return (value.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def operand(pointers, mask, ENCODING: tl.constexpr):
    """For a dot. Bytes become fp16, which holds any fp8."""
    values = tl.load(pointers, mask, other=0.0)
    return decoded(values, ENCODING, tl.float16) if values.dtype == tl.uint8 else values


@triton.jit
def block_scale(stored):
    """In fp32, from that or from the byte of an e8m0."""
    if stored.dtype == tl.uint8:  # The bit below the exponent makes 2^-127 of 0, and NaN of 255.
        below = tl.where((stored == 0) | (stored == 255), 1 << 22, 0)
        return (stored.to(tl.int32) << 23 | below).to(tl.float32, bitcast=True)
    else:
        return stored


@triton.jit
def typed(pointer, dtype: tl.constexpr):
    return pointer if dtype is None else pointer.to(tl.pointer_type(dtype))


@triton.jit
def encoded(value, ENCODING: tl.constexpr):
    """The byte of the nearest fp8; the largest, for what lies beyond."""
    if ENCODING == NATIVE_FN:
        return value.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        BIAS: tl.constexpr = 8 if ENCODING == FNUZ else 7
        size = tl.minimum(tl.abs(value), 240.0 if ENCODING == FNUZ else 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - BIAS) << 3)
        # Beside this power of two, an fp32's last place is worth one subnormal fp8.
        subnormal = (size + (1 << (21 - BIAS))).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(bits < (128 - BIAS) << 23, subnormal, normal)
        sign = (value.to(tl.int32, bitcast=True) >> 24) & 0x80
        if ENCODING == FNUZ:  # Its negative zero is NaN.
            return tl.where(value == value, tl.where(code == 0, 0, code | sign), 0x80).to(tl.uint8)
        else:
            return tl.where(value == value, code | sign, 0x7F).to(tl.uint8)


@triton.jit
def quantised(groups, ENCODING: tl.constexpr, POWER_OF_TWO: tl.constexpr):
    """The bytes of fp32 groups [any, size], and each one's scale."""
    amax = tl.maximum(tl.max(tl.abs(groups), 1), _FLOOR)
    if POWER_OF_TWO:
        # Less the bits of 240 or 448, and rounded up: the exponent of amax / largest.
        bits = amax.to(tl.int32, bitcast=True) - (0x43700000 if ENCODING == FNUZ else 0x43E00000)
        bits = (bits + 0x3FFFFFFF) & 0x7F800000
        scale, inverse = bits.to(tl.float32, bitcast=True), (0x7F000000 - bits).to(tl.float32, bitcast=True)
    else:
        scale = amax * (1 / (240.0 if ENCODING == FNUZ else 448.0))
        inverse = 1 / scale
    return encoded(groups * inverse[:, None], ENCODING), scale
