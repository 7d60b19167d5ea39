"""`fused_moe`, its sort, and MXFP4, against values worked out here."""

import math
from types import SimpleNamespace

import pytest
import torch

import hal
import ops
from backends.common.launch import Target
from backends.portable.moe.sort import Sort
from hal.backend.comparison import relative_error
from tests.support.helpers import run, sample
from tests.support.values import FN, from_each_kernel, ints

E8M0 = torch.float8_e8m0fnu
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def mxfp4(codes, exponents):
    """The stored weight and scales, and their values."""
    values = torch.tensor(E2M1, dtype=torch.float64)[codes] * 2.0 ** exponents.double().repeat_interleave(32, -1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), (exponents + 127).byte().view(E8M0), values


def experts_of(kind, random, *shape):
    if kind == "mxfp4":
        exponents = torch.randint(-6, -2, (*shape[:2], shape[2] // 32), generator=random)
        return mxfp4(torch.randint(16, shape, generator=random), exponents)
    if kind == "plain":
        weight = (torch.randn(shape, generator=random) / 4).bfloat16()
        return weight, None, weight.double()
    weight = torch.randn(shape, generator=random).to(FN)
    scale = 2.0 ** torch.randint(-4, -1, (shape[0], -(-shape[1] // 128), -(-shape[2] // 128)), generator=random)
    each = scale.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, : shape[1], : shape[2]]
    return weight, scale.to(E8M0), weight.double() * each


@pytest.mark.parametrize(("dtype", "groups"), [(torch.bfloat16, 1), (torch.bfloat16, 4), (torch.float32, 1)])
def test_each_mxfp4_code_has_its_value_at_each_place_and_any_scale(device, tensor, dtype, groups):
    """Small tiles take a second pass for a scale above 2, so the groups differ in their largest."""
    codes = (torch.arange(16)[:, None] + torch.arange(64) * 7 + torch.arange(64) // 16) % 16
    exponents = torch.tensor([[-120, -7, 0, largest] for largest in (120, 1, 2, 3)[:groups]]).repeat(1, 8)
    weight, scale, values = mxfp4(codes.expand(groups, -1, -1), exponents.view(groups, 16, 2))
    arguments = tensor(torch.eye(64), dtype), weight.to(device), ints(list(range(0, 65, 64 // groups)), device)
    expected = values.mT[torch.arange(64) * groups // 64, torch.arange(64)]
    for result in from_each_kernel("grouped_gemm", *arguments, b_scale=scale.to(device)):
        assert torch.equal(result.double().cpu(), expected)


@pytest.mark.parametrize(("kind", "width"), [("plain", 32), ("fp8", 96), ("mxfp4", 32)])
def test_a_row_is_the_addend_and_its_experts_weighted_results(device, kind, width):
    random, ids = torch.Generator().manual_seed(0), [[1, 0, -1], [1, 2, 1], [-1, 2**32, 7]]
    w13, w13_scale, gate_up = experts_of(kind, random, 2, 2 * width, 64)
    w2, w2_scale, down = experts_of(kind, random, 2, 64, width)
    x, addend = torch.randn(2, 3, 64, generator=random).bfloat16()
    weights, expected = torch.tensor([[0.5, 2, math.nan], [1, math.nan, -3], [math.nan] * 3]), addend.double()
    x[2] = math.nan
    for row, place in (0, 0), (0, 1), (1, 0), (1, 2):
        gate, up = (gate_up[ids[row][place]] @ x[row].double()).chunk(2)
        inner = gate.clamp(max=1.5) / (1 + (-gate.clamp(max=1.5)).exp()) * up.clamp(-1.5, 1.5)
        expected[row] += weights[row, place] * (down[ids[row][place]] @ inner)
    given = {"w13_scale": w13_scale, "w2_scale": w2_scale, "addend": addend}
    given = {name: tensor.to(device) for name, tensor in given.items() if tensor is not None}
    tensors = (tensor.to(device) for tensor in (x, w13, w2, weights, torch.tensor(ids)))
    for result in from_each_kernel("fused_moe", *tensors, limit=1.5, **given):
        assert relative_error(result.cpu(), expected) < 6e-3
        assert torch.equal(result[2].cpu(), addend[2])


@pytest.mark.parametrize(("rows", "experts"), [(3, 20), (1500, 3)])
def test_the_sort_lists_each_pair_of_an_expert_once(device, rows, experts):
    ids = torch.randint(-1, experts + 1, (rows, 3), generator=torch.Generator().manual_seed(0)).to(device)
    sort = Sort(Target(SimpleNamespace(pdl=False)), ids, experts, tile=2, places=True, offsets=True)
    (order, places, offsets, tiles), flat = (part.tolist() for part in sort(ids)), ids.flatten().tolist()
    for expert in range(experts):
        pairs = order[offsets[expert] : offsets[expert + 1]]
        assert sorted(pairs) == [pair for pair, found in enumerate(flat) if found == expert]
        assert [order[places[pair]] for pair in pairs] == pairs
        own = (order[first : first + count] for owner, first, count, _ in tiles if owner == expert)
        assert [pair for tile in own for pair in tile] == pairs
    assert all(0 <= owner < experts and 0 <= count <= 2 for owner, _, count, _ in tiles)


@pytest.mark.parametrize("experts", [4, 30])
def test_the_reference_needs_no_values_on_the_host(monkeypatch, experts):
    call = sample("fused_moe", M=4, E=experts, H=32, I=32, k=3, dtype="float32", w_dtype="int8", ragged=True)
    expected = run(call)
    monkeypatch.setattr("ops.moe.fused.is_readable", lambda tensor: False)  # As on a GPU.
    torch.testing.assert_close(run(call), expected)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x[:, :48], "w13: expected MXFP4 .* H=48 a multiple of 32"),
        ("w13", lambda w: w[:, :63], r"w13: expected shape \[E, 2I, H\]"),
        ("w2", lambda w: w[..., :8], "w2: expected MXFP4 with I / 2 bytes"),
        ("w2", lambda w: w.view(torch.int8), "w2: expected dtype uint8"),
        ("w13_scale", lambda scale: None, "w13_scale: expected a tensor with fp8 or MXFP4"),
        ("w13_scale", lambda scale: scale.view(torch.uint8), "w13_scale: expected dtype float32 or float8_e8m0fnu"),
        ("w2_scale", lambda scale: scale.mT, r"w2_scale: expected shape \[2, 64, 1\]"),
        ("ids", lambda ids: ids[:, :1], r"ids: expected shape \[M=1, k=2\]"),
        ("limit", lambda limit: 0, "limit: expected a positive number"),
    ],
)
def test_bad_arguments_are_named(name, change, message):
    values = sample("fused_moe", E=2, H=64, I=32, k=2, w_dtype="uint8").values
    with pytest.raises(hal.ArgumentError, match=message):
        ops.fused_moe(**values | {name: change(values[name])})
