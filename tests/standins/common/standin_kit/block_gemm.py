"""The product of fp8 matrices with 1 x 128 and 128 x 128 scales."""

import torch

BLOCK = 128


def blocks(size):
    return -(-size // BLOCK)


def product(a, a_scale, b, b_scale):
    """a [M, K] times b [N, K] transposed, in fp32. As in the kernels, each K block's sum is scaled afterwards."""
    column_scales = b_scale.repeat_interleave(BLOCK, dim=0)[: len(b)]
    out = torch.zeros(len(a), len(b))
    for block, (left, right) in enumerate(zip(a.split(BLOCK, dim=1), b.split(BLOCK, dim=1), strict=True)):
        out += left.float() @ right.float().T * a_scale[:, block, None] * column_scales[:, block]
    return out
