"""The mhc ops against values worked out here, and in situations that broke other libraries."""

import math

import pytest
import torch

import hal
import ops
from hal.backend.comparison import relative_error
from tests.support.helpers import each_kernel, run, sample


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


def test_delayed_sublayers_combine_by_the_gates_of_the_one_before():
    n, eps = 3, {"rms_eps": 0.3, "hc_eps": 0.05}
    calls = [sample("mhc_post_pre", seed=seed, M=1, n=n, H=5, dtype="float32") for seed in range(3)]
    first, *others = ([call.values[name] for name in ("weight", "scale", "base")] for call in calls)

    def own_pre(residual, parameters):
        return [sigmoid(z) + 0.05 for z in gates(residual[0], *parameters, **eps)[0][:n]]

    residual = calls[0].values["residual"]
    x, post, comb, pre = result = ops.mhc_pre_delayed(residual, None, *first, **eps)
    assert result._fields == ("layer_input", "post", "comb", "pre")
    assert torch.equal(x, residual[:, 0])
    carried = own_pre(residual, first)
    for parameters in others:
        plain = ops.mhc_post_pre(x, residual, post, comb, *parameters, **eps)
        unfused = ops.mhc_pre_delayed(plain.new_residual, pre, *parameters, **eps)
        residual, x, post, comb, pre = result = ops.mhc_post_pre_delayed(
            x, residual, post, comb, pre, *parameters, **eps
        )
        assert result._fields == ("new_residual", *unfused._fields)
        torch.testing.assert_close((residual, post, comb), (plain.new_residual, plain.post, plain.comb))
        torch.testing.assert_close(x[0], sum(gate * stream for gate, stream in zip(carried, residual[0], strict=True)))
        torch.testing.assert_close(tuple(unfused), result[1:])
        carried = own_pre(residual, parameters)
    torch.testing.assert_close(pre[0], torch.tensor(carried))


def test_a_first_layer_gets_an_exact_copy_of_stream_0(device):
    call = sample("mhc_pre_delayed", device, M=3, H=72, pre_dtype=None, sinkhorn_iters=1)
    call.values["residual"][:, 1:, 5] = float("inf")
    for _ in each_kernel(call):
        layer_input = run(call).layer_input
        assert torch.equal(layer_input, call.values["residual"][:, 0])
        assert layer_input.data_ptr() != call.values["residual"].data_ptr()


@pytest.mark.parametrize(
    ("op", "pre", "expected"),
    [
        ("mhc_post_pre_delayed", None, "a tensor"),
        ("mhc_post_pre_delayed", torch.ones(2, 4, 1), r"shape \[M=2, n=4\]"),
        ("mhc_pre_delayed", torch.ones(2, 4, dtype=torch.bfloat16), "dtype float32"),
    ],
)
def test_a_wrong_pre_is_named(op, pre, expected):
    with pytest.raises(hal.ArgumentError, match=f"{op}: pre: expected {expected}"):
        ops.call(op, **sample(op, M=2, H=8).values | {"pre": pre})


@pytest.mark.parametrize("op", ["mhc_pre", "mhc_post_pre", "mhc_pre_delayed", "mhc_post_pre_delayed"])
def test_norm_weight_norms_the_layer_input_alone(device, op):
    call = sample(op, device, M=3, H=64, norm_dtype="float32", rms_eps=0.5, sinkhorn_iters=2)
    plain = call.with_tensors({"norm_weight": None}).pass_to(call.op.reference)
    rms = (plain.layer_input.float().square().mean(1, keepdim=True) + 0.5).sqrt()
    expected = plain._replace(layer_input=plain.layer_input / rms * call.values["norm_weight"])
    for _ in each_kernel(call):
        assert max(map(relative_error, run(call), expected)) < 5e-3


@pytest.mark.parametrize(
    ("op", "norm_dtype"), [("mhc_post_pre", None), ("mhc_post_pre_delayed", None), ("mhc_post_pre_delayed", "bfloat16")]
)
def test_a_nan_token_stays_in_its_row(device, op, norm_dtype):
    call = sample(op, device, M=5, H=512, norm_dtype=norm_dtype)
    call.values["residual"][2] = float("nan")
    for _ in each_kernel(call):
        assert all(
            result.flatten(1).isfinite().all(1).tolist() == [True, True, False, True, True] for result in run(call)
        )
