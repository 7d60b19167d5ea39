"""The references against the contracts' formulas, written out here in plain loops."""

import math

import pytest
import torch

import ops
from tests.support.helpers import run, sample


def sigmoid(z):
    return 1 / (1 + math.exp(-z))


def gates(streams, weight, scale, base, rms_eps, hc_eps):
    n, flat = len(streams), streams.flatten()
    z = [float(row @ flat) / math.sqrt(float(flat.square().mean()) + rms_eps) for row in weight]
    z = [value * float(scale[min(index // n, 2)]) + float(base[index]) for index, value in enumerate(z)]
    return z, sum((sigmoid(z[i]) + hc_eps) * streams[i] for i in range(n))


@pytest.mark.parametrize("iterations", [1, 3])
def test_mhc(iterations):
    n, eps = 3, {"rms_eps": 0.3, "hc_eps": 0.05}
    call = sample("mhc_post_pre", M=1, n=n, H=5, dtype="float32", sinkhorn_iters=iterations, **eps)
    x, residual, post, comb, *parameters = call.tensors.values()
    streams = torch.stack([post[0, j] * x[0] + sum(comb[0, i, j] * residual[0, i] for i in range(n)) for j in range(n)])
    z, layer_input = gates(streams, *parameters, **eps)
    cells = [[math.exp(z[2 * n + i * n + j]) for j in range(n)] for i in range(n)]
    cells = [[cell / sum(row) + 0.05 for cell in row] for row in cells]
    for iteration in range(iterations):
        if iteration:
            cells = [[cell / (sum(row) + 0.05) for cell in row] for row in cells]
        cells = [[row[j] / (sum(other[j] for other in cells) + 0.05) for j in range(n)] for row in cells]
    expected = (streams, layer_input, torch.tensor([2 * sigmoid(value) for value in z[n : 2 * n]]), torch.tensor(cells))

    fused = run(call)
    assert fused._fields == ("new_residual", "layer_input", "post", "comb")
    torch.testing.assert_close(tuple(result[0] for result in fused), expected)
    torch.testing.assert_close(ops.mhc_post(x, residual, post, comb)[0], streams)
    torch.testing.assert_close(
        tuple(r[0] for r in ops.mhc_pre(streams[None], *parameters, sinkhorn_iters=iterations, **eps)), expected[1:]
    )
    weight, scale, base = parameters
    torch.testing.assert_close(ops.hc_head(streams[None], weight[:n], scale[:1], base[:n], **eps)[0], layer_input)


def test_mla():
    case = {"B": 5, "S": 2, "heads": 2, "D": 6, "v_dim": 4, "page_size": 7, "tokens": 600, "ragged": True}
    call = sample("mla_decode", **case, dtype="float32", kv_dtype="float8_e4m3fn", softmax_scale=0.7)
    q, kv_cache, page_table, seq_lens, kv_scale = call.tensors.values()
    expected = torch.zeros(5, 2, 2, 4)
    for request, length in enumerate(seq_lens.clamp(0, page_table.shape[1] * 7).tolist()):
        for query in range(2):
            keys = [kv_cache[page_table[request, t // 7], t % 7].float() * kv_scale for t in range(length - 1 + query)]
            if keys:
                keys = torch.stack(keys)
                expected[request, query] = (0.7 * q[request, query] @ keys.T).softmax(1) @ keys[:, :4]
    torch.testing.assert_close(run(call), expected)


def test_markov_across_the_references_blocks():
    call = sample("markov_greedy_step", B=6, V=20000, R=3, padding=5, tied=True, dtype="float32")
    base_logits, prev_tokens, w1, w2 = call.tensors.values()
    base_logits[3, 17000] = base_logits[3, 19000] = 50
    w2[19000] = w2[17000]
    result = run(call)
    for row, token in enumerate(prev_tokens.tolist()):
        scores = (base_logits[row, :20000] + (w2 @ w1[token] if 0 <= token < len(w1) else 0)).tolist()
        assert (result.tokens[row], result.logits[row]) == (scores.index(max(scores)), max(scores))


def test_topk():
    call = sample("topk_transform", M=6, L=90, k=8, page_size=7, ragged=True, scores="tied")
    scores, seq_lens, page_table = (tensor.tolist() for tensor in call.tensors.values())
    result = run(call)
    for row, length in enumerate(seq_lens):
        best = sorted(sorted(range(max(0, min(length, 90))), key=lambda p: -scores[row][p])[:8])
        padding = [-1] * (8 - len(best))
        assert result.positions[row].tolist() == best + padding
        assert result.slots[row].tolist() == [page_table[row][p // 7] * 7 + p % 7 for p in best] + padding
