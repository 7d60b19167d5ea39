"""What the loader refuses, and the example's command line."""

import json
import runpy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import hal
from ops.deepseek_v4 import CheckpointError, Config, Runner, load, write_random_checkpoint
from tests.support.helpers import ROOT

pytestmark = pytest.mark.xdist_group("v4 checkpoint")
WEIGHT = "layers.0.ffn.experts.7.w2.weight"


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def edit_config(folder, **changes):
    values = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (WEIGHT, lambda tensor: None, " is missing"),
        (WEIGHT, lambda tensor: tensor[:, 1:], r": config.json implies shape \[512, 128\], got \[512, 127\]"),
        (WEIGHT, lambda tensor: tensor.bfloat16(), ": expected dtype I8 or U8, got BF16"),
        ("layers.0.ffn.gate.tid2eid", lambda tensor: tensor + 1, ": expected experts from 0 to 7, got 8"),
    ],
)
def test_a_wrong_tensor_is_named(folder, copy, name, change, message):
    tensors = load_file(folder / "model-00001.safetensors")
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed.contiguous()
    save_file(tensors, copy / "model-00001.safetensors")
    with pytest.raises(CheckpointError, match=name + message):
        load(copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "model_type: expected 'deepseek_v4', got 'llama'"),
        ({"quantization_config": ...}, "quantization_config: expected a JSON object, got nothing"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method: expected 'fp8', got 'awq'"),
        ({"expert_dtype": "nvfp4"}, "expert_dtype: expected 'fp4' or 'fp8', got 'nvfp4'"),
        ({"compress_ratios": [0, 8, 128]}, "compress_ratios: expected one of"),
        ({"hidden_size": "512"}, "hidden_size: expected a positive integer, got '512'"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps: expected a positive number, got nan"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling: type: expected 'yarn', got 'linear'"),
        ({"n_routed_experts": 2**30}, "gate.weight: config.json implies"),
    ],
)
def test_an_unknown_format_is_named(copy, changes, message):
    edit_config(copy, **changes)
    with pytest.raises(CheckpointError, match=message):
        load(copy)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "model-00002.safetensors"])
def test_a_file_that_was_cut_short_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-9])
    with pytest.raises(CheckpointError, match=f"cannot read .*{name}"):
        load(copy)


def test_what_a_real_folder_may_add_or_lack_changes_nothing(folder, copy):
    edit_config(copy, expert_dtype=..., compress_ratios=[0, 4, 128, 0], num_nextn_predict_layers=1)
    (copy / "config.json").write_text((copy / "config.json").read_text(), encoding="utf-8-sig")
    (copy / "model.safetensors.index.json").unlink()
    save_file({"mtp.0.norm.weight": torch.ones(512)}, copy / "drafts.safetensors")
    assert load(copy).config == Config.read(folder)


def test_the_weights_take_what_they_take_in_the_file(folder):
    routed = load(folder).layers[0].experts.routed
    stored = load_file(folder / "model-00001.safetensors")
    held = sum(routed[name].nbytes for name in ("w13", "w2", "w13_scale", "w2_scale"))
    assert held == sum(tensor.nbytes for name, tensor in stored.items() if ".ffn.experts." in name)


def test_a_share_must_exist(folder):
    with pytest.raises(hal.ArgumentError, match="ranks: expected"):
        load(folder, ranks=3)
    with pytest.raises(hal.ArgumentError, match="rank: expected an int from 0 to 1"):
        load(folder, rank=2, ranks=2)


def test_a_random_checkpoint_overwrites_nothing(folder):
    with pytest.raises(CheckpointError, match="not empty"):
        write_random_checkpoint(folder)


def example(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["deepseek_v4.py", "--cpu", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / "deepseek_v4.py"), run_name="__main__")


def test_the_example_saves_the_logits_and_generates(folder, tmp_path, monkeypatch, capsys):
    example(monkeypatch, folder, "--tokens", "[5, 9,2]", "--logits", tmp_path / "logits.pt", "--steps", 3)
    runner = Runner(load(folder))
    assert torch.load(tmp_path / "logits.pt").equal(runner.feed({0: [5, 9, 2]}, every_token=True))
    expected = ",".join(str(token) for (token,) in runner.generate([[5, 9, 2]], 3))
    assert capsys.readouterr().out == f"tokens: {expected}\n"


def test_the_example_takes_text_or_no_folder(copy, monkeypatch, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(1024)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(copy / "tokenizer.json"))
    for arguments in ((copy, "--prompt", "w7 w3"), (copy, "--tokens", "7 3"), ()):
        example(monkeypatch, *arguments, "--steps", 1)
    text, ids, random = capsys.readouterr().out.splitlines()
    assert text[1:] == ids.removeprefix("tokens: ") and random.startswith("tokens: ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--tokens", "5,,2"), "expected token ids such as 5,9,2, got ''"),
        (("--tokens", "5,1024"), "tokens from 0 to 1023, got 1024"),
        (("--steps", 2**20), "exceed the model's 1048576 positions"),
        (("--prompt", "Hello"), "tokenizer.json"),
        (("--logits", "no/such/file"), "no/such/file is not a file in a folder that exists"),
    ],
)
def test_the_example_names_a_wrong_argument(folder, monkeypatch, capsys, arguments, message):
    with pytest.raises(SystemExit) as stopped:
        example(monkeypatch, folder, *arguments)
    assert message in f"{stopped.value.code} {capsys.readouterr().err}"
