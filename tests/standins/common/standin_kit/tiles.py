"""AITER's shuffled orders, as its kernels address them. Nothing in a tensor shows that it has one."""

import torch


def untiled(memory):
    """One-byte matrices [..., R, C] that lie in tiles of 16 x 16, each row-major, along C first."""
    rows, columns = memory.shape[-2:]
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    at = r // 16 * 16 * columns + c // 16 * 256 + r % 16 * 16 + c % 16
    return memory.view(torch.uint8).flatten(-2)[..., at].view(memory.dtype)


def untiled_scales(memory):
    """MXFP4's scales [..., R, C]. 32 rows by 8 columns take 256 bytes: a word for each of a wave's 64 lanes."""
    rows, columns = memory.shape[-2:]
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    lane, byte = c % 4 * 16 + r % 16, c // 4 % 2 * 2 + r // 16 % 2
    return memory.view(torch.uint8).flatten(-2)[..., r // 32 * 32 * columns + c // 8 * 256 + lane * 4 + byte]
