"""`moe_route` against values worked out in plain Python."""

import math

import pytest
import torch

import hal
import ops
from hal.backend.comparison import error_of, expected_results
from tests.support.helpers import run, sample
from tests.support.values import from_each_kernel, ints

LOGITS = [0.5, -40.0, 2.0, 25.0, -1.0]
SCORES = {
    "softmax": [math.exp(logit) / sum(map(math.exp, LOGITS)) for logit in LOGITS],
    "sigmoid": [1 / (1 + math.exp(-logit)) for logit in LOGITS],
    "sqrt_softplus": [math.sqrt(math.log1p(math.exp(logit))) for logit in LOGITS],
}


@pytest.mark.parametrize("scoring", SCORES)
def test_the_bias_chooses_and_the_scores_weigh(tensor, scoring):
    bias, chosen = tensor([0, 9, 0, 0, 7]), [SCORES[scoring][expert] for expert in (1, 4, 3)]
    for normalize, total in (False, 1), (True, sum(chosen)):
        options = {"scoring": scoring, "bias": bias, "normalize": normalize, "scale": 2.5}
        for weights, ids in from_each_kernel("moe_route", tensor([LOGITS]), k=3, **options):
            assert ids.tolist() == [[1, 4, 3]]
            assert weights[0].tolist() == pytest.approx([2.5 * score / total for score in chosen], rel=2e-5, abs=0)


def test_the_lower_id_wins_a_tie_and_nan_gives_ids_in_range(tensor):
    logits = tensor([[0.3] * 37, [math.nan] * 37, [math.nan] + [-math.inf] * 35 + [1]])
    for _, ids in from_each_kernel("moe_route", logits, k=3, scoring="sigmoid"):
        assert ids.tolist() == [[0, 1, 2], [0, 1, 2], [36, 1, 2]]


def test_a_group_counts_by_its_two_best_and_the_others_are_out_however_low_the_scores(tensor):
    bias = tensor([0, -9, -9, -2, -2, -20, -3, -1.5, -3])  # The groups sum to -9, -4 and -4.5.
    options = {"k": 6, "scoring": "sigmoid", "bias": bias, "groups": 3, "top_groups": 2}
    for _, ids in from_each_kernel("moe_route", tensor([[0] * 9]), **options):
        assert ids.tolist() == [[7, 3, 4, 6, 8, 5]]


@pytest.mark.parametrize(("scoring", "dtype"), [("softmax", torch.int32), ("sqrt_softplus", torch.int64)])
def test_a_table_names_the_experts(device, tensor, scoring, dtype):
    table, tokens = ints([[0, 1], [4, 2], [2, 2]], device, dtype), ints([2, 1], device, dtype)
    options = {"k": 2, "scoring": scoring, "normalize": False, "tokens": tokens, "table": table}
    for weights, ids in from_each_kernel("moe_route", tensor([LOGITS] * 2), **options):
        assert ids.tolist() == [[2, 2], [4, 2]]
        assert weights.flatten().tolist() == pytest.approx([SCORES[scoring][e] for e in (2, 2, 4, 2)], rel=2e-5, abs=0)


@pytest.mark.parametrize(
    ("chosen", "is_right"),
    [([1, 0], True), ([0, 2], False), ([0, 3], False), ([0, 0], False), ([0, 4], False), ([0, -1], False)],
)
def test_the_probe_lets_the_order_be_free_but_not_the_choice(chosen, is_right):
    call = sample("moe_route", E=4, k=2, scoring="sigmoid").with_tensors({"logits": torch.tensor([[2.0, 1, 1, 0.999]])})
    scores = call.values["logits"][:, [expert % 4 for expert in chosen]].sigmoid()
    results = scores / scores.sum(), torch.tensor([chosen], dtype=torch.int32)
    assert (error_of(call, results, expected_results(call)) < 1e-5) == is_right


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 13}, "k: expected an int from 1 to 12"),
        ({"k": 5, "groups": 3}, "k: expected an int from 1 to 4"),
        ({"groups": 5}, "groups: expected a divisor of E=12"),
        ({"groups": 2, "top_groups": 3}, "top_groups: expected an int from 1 to 2"),
        ({"scoring": "tanh"}, "scoring: expected 'softmax' or"),
        ({"tokens": torch.tensor([0])}, "table: expected a tensor, since tokens is given"),
        ({"tokens": torch.tensor([0]), "table": torch.tensor([[1, 2, 3]])}, r"table: expected shape \[V=1, k=2\]"),
        ({"tokens": torch.tensor([1]), "table": torch.tensor([[1, 2]])}, "tokens: expected rows of table.* got 1"),
        ({"tokens": torch.tensor([0]), "table": torch.tensor([[1, 12]])}, "experts from 0 to 11, got 12"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(hal.ArgumentError, match=message):
        ops.moe_route(torch.zeros(1, 12), **{"k": 2} | options)


def test_the_weights_have_a_gradient():
    call = sample("moe_route", M=2, E=8, k=2, normalize=False, scoring="sigmoid")
    logits = call.values["logits"].requires_grad_()
    weights, ids = run(call)
    weights.sum().backward()
    torch.testing.assert_close(logits.grad, torch.zeros(2, 8).scatter(1, ids.long(), weights * (1 - weights)).detach())
