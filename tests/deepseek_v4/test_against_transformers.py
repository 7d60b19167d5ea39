"""The layer against transformers, which reads the same file."""

import pytest
import torch

from ops.deepseek_v4 import Runner, load, write_random_checkpoint
from tests.deepseek_v4.faults import FAULTS, plant
from tests.deepseek_v4.sublayers import beyond, errors_of, record_transformers, row_errors

pytestmark = pytest.mark.xdist_group("v4 against transformers")
TOKENS = torch.randint(1024, (140,), generator=torch.Generator().manual_seed(0)).tolist()
BOUNDS = {"mixers": 0.01, "attention": 0.02, "indexer": 0.3, "experts": 0.01, "head": 0.01}


@pytest.fixture(scope="module")
def recorded(folder):
    return record_transformers(folder, TOKENS)


@pytest.mark.parametrize("packed", [False, True])
def test_each_sublayer_agrees(folder, recorded, packed):
    errors = errors_of(load(folder), recorded, TOKENS, packed=packed)
    assert len(errors) == 3 * 3 + 2
    assert beyond(errors, BOUNDS | ({"attention": 0.06} if packed else {})) == {}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_shows_in_its_own_sublayer(folder, recorded, monkeypatch, fault):
    sublayer = plant(monkeypatch, fault)
    found = beyond(errors_of(load(folder), recorded, TOKENS, packed=False), BOUNDS)
    assert {name.split()[1] for name in found} == {sublayer}
    assert max(found.values()) > 3 * BOUNDS[sublayer]


def test_the_logits_agree(folder, recorded):
    errors = row_errors(Runner(load(folder)).feed({0: TOKENS}, every_token=True), recorded("lm_head")[1])
    assert errors.median() < 0.03


def test_fp8_experts_with_f32_scales_agree(tmp_path):
    folder = write_random_checkpoint(tmp_path / "base", (0,), expert_dtype="fp8", num_hash_layers=0)
    tokens = TOKENS[:9]
    assert beyond(errors_of(load(folder), record_transformers(folder, tokens), tokens, packed=False), BOUNDS) == {}
