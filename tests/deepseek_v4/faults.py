"""Faults to plant in the layer, each with the sublayer that must show it."""

import torch

import hal
import ops


def _transposed_comb(op, x, residual, post, comb, **mixer):
    return op(x, residual, post, comb.mT, **mixer)


def _no_sink(op, *args, sinks, **options):
    return op(*args, **options)


def _no_inverse_rope(op, o, positions, *args, **options):
    return op(o, torch.zeros_like(positions), *args, **options)


def _worst_keys(op, scores, *args, **options):
    return op(-scores, *args, **options)


def _swapped_nibbles(op, x, *, w13, w2, **rest):
    swapped = w13.data << 4 | w13.data >> 4
    if isinstance(w13, hal.PackedWeight):
        swapped = hal.PackedWeight(swapped, w13.format, w13.shape, w13.dtype)
    return op(x, w13=swapped, w2=w2, **rest)


def _swapped_halves(op, kv, score, ape, norm_weight, *args, **options):
    shift = ape.shape[1] - len(norm_weight) if len(norm_weight) == 512 else 0  # The indexer's stay right.
    return op(*(part.roll(shift, 1) for part in (kv, score, ape)), norm_weight, *args, **options)


FAULTS = {
    "transposed comb": ("mhc_post_pre", _transposed_comb, "mixers"),
    "no sink": ("sparse_mla_decode", _no_sink, "attention"),
    "no inverse RoPE": ("output_projection", _no_inverse_rope, "attention"),
    "the worst keys": ("topk_transform", _worst_keys, "indexer"),
    "swapped nibbles": ("fused_moe", _swapped_nibbles, "experts"),
    "swapped halves": ("compress_kv", _swapped_halves, "attention"),
}


def plant(monkeypatch, fault):
    """Returns the sublayer."""
    name, faulty, sublayer = FAULTS[fault]
    op = getattr(ops, name)
    monkeypatch.setattr(ops, name, lambda *args, **kwargs: faulty(op, *args, **kwargs))
    return sublayer
