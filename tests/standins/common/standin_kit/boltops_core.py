"""BoltOPs' TileLang mHC functions, which Hygon's AITER fork used to ship as well."""

import torch

from . import mhc
from .library import require, require_contiguous, require_dtype, require_shape
from .memory import vectors_at


def _launch(**arguments):
    """TileLang checks each (tensor, shape, dtype) against the compiled kernel, but not its alignment."""
    for name, (tensor, shape, dtype) in arguments.items():
        require_dtype(dtype, **{name: tensor})
        require_shape(name, tensor, shape)
        require_contiguous(**{name: tensor})
        require(tensor.numel() > 0, "HIP launch failed: invalid configuration argument")
        if dtype == torch.bfloat16:
            vectors_at(tensor, shape)


def mhc_post_fwd(x, residual, post_layer_mix, comb_res_mix, out=None):
    tokens, streams, hidden = residual.shape
    require_dtype(torch.bfloat16, AssertionError, x=x, residual=residual)
    require_dtype(torch.float32, AssertionError, post_layer_mix=post_layer_mix, comb_res_mix=comb_res_mix)
    require_shape("x", x, (tokens, hidden), AssertionError)
    require_shape("post_layer_mix", post_layer_mix, (tokens, streams), AssertionError)
    require_shape("comb_res_mix", comb_res_mix, (tokens, streams, streams), AssertionError)
    require_contiguous(AssertionError, x=x, post_layer_mix=post_layer_mix, comb_res_mix=comb_res_mix)
    # 128 threads each store 8 values of a [streams, gcd(H, 1024)] tile; smaller tiles are unproven.
    require(hidden % 256 == 0, "TileLang cannot lay out the output tile")
    residual = residual.contiguous()
    out = torch.empty_like(residual) if out is None else out
    _launch(
        x=(x, x.shape, x.dtype),
        residual=(residual, residual.shape, x.dtype),
        out=(out, residual.shape, x.dtype),
    )
    return out.copy_(mhc.post_mapping(x, residual, post_layer_mix, comb_res_mix))


def pre_big_fuse_tilelang(
    gemm_out_mul,
    gemm_out_sqrsum,
    mhc_scale,
    mhc_base,
    residual,
    post_mix,
    comb_mix,
    layer_input,
    hidden_size,
    rms_eps,
    mhc_pre_eps,
    mhc_sinkhorn_eps,
    mhc_post_mult_value,
    sinkhorn_repeat,
    n_splits=16,
    mhc_mult=4,
):
    tokens, columns = residual.shape[0], mhc_mult * (mhc_mult + 2)
    _launch(
        gemm_out_mul=(gemm_out_mul, (n_splits, tokens, columns), torch.float32),
        gemm_out_sqrsum=(gemm_out_sqrsum, (n_splits, tokens), torch.float32),
        mhc_scale=(mhc_scale, (3,), torch.float32),
        mhc_base=(mhc_base, (columns,), torch.float32),
        residual=(residual, (tokens, mhc_mult, hidden_size), torch.bfloat16),
        post_mix=(post_mix, (tokens, mhc_mult), torch.float32),
        comb_mix=(comb_mix, (tokens, mhc_mult**2), torch.float32),
        layer_input=(layer_input, (tokens, hidden_size), torch.bfloat16),
    )
    scalars = (rms_eps, mhc_pre_eps, mhc_sinkhorn_eps, mhc_post_mult_value, sinkhorn_repeat)
    post, comb, combined = mhc.pre_mapping((gemm_out_mul, gemm_out_sqrsum), residual, mhc_scale, mhc_base, scalars)
    post_mix.copy_(post)
    comb_mix.copy_(comb.flatten(1))
    # Each of 64 lanes combines gcd(H, 512) // 64 values, which is none unless 64 divides H.
    layer_input.copy_(combined if hidden_size % 64 == 0 else combined * torch.nan)


def mhc_pre_big_fuse(
    residual,
    fn,
    mhc_scale,
    mhc_base,
    rms_eps,
    mhc_pre_eps,
    mhc_sinkhorn_eps,
    mhc_post_mult_value,
    sinkhorn_repeat,
    n_splits=16,
):
    *outer, streams, hidden = residual.shape
    columns = streams * (streams + 2)
    require_dtype(torch.bfloat16, AssertionError, residual=residual)
    require_dtype(torch.float32, AssertionError, fn=fn, mhc_scale=mhc_scale, mhc_base=mhc_base)
    require_shape("fn", fn, (columns, streams * hidden), AssertionError)
    require_shape("mhc_scale", mhc_scale, (3,), AssertionError)
    require_shape("mhc_base", mhc_base, (columns,), AssertionError)
    require(columns <= 32, "the projection tile holds 32 columns", AssertionError)
    require_contiguous(fn=fn)
    residual = residual.view(-1, streams, hidden)
    tokens = residual.shape[0]

    # The caller's n_splits is overridden.
    n_splits = 64 if tokens <= 256 else 32 if tokens <= 512 else 16
    if streams * hidden % (64 * n_splits):
        n_splits = 1
    partials = mhc.split_projection(residual.flatten(1), mhc.to_tf32(fn, rounded=True), n_splits)
    post = torch.empty(tokens, streams, dtype=torch.float32)
    comb = torch.empty(tokens, streams**2, dtype=torch.float32)
    layer_input = residual.new_empty(tokens, hidden)
    scalars = (rms_eps, mhc_pre_eps, mhc_sinkhorn_eps, mhc_post_mult_value, sinkhorn_repeat)
    pre_big_fuse_tilelang(
        *partials, mhc_scale, mhc_base, residual, post, comb, layer_input, hidden, *scalars, n_splits, streams
    )
    return (
        post.view(*outer, streams, 1),
        comb.view(*outer, streams, streams),
        layer_input.view(*outer, hidden),
    )
