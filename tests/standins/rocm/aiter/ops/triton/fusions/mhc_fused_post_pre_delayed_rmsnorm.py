"""DeepSeek-V4.1's mHC in Triton. It always norms."""

import torch
from standin_kit import mhc
from standin_kit.library import require, require_shape
from standin_kit.rows import rms_norm

from aiter._library import ARCH, LATER, library, since


@since(LATER)
@library.function
def mhc_fused_post_pre_delayed_rmsnorm(
    residual,
    fn,
    hc_scale,
    hc_base,
    rms_eps,
    hc_pre_eps,
    hc_sinkhorn_eps,
    hc_post_mult_value,
    sinkhorn_repeat,
    pre_mix,
    sublayer_out=None,
    post_layer_mix=None,
    comb_res_mix=None,
    norm_weight=None,
    norm_eps=1e-6,
):
    tokens, streams, hidden = residual.shape
    require(residual.dtype == torch.bfloat16 and streams == 4, "4 streams of bf16", AssertionError)
    require(residual.is_contiguous() and fn.is_contiguous(), "contiguous streams and weights", AssertionError)
    require(norm_weight is not None, "a norm_weight", AssertionError)
    require(ARCH == "gfx950", "no config for this architecture", AssertionError)
    require(hidden % (160 * 32) == 0, "H must be whole tiles of each split", AssertionError)
    if sublayer_out is not None:
        require_shape("sublayer_out", sublayer_out, (tokens, hidden), AssertionError)
        gates = post_layer_mix.reshape(tokens, 4), comb_res_mix.reshape(tokens, 4, 4)
        residual = mhc.post_mapping(sublayer_out, residual, *gates).bfloat16()
    partials = mhc.split_projection(residual.flatten(1), fn, 4)
    scalars = rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat
    # Streams that are the identity matrix combine to the gates themselves.
    identity = torch.eye(4).expand(tokens, 4, 4)
    post, comb, own_pre = mhc.pre_mapping(partials, identity, hc_scale, hc_base, scalars, 4 * hidden)
    carried = identity[:, 0] if pre_mix is None else pre_mix.reshape(tokens, 4)
    combined = (carried[:, :, None] * residual).sum(1).bfloat16()
    return residual, post[:, :, None], comb, rms_norm(combined, norm_weight, norm_eps).bfloat16(), own_pre


library.hide_missing(globals())
