"""Our CUDA top-k at every tiling, on scores that defeat its histogram as well as on those that suit it."""

import math

import pytest
import torch

import hal
import ops
from tests.support.helpers import assert_meets_contract, present, run, sample

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("kernel", ["nvidia.cuda", "nvidia.cuda_unordered"])]

SCORES = {
    "normal": lambda x: x,
    "clustered": lambda x: 1 + x.argsort(1) / 2**22,
    "far from zero": lambda x: x - 1e4,
    "constant": torch.ones_like,
    "both zeros": lambda x: torch.where(x > 3.5, x, x * 0),
    "rounded": lambda x: x.bfloat16().float(),
    "ascending": lambda x: x.sort(1).values,
    "descending": lambda x: x.sort(1, descending=True).values,
    "smooth": lambda x: x.cumsum(1),
    "periodic": lambda x: x + 10 * (torch.arange(x.shape[1], device=x.device) % 4096 < 64),
    "heavy tail": lambda x: (3 * x).exp(),
    "denormal": lambda x: x * 1e-41,
    "overflowing": lambda x: x * 1e38,
    "both infinities": lambda x: torch.where(x > 3.3, math.inf, torch.where(x < -0.5, -math.inf, x)),
    "hardly any finite": lambda x: torch.where(x > 3.3, x, -math.inf),
    "some NaN": lambda x: torch.where(x.abs() > 3.5, math.nan, x),
    "mostly NaN": lambda x: torch.where(x > -0.5, math.nan, x),
}


def forced(kernel, device, **case):
    present("topk_transform", kernel, device)
    hal.configure(force={"topk_transform": kernel})
    call = sample("topk_transform", device, ragged=True, **case)
    # Around the lengths at which a row needs no selection, and at which it begins to need groups.
    k, width = case["k"], case["L"]
    lengths = [width - 1, k, k + 1, k + 90, 8 * k + 1, 32 * k, 32 * k + 1][: max(case["M"] - 6, 0)]
    call.values["seq_lens"][6 : 6 + len(lengths)] = torch.tensor(lengths, dtype=torch.int32)
    call.values["seq_lens"][0] = width
    return call


@pytest.mark.parametrize(
    "case",
    [
        {"M": 13, "L": 2048, "k": 512},
        {"M": 13, "L": 4096, "k": 512},
        {"M": 13, "L": 16384, "k": 512},
        {"M": 13, "L": 32768, "k": 512},
        {"M": 8, "L": 262144, "k": 512},
        {"M": 70, "L": 140000, "k": 512},
        {"M": 20, "L": 262144, "k": 1024},
        {"M": 13, "L": 30001, "k": 1025, "page_size": 7},
        {"M": 13, "L": 200003, "k": 37, "page_size": 1},
        {"M": 13, "L": 70000, "k": 1},
        {"M": 13, "L": 2**20, "k": 2048},
        {"M": 13, "L": 262144, "k": 4096},
        {"M": 13, "L": 40000, "k": 5000},
        {"M": 13, "L": 262144, "k": 8192, "paged": False},
        {"M": 1100, "L": 2048, "k": 512},
        {"M": 1100, "L": 4000, "k": 1024},
        {"M": 13, "L": 4096, "k": 512, "shifted": True},
        {"M": 13, "L": 262144, "k": 512, "shifted": True, "paged": False},
    ],
    ids=str,
)
def test_it_is_exact_on_any_scores(device, kernel, case):
    call = forced(kernel, device, **case)
    for name, make in SCORES.items():
        try:
            assert_meets_contract(call.with_tensors({"scores": make(call.values["scores"])}))
        except AssertionError as error:
            pytest.fail(f"{name}: {error}")


@pytest.mark.parametrize("width", [4096, 262144])
def test_strides_and_what_lies_past_a_rows_end_have_no_say(device, kernel, width):
    call = forced(kernel, device, M=8, L=width, k=512)
    _, seq_lens, page_table = call.tensors.values()
    is_past_the_end = torch.arange(width, device=device) >= seq_lens[:, None]
    scores = SCORES["clustered"](call.values["scores"])
    expected = run(call.with_tensors({"scores": scores}))
    wide = scores.new_full((8, 2 * width + 4), math.inf)
    for view in (wide[:, :width], wide[:, 1 : width + 1], wide[:, : 2 * width : 2], scores.new_empty(width, 8).T):
        view.copy_(scores.masked_fill(is_past_the_end, math.inf))
        for got, want in zip(ops.call("topk_transform", view, seq_lens, page_table), expected, strict=True):
            assert torch.equal(got.sort(1).values, want.sort(1).values)


@pytest.mark.parametrize("scores", ["some NaN", "mostly NaN", "rounded"])
def test_a_row_alone_and_in_a_narrower_buffer_chooses_the_same(device, kernel, scores):
    call = forced(kernel, device, M=8, L=262144, k=512)
    values, seq_lens, page_table = SCORES[scores](call.values["scores"]), *list(call.tensors.values())[1:]
    seq_lens[0] = 30000
    whole = ops.call("topk_transform", values, seq_lens, page_table).positions[0]
    alone = ops.call("topk_transform", values[:1, :30000], seq_lens[:1], page_table[:1]).positions[0]
    if kernel == "nvidia.cuda":
        assert torch.equal(whole, alone)
    chosen = [values[0, positions].nan_to_num(math.inf).sort().values for positions in (whole, alone)]
    assert torch.equal(*chosen)
