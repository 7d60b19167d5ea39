"""Shapes are validated and strided inputs copied, but a dense input must be 16-byte aligned."""

import torch
from standin_kit import mhc as maths
from standin_kit.library import require, require_dtype, require_shape
from standin_kit.memory import vectors_at

from ._library import library


def _split_shape(residual):
    require(residual.dim() >= 3 and residual.shape[-2] == 4, "residual must be [..., 4, H]", ValueError)
    return residual.shape[:-2], residual.shape[-1]


def _dense(activations, *row_shape):
    rows = activations.reshape(-1, *row_shape).contiguous()
    # Other widths take a scalar kernel.
    return vectors_at(rows, rows.shape) if row_shape[-1] % 8 == 0 else rows


@library.function
def mhc_post(x, residual, post_layer_mix, comb_res_mix):
    outer, hidden = _split_shape(residual)
    require_shape("x", x, (*outer, hidden), ValueError)
    require(post_layer_mix.shape in ((*outer, 4), (*outer, 4, 1)), "bad post_layer_mix shape", ValueError)
    require_shape("comb_res_mix", comb_res_mix, (*outer, 4, 4), ValueError)
    require_dtype(torch.bfloat16, x=x, residual=residual)
    require_dtype(torch.float32, post_layer_mix=post_layer_mix, comb_res_mix=comb_res_mix)
    mixed = maths.post_mapping(
        _dense(x, hidden),
        _dense(residual, 4, hidden),
        post_layer_mix.reshape(-1, 4),
        comb_res_mix.reshape(-1, 4, 4),
    )
    return mixed.bfloat16().view(residual.shape)


@library.function
def mhc_pre_big_fuse(
    dot_mix,
    sqrsum,
    residual,
    mhc_scale,
    mhc_base,
    k,
    rms_eps=1e-6,
    mhc_pre_eps=1e-6,
    mhc_sinkhorn_eps=1e-6,
    mhc_post_mult_value=1.0,
    sinkhorn_repeat=20,
    num_splits=1,
    block_size=0,
):
    require(num_splits in (1, 2, 4, 8, 16), "num_splits must be 1, 2, 4, 8 or 16", ValueError)
    require(min(rms_eps, mhc_pre_eps, mhc_sinkhorn_eps) > 0, "every eps must be positive", ValueError)
    outer, hidden = _split_shape(residual)
    leading = outer if num_splits == 1 else (num_splits, *outer)
    require_shape("dot_mix", dot_mix, (*leading, maths.MIX_COLUMNS), ValueError)
    require_shape("sqrsum", sqrsum, leading, ValueError)
    require_dtype(torch.bfloat16, residual=residual)
    require_dtype(torch.float32, dot_mix=dot_mix, sqrsum=sqrsum, mhc_scale=mhc_scale, mhc_base=mhc_base)
    require_shape("mhc_scale", mhc_scale, (3,))
    require_shape("mhc_base", mhc_base, (maths.MIX_COLUMNS,))
    require(hidden > 0 and hidden % 8 == 0, "hidden size must be a positive multiple of 8")
    require(k > 0 and sinkhorn_repeat >= 1, "k and sinkhorn_repeat must be positive")

    tokens = outer.numel()
    partials = dot_mix.reshape(num_splits, tokens, maths.MIX_COLUMNS), sqrsum.reshape(num_splits, tokens)
    scalars = (rms_eps, mhc_pre_eps, mhc_sinkhorn_eps, mhc_post_mult_value, sinkhorn_repeat)
    post, comb, layer_input = maths.pre_mapping(
        partials, _dense(residual, 4, hidden), mhc_scale, mhc_base, scalars, mean_over=k
    )
    return post.view(*outer, 4, 1), comb.view(*outer, 4, 4), layer_input.bfloat16().view(*outer, hidden)


library.hide_missing(globals())
