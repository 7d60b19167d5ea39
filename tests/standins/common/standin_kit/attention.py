"""Split-KV attention for one request."""

import itertools

import torch

VALUE_DIM = 512


def attend(queries, keys, scale, causal, split_starts, probability_dtype):
    """(out [queries, heads, 512], lse [queries, heads]) in fp32. A query with no key gets 0 and -inf.

    Each split rounds its probabilities against its own maximum, as the kernels do before the second
    matrix product. That is what makes the result depend on where the splits fall.
    """
    query_count, heads, _ = queries.shape
    length, value_dim = len(keys), min(keys.shape[1], VALUE_DIM)
    if length == 0:
        lse = torch.full((query_count, heads), -torch.inf, dtype=torch.float32)
        return lse.new_zeros(query_count, heads, value_dim), lse
    keys = keys.float()
    logits = queries.float() @ keys.T * scale
    if causal:
        last_visible = torch.arange(length - query_count, length)
        logits.masked_fill_(torch.arange(length) > last_visible[:, None, None], -torch.inf)

    lse = logits.logsumexp(-1, keepdim=True)
    finite_lse = lse.nan_to_num(nan=torch.nan, neginf=0.0)
    out = logits.new_zeros(query_count, heads, value_dim)
    for start, stop in itertools.pairwise([*split_starts, length]):
        split_logits = logits[..., start:stop]
        peak = split_logits.amax(-1, keepdim=True)
        weights = (split_logits - peak.nan_to_num(neginf=0.0)).exp().to(probability_dtype).float()
        out += weights @ keys[start:stop, :VALUE_DIM] * (peak - finite_lse).exp()
    return out, lse.squeeze(-1)
