"""MXFP4's values, from codes that a stand-in has found in its library's layout."""

import torch

_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def values(codes):
    return _SIZES[codes & 7] * (1 - 2 * (codes >> 3 & 1))


def codes_in(stored):
    """Of bytes as a checkpoint has them."""
    stored = stored.view(torch.uint8).long()
    return torch.stack([stored & 15, stored >> 4], -1).flatten(-2)


def scaled(codes, exponents):
    scales = torch.exp2(exponents.float() - 127).where(exponents < 255, torch.nan)
    return values(codes) * scales.repeat_interleave(32, -1)


def places(rows, columns):
    """Each element's row and column, for a layout's address arithmetic."""
    return torch.arange(rows)[:, None], torch.arange(columns)
