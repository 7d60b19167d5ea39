"""`hal tune --model` on a config.json."""

import json

import pytest

from hal import cli
from hal.op.inputs import META
from hal.op.registry import registry
from hal.selection import policies, ranking
from ops import deepseek_v4, models
from tests.backends.test_no_cliffs import pretend_to_be
from tests.integrations.models import recorded_ops
from tests.models import configs
from tests.models.configs import BLOCK_FP8, LLAMA_3_8B, PUBLISHED, QWEN2_7B, QWEN3_MOE, V3, V4, V41
from tests.support.helpers import CPU, ROOT, explain, sample


@pytest.fixture
def tune(tmp_path, capsys):
    def run(config, words="", status=0):
        (tmp_path / "config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        assert cli.main(["tune", "--model", str(tmp_path), *words.split(), "--device", "cpu"]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def listed(tune):
    def run(config, words=""):
        shapes = {}
        for shape in json.loads(tune(config, f"{words} --list --json").out)["shapes"]:
            shapes.setdefault(shape["op"], []).append(shape["case"])
        return shapes

    return run


@pytest.mark.parametrize(
    ("config", "words", "fields", "expected"),
    [
        (LLAMA_3_8B, "paged_attention", "heads kv_heads D", {(32, 8, 128)}),
        (LLAMA_3_8B, "paged_attention --tp 4", "heads kv_heads D", {(8, 2, 128)}),
        (LLAMA_3_8B, "kv_cache_write --tensor-parallel-size 16", "kv_heads D", {(1, 128)}),
        (LLAMA_3_8B | {"num_key_value_heads": None}, "kv_cache_write --tp 2", "kv_heads", {(16,)}),
        (LLAMA_3_8B | {"torch_dtype": "float16"}, "swiglu --tp 2", "D dtype", {(7168, "float16")}),
        (LLAMA_3_8B | {"max_position_embeddings": 1024}, "paged_attention", "T tokens", {(256, 1024), (1024, 1024)}),
        (LLAMA_3_8B, "paged_attention page_size=64,256", "page_size", {(64,), (256,)}),
        (QWEN2_7B, "paged_attention", "window", {(None,)}),
        (QWEN2_7B | {"use_sliding_window": True}, "paged_attention", "window", {(None,), (131072,)}),
        (configs.QWEN3_32B, "rms_norm", "H", {(5120,), (128,)}),
        (
            configs.QWEN3_32B | BLOCK_FP8,
            "linear_fp8 --tp 8",
            "N K",
            {(1280, 5120), (5120, 1024), (6400, 5120), (5120, 3200)},
        ),
        (configs.QWEN2_MOE, "fused_moe --tp 2", "E I k has_addend", {(60, 704, 4, True)}),
        (configs.QWEN2_MOE, "swiglu --tp 2", "D", {(2816,)}),
        (QWEN3_MOE, "fused_moe --tp 4", "E I w_dtype has_addend", {(128, 192, None, False)}),
        (QWEN3_MOE | BLOCK_FP8, "fused_moe --tp 4 --expert-parallel", "E I share", {(32, 768, 0.25)}),
        (QWEN3_MOE, "moe_route --tp 4 --expert-parallel", "E k normalize", {(128, 8, True)}),
        (V3, "mla_decode --tp 8", "heads D v_dim", {(16, 576, 512)}),
        (V3, "moe_route", "scoring groups top_groups scale", {("sigmoid", 8, 4, 2.5)}),
        (V3, "swiglu --tp 8", "D", {(2304,), (256,)}),
        (configs.V32, "sparse_mla_decode --tp 8", "heads D v_dim W", {(16, 576, 512, 2048)}),
        (configs.GLM_5, "sparse_mla_decode", "heads packed", {(64, True), (64, False)}),
        (configs.GLM_5, "indexer_logits --tp 8", "heads D", {(32, 128)}),
        (V4, "fused_moe --tp 4", "E I w_dtype limit", {(256, 512, "uint8", 10.0)}),
        (V4 | {"expert_dtype": "fp8"}, "fused_moe", "w_dtype", {("float8_e4m3fn",)}),
        (V41, "mhc_post_pre_delayed --tp 4", "H norm_dtype", {(5120, None), (5120, "bfloat16")}),
        (V41, "fused_moe --tp 4", "E I w_dtype", {(384, 576, "uint8")}),
    ],
)
def test_a_ranks_sizes(listed, config, words, fields, expected):
    (cases,) = listed(config, words).values()
    assert {tuple(map(case.get, fields.split())) for case in cases} == expected


# An engine's choices, and what grows with the batch or the context.
_NOT_THE_MODELS = ("M", "P", "L", "C", "page_size", "_lens", "slot_dtype", "position_dtype", "token_dtype", "fp8_dtype")


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_shapes_are_those_of_the_calls_that_v4_makes(tmp_path, ranks):
    deepseek_v4.write_random_checkpoint(tmp_path, (0, 4, 128), index_topk=16, num_experts_per_tok=2)
    runner = deepseek_v4.Runner(deepseek_v4.load(tmp_path, max_length=256, ranks=ranks))
    with recorded_ops() as record:
        runner.feed({0: list(range(130))})

    def sizes(call):
        return call.op.name, {name: value for name, value in call.case.items() if not name.endswith(_NOT_THE_MODELS)}

    shapes, left_out = models.from_config(tmp_path, ranks)
    tuned = [sizes(registry[op].build(case, META)) for op, cases in shapes.items() for case in cases]
    made = [sizes(registry[op].call(*args, **kwargs)) for op, args, kwargs in record.mock_calls]
    assert len({op for op, _ in made}) > 12 and not left_out
    assert [call for call in made if call not in tuned] == []


@pytest.mark.parametrize(("vendor", "arch"), [("nvidia", "sm90"), ("rocm", "gfx942")])
def test_every_shape_of_a_published_model_has_a_kernel(tmp_path, monkeypatch, vendor, arch):
    pretend_to_be(monkeypatch, vendor, arch)
    assert {config["architectures"][0] for config in PUBLISHED} == {f.architecture for f in models.families()}
    for config in PUBLISHED:
        (tmp_path / "any name.json").write_text(json.dumps(config))
        for op, cases in models.from_config(tmp_path / "any name.json", 4)[0].items():
            for case in cases:
                why = ranking.rank(registry[op].build(case, META), CPU, policies.current(), use_plan=False)
                assert any(candidate.kernel.startswith("portable.") for candidate in why.eligible), (op, case)


@pytest.mark.parametrize("family", models.families(), ids=lambda family: family.model_type)
def test_a_config_that_transformers_saves_without_a_model(tmp_path, family):
    transformers = pytest.importorskip("transformers")
    if family.model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    transformers.AutoConfig.for_model(family.model_type).save_pretrained(tmp_path)
    shapes, _ = models.from_config(tmp_path, 2)
    assert all(registry[op].build(case, META) for op, cases in shapes.items() for case in cases)
    assert len({"paged_attention", "mla_decode", "sparse_mla_decode"} & set(shapes)) == 1
    assert ("fused_moe" in shapes) == (family.model_type not in ("llama", "qwen2", "qwen3"))
    assert ("compress_kv" in shapes) == (family.model_type == "deepseek_v4")


def test_a_whole_model_is_tuned_and_its_calls_then_follow_the_plan(tune):
    tiny = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16}
    shown = tune(LLAMA_3_8B | tiny | {"intermediate_size": 48}, "--tp 2 --max-rows 1 --json")
    tuned = {entry["op"] for entry in json.loads(shown.out)["entries"]}
    assert tuned == {"rms_norm", "add_rms_norm", "rope", "kv_cache_write", "paged_attention", "swiglu"}
    assert explain(sample("paged_attention", heads=2, kv_heads=1, D=8, tokens=16)).basis == "plan"
    assert explain(sample("paged_attention", heads=4, kv_heads=2, D=8, tokens=16)).basis != "plan"


def test_listed_shapes_are_words_that_the_other_commands_take(tune):
    lines = tune(V3, "moe_route --list").out.splitlines() + tune(V41, "fused_moe --list --max-rows 2").out.splitlines()
    assert len(lines) == 2
    for line in lines:
        assert cli.main(["explain", *line.split(), "--device", "cpu"]) == 0


@pytest.mark.parametrize(
    ("config", "absent", "cause"),
    [
        (QWEN3_MOE | {"quantization_config": {"quant_method": "awq"}}, "fused_moe", "experts, whose weights (quant_m"),
        (V41, "linear_fp8", "linear layers, whose weights (quant_method=fp8 weight_block_size=[32, 32])"),
    ],
)
def test_what_no_op_serves_is_left_out_and_named(tune, config, absent, cause):
    shown = tune(config, "--list")
    assert "rms_norm" in shown.out and absent not in shown.out
    assert shown.err.count(cause) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved(listed, encoding):
    text = json.dumps(LLAMA_3_8B, indent=2).replace("\n", "\r\n")
    assert listed(text.encode(encoding), "rope") == listed(LLAMA_3_8B, "rope")


@pytest.mark.parametrize(
    ("config", "words", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "", "unknown architecture GPT2LMHeadModel; known: DeepseekV32For"),
        (LLAMA_3_8B | {"architectures": ["Other"], "model_type": "llama"}, "", "LlamaForCausalLM, Qwen2ForCausalLM"),
        ({"model_type": "gemma3"}, "", "unknown architecture gemma3; known"),
        ({}, "", "neither `architectures` nor `model_type`"),
        ([], "", "config.json: expected a JSON object"),
        (b"{'a': 1}", "", "config.json: it is not valid JSON"),
        (LLAMA_3_8B, "--tp 3", "num_attention_heads = 32 cannot be split over 3 ranks"),
        (QWEN2_7B, "--tp 7", "num_key_value_heads = 4 cannot be split over 7 ranks"),
        (QWEN3_MOE | BLOCK_FP8, "--tp 4", "768 cannot be split over 4 ranks in whole blocks of 128"),
        (configs.QWEN2_MOE, "--tp 8 --expert-parallel", "num_experts = 60 cannot be split over 8 ranks"),
        (V4, "--tp 16", "o_groups = 8 cannot be split over 16 ranks"),
        (LLAMA_3_8B, "--tp 0", "--tensor-parallel-size: expected 1 or more"),
        (LLAMA_3_8B, "fused_moe", "has no shapes for fused_moe; it has add_rms_norm, "),
        (LLAMA_3_8B | {"hidden_size": "4096"}, "", "hidden_size: expected a whole number of 1 or more, got '4096'"),
        (LLAMA_3_8B | {"hidden_size": float("nan")}, "", "hidden_size: expected a whole number"),
        (LLAMA_3_8B | {"num_key_value_heads": 5}, "", "num_key_value_heads: expected a divisor"),
        (LLAMA_3_8B | {"torch_dtype": "int8"}, "", "torch_dtype: expected bfloat16 or float16 or float32"),
        (LLAMA_3_8B | {"hidden_act": "gelu"}, "", "hidden_act: expected silu"),
        (LLAMA_3_8B | {"quantization_config": "fp8"}, "", "quantization_config: expected an object"),
        ({"architectures": ["LlamaForCausalLM"]}, "", "hidden_size: expected a whole number of 1 or more, got nothing"),
        (QWEN3_MOE | {"num_experts": 4}, "", "num_experts_per_tok: expected at most num_experts = 4"),
        (configs.V32 | {"index_topk": None}, "", "index_topk: expected a whole number"),
        (V4 | {"compress_ratios": [4, "x"]}, "", "compress_ratios: expected a whole number for each layer"),
    ],
)
def test_bad_input_names_its_cause(tune, config, words, cause):
    assert cause in tune(config, words, status=2).err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--model empty", "cannot read empty/config.json: No such file"),
        ("--model meta-llama/Meta-Llama-3-8B", "deepseek-v4-pro; got 'meta-llama/Meta-Llama-3-8B', which is no file"),
        ("--model deepseek-v4-pro --tp 8", "need --model with a config.json"),
        ("rope --expert-parallel", "need --model with a config.json"),
        ("--model DeepSeek-V3 --tp 8", "is read as the preset; for the file or folder, write ./DeepSeek-V3"),
    ],
)
def test_a_model_that_is_no_config_file(tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    for folder in ("empty", "DeepSeek-V3"):
        (tmp_path / folder).mkdir()
    assert cli.main(["tune", *words.split(), "--device", "cpu"]) == 2
    assert cause in capsys.readouterr().err


def test_the_docs_name_every_architecture():
    page = (ROOT / "docs" / "models.md").read_text()
    assert [family.architecture for family in models.families() if f"`{family.architecture}`" not in page] == []
