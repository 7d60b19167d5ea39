"""The router, and per-row top-k, which assumes its dtypes, ignores stride1 and clamps no length."""

import torch
from standin_kit import topk as radix
from standin_kit.library import abort_unless
from standin_kit.memory import view_at

from .._library import library, since


@since(k=14, stable=20)
@library.function
def top_k_per_row_decode(logits, next_n, seqLens, indices, numRows, stride0, stride1, k=2048, stable=False):
    if numRows <= 0:
        return
    request_lengths = view_at(seqLens, (-(-numRows // next_n),), torch.int32).tolist()
    select = radix.select_stably if stable else radix.select_by_atomics
    for row, out_row in enumerate(view_at(indices, (numRows, k), torch.int32)):
        request, draft = divmod(row, next_n)
        positions = radix.select_row(
            lambda count, row=row: view_at(logits, (count,), torch.float32, skip=row * stride0),
            request_lengths[request] - next_n + draft + 1,
            k,
            select,
        )
        radix.write_padded(out_row, positions)


_SCORES = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: (1 + logits.exp()).log().where(logits <= 20, logits).sqrt(),  # 0 below -17.
}


@library.function
def topk_gating(
    topk_weights,
    topk_indices,
    gating_output,
    correction_bias=None,
    need_renorm=True,
    routed_scaling_factor=1.0,
    score_func="sqrtsoftplus",
):
    (tokens, experts), k = gating_output.shape, topk_indices.shape[1]
    abort_unless((topk_weights.dtype, topk_indices.dtype) == (torch.float32, torch.int32), "[AITER] wrong dtypes")
    abort_unless(score_func in _SCORES and k <= min(64, experts), "[AITER] unknown score_func, or topk too large")
    keys = scores = _SCORES[score_func](view_at(gating_output, (tokens, experts)).float())
    if correction_bias is not None:
        is_bf16 = correction_bias.dtype == torch.bfloat16 and gating_output.dtype != torch.float16
        abort_unless(correction_bias.dtype == torch.float32 or is_bf16, "[AITER] unsupported correction_bias dtype")
        keys = scores + view_at(correction_bias, (experts,))
    by_lane = (torch.arange(experts) % 64).argsort(stable=True)  # The lowest lane wins a tie, not the lowest id.
    ids = by_lane[keys[:, by_lane].nan_to_num(-torch.inf).argsort(dim=1, descending=True, stable=True)[:, :k]]
    weights = scores.gather(1, ids).nan_to_num(0)
    total = weights.sum(1, keepdim=True).clamp(min=1e-20) if need_renorm else 1
    topk_weights.copy_(weights / total * routed_scaling_factor)
    topk_indices.copy_(ids)


library.hide_missing(globals())
