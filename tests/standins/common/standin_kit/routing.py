"""The maths of the routers that SGLang and FlashInfer share."""

import torch
from torch.nn.functional import softplus

from .library import abort_unless, require, require_contiguous, require_dtype


def best(keys, k, groups, top_groups, counts_ties=True):
    """The lower id wins a tie. Unless it `counts_ties`, a group's second best is the next lower value."""
    keys = keys.nan_to_num(-1e30)
    if groups > 1:
        members = keys.unflatten(1, (groups, -1))
        first, second = members.topk(2).values.split(1, 2)
        second = second if counts_ties else members.where(members < first, -torch.inf).amax(2, keepdim=True)
        ranks = (first + second).argsort(dim=1, descending=True, stable=True).argsort(1)
        keys = members.where(ranks < top_groups, -torch.inf).flatten(1)
    return keys.argsort(dim=1, descending=True, stable=True)[:, :k]


def hash_topk(router_logits, input_ids, tid2eid, num_fused_shared_experts=0, routed_scaling_factor=1.0):
    """The factor counts only for a shared expert."""
    require(not num_fused_shared_experts, "the stand-in has no shared expert", NotImplementedError)
    require_dtype(torch.float32, router_logits=router_logits)
    require_dtype(torch.int64, input_ids=input_ids)
    require_dtype(torch.int32, tid2eid=tid2eid)
    require_contiguous(router_logits=router_logits, input_ids=input_ids, tid2eid=tid2eid)
    require(tid2eid.shape[1] <= 32, "topk must be <= warp size")
    abort_unless(((input_ids >= 0) & (input_ids < len(tid2eid))).all(), "illegal memory access: a token")
    ids = tid2eid[input_ids]
    scores = softplus(router_logits.gather(1, ids.long())).sqrt()
    return scores / scores.sum(1, keepdim=True), ids
