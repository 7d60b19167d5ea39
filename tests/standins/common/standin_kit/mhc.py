"""The mHC maths.

Sums and transcendentals run in float64 and are rounded once. A token's result therefore depends on the
split count, as on a GPU, but not on how the CPU happens to vectorise a batch.
"""

import torch

STREAMS = 4
MIX_COLUMNS = STREAMS * (STREAMS + 2)
_BELOW_TF32_BITS = 13


def to_tf32(weights, *, rounded):
    """Tensor cores drop the low mantissa bits; some libraries round to nearest beforehand."""
    bits = weights.contiguous().view(torch.int32)
    if rounded:
        bits = bits + (1 << (_BELOW_TF32_BITS - 1))
    return (bits >> _BELOW_TF32_BITS << _BELOW_TF32_BITS).view(torch.float32)


def post_mapping(x, residual, post_mix, comb_mix):
    """The next residual, still in fp32. comb_mix is indexed [source, destination]."""
    mixed = post_mix[:, :, None] * x[:, None, :].float()
    for source in range(residual.shape[1]):
        mixed += comb_mix[:, source, :, None] * residual[:, source, None, :].float()
    return mixed


def split_projection(rows, weights, splits):
    """Per-split partial sums of `rows @ weights.T` [splits, M, N] and of the squares [splits, M]."""
    row_parts = rows.double().tensor_split(splits, dim=1)
    weight_parts = weights.double().tensor_split(splits, dim=1)
    products = [part @ weight.T for part, weight in zip(row_parts, weight_parts, strict=True)]
    squares = [part.square().sum(1) for part in row_parts]
    return torch.stack(products).float(), torch.stack(squares).float()


def _sinkhorn(logits, eps, repeat):
    matrix = logits.softmax(-1) + eps
    for iteration in range(max(repeat, 1)):
        if iteration:
            matrix = matrix / (matrix.sum(-1, keepdim=True) + eps)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + eps)
    return matrix


def pre_mapping(partials, residual, scale, base, scalars, mean_over=None):
    """(post [M, n], comb [M, n, n], layer_input fp32 [M, H]) from `split_projection`'s partials.

    `scalars` is (rms_eps, pre_eps, sinkhorn_eps, post_multiplier, sinkhorn_repeat). A projection with
    only the pre columns, as hc_head passes, leaves post and comb NaN.
    """
    rms_eps, pre_eps, sinkhorn_eps, post_multiplier, sinkhorn_repeat = scalars
    tokens, streams, hidden = residual.shape
    products, squares = (partial.double().sum(0) for partial in partials)
    mixes = products * torch.rsqrt(squares / (mean_over or streams * hidden) + rms_eps)[:, None]
    scale, base = scale.double(), base.double()

    pre = torch.sigmoid(mixes[:, :streams] * scale[0] + base[:streams]) + pre_eps
    layer_input = sum(pre[:, stream, None].float() * residual[:, stream].float() for stream in range(streams))
    if mixes.shape[1] == streams:
        unset = torch.full((tokens, streams, streams), torch.nan, dtype=torch.float32)
        return unset[:, 0].clone(), unset, layer_input

    post_columns, comb_columns = slice(streams, 2 * streams), slice(2 * streams, None)
    post = torch.sigmoid(mixes[:, post_columns] * scale[1] + base[post_columns]) * post_multiplier
    comb_logits = (mixes[:, comb_columns] * scale[2] + base[comb_columns]).view(tokens, streams, streams)
    return post.float(), _sinkhorn(comb_logits, sinkhorn_eps, sinkhorn_repeat).float(), layer_input
