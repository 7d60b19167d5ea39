"""Rotary embedding, in fp32."""

import torch

from .memory import view_at


def table_rows(table, positions, width):
    """For a kernel that takes the table for dense rows of `width`, and checks no position."""
    return torch.stack([view_at(table, (width,), skip=position * width) for position in positions.tolist()]).float()


def turned(x, cos, sin, interleaved=True):
    """x [M, heads, D] with its last channels rotated by cos and sin [M, R / 2]."""
    half, x = cos.shape[1], x.float()
    first = x.shape[2] - 2 * half + (torch.arange(half) * 2 if interleaved else torch.arange(half))
    second, cos, sin = first + (1 if interleaved else half), cos[:, None], sin[:, None]
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def turned_by(x, table, positions, interleaved=True, offset=None, sign=1):
    """By a table of cosines and then sines. With an `offset`, the channels from there on turn."""
    (cos, sin), out = table_rows(table, positions, table.shape[1]).chunk(2, 1), x.float().clone()
    end = None if offset is None else offset + table.shape[1]
    out[..., :end] = turned(out[..., :end], cos, sign * sin, interleaved)
    return out
