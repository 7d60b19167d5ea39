"""MXFP4 to bf16 in registers, eight values from each 32-bit word.

Nibbles j and j + 4 of a word lie 16 bits apart, as a pair of bf16 does, so two integer operations and a product place
both. That gives a thread its values out of order. A dot does not care, if the activations are in the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.common.launch import Target, cdiv
from backends.portable.runtime import fp8
from backends.portable.runtime.device import begin, rounded
from backends.portable.runtime.launch import Launch

SPAN = tl.constexpr(128)
"""The values that four threads share in a dot's operand: each has the 32 of one scale, in runs of RUN."""
_ROWS_THAT_FILL_THE_GPU = 256


@triton.jit
def value_of(codes, dtype: tl.constexpr):
    """Of each low nibble, unscaled. The same bits in an fp16 are the value over 2^14."""
    bits = codes.to(tl.uint16)
    value = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.float16, bitcast=True) * 16384.0
    return value if dtype == tl.float16 else fp8.exactly(value.to(tl.float32), dtype)


@triton.jit
def _pair(words, NIBBLE: tl.constexpr):
    """Two bf16, each value over 2^126. One product moves the sign to bit 15 and the other three bits to bit 6."""
    return (words & (0xF000F << 4 * NIBBLE)) * (0x1040 >> 4 * NIBBLE) & 0x81C081C0


@triton.jit
def _times(pairs, exponents, HAS_BF16_MULTIPLY: tl.constexpr):
    """Words of two bf16, times the powers of two with these biased exponents, where 255 is infinity."""
    if HAS_BF16_MULTIPLY:  # Triton's own product is of single values, which ptxas may pair up in another order.
        text: tl.constexpr = "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }"
        return tl.inline_asm_elementwise(text, "=r,r,r", [pairs, exponents * 0x800080], tl.uint32, True, 1)
    else:
        factors = (exponents << 23).to(tl.float32, bitcast=True)
        low = (pairs << 16).to(tl.float32, bitcast=True) * factors
        high = (pairs & 0xFFFF0000).to(tl.float32, bitcast=True) * factors
        return low.to(tl.uint32, bitcast=True) >> 16 | high.to(tl.uint32, bitcast=True) & 0xFFFF0000


@triton.jit
def widened(words, scales, RUN: tl.constexpr, HAS_BF16_MULTIPLY: tl.constexpr, ANY_SCALE: tl.constexpr):
    """uint32 [N, K / 8] and e8m0 [N, K / 32] as bf16 [N, K], in the order of `source_of`.

    One product applies both the scale and 2^126. Unless ANY_SCALE, a scale above 2 makes its values infinite or NaN.
    """
    N: tl.constexpr = words.shape[0]
    SPANS: tl.constexpr = words.shape[1] * 8 // SPAN
    low, exponents = words.reshape(N, SPANS * 4, 4), scales.to(tl.uint32)[:, :, None, None, None]
    high = low >> 8
    pairs = tl.join(tl.join(_pair(low, 0), _pair(high, 0)), tl.join(_pair(low, 1), _pair(high, 1)))
    pairs = _times(pairs, tl.minimum(exponents + 126, 254 if ANY_SCALE else 255), HAS_BF16_MULTIPLY)
    if ANY_SCALE:
        pairs = _times(pairs, tl.where(exponents == 255, 255, tl.maximum(exponents, 128) - 1), HAS_BF16_MULTIPLY)
    values = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    return values.reshape(N, SPANS, 4, 32 // RUN, RUN).permute(0, 1, 3, 2, 4).reshape(N, SPANS * SPAN)


@triton.jit
def source_of(places, RUN: tl.constexpr):
    """Which k `widened` puts at each place. A RUN of 0 stands for the usual order."""
    if RUN == 0:
        return places
    else:
        thread, index = places // RUN % 4, places % SPAN // (4 * RUN) * RUN + places % RUN
        return places // SPAN * SPAN + thread * 32 + index // 8 * 8 + index % 2 * 4 + index // 2 % 4


@triton.jit
def hal_mxfp4_reorder_activations(
    a,
    a_scale,
    out,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ENCODING: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    PROLOGUE: tl.constexpr,
):
    row = (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64)
    places = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    k = source_of(places, RUN)
    begin(PROLOGUE)
    values = fp8.decoded(tl.load(a + row * K + k, k < K, other=0), ENCODING, tl.float32)
    if a_scale is not None:
        values *= fp8.block_scale(tl.load(a_scale + row * tl.cdiv(K, 128) + k // 128, k < K, other=0))
    tl.store(out + row * WIDTH + places, rounded(values, tl.bfloat16), places < WIDTH)


def reordering(target: Target, a: Tensor, width: int, run: int) -> Launch:
    """Takes a [M, K], its scales if it is fp8, and bf16 [M, width], which it fills up with zeros."""
    block = 2048 if len(a) > _ROWS_THAT_FILL_THE_GPU else 256
    sizes = {"K": a.shape[1], "WIDTH": width, "ENCODING": fp8.encoding(a.dtype, target.platform), "RUN": run}
    return Launch(hal_mxfp4_reorder_activations, target, len(a) * cdiv(width, block), **sizes, BLOCK=block)


def needs_reordering(a: Tensor, run: int) -> bool:
    return run > 0 or a.dtype != torch.bfloat16
