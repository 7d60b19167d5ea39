import json
from xml.etree import ElementTree

import pytest
from torch import Tensor

import hal
import ops
from hal import cli
from tests.support.helpers import install_plugins, python, write_files


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        words = line.split()
        assert (
            cli.main(words if "--simulate" in words or "--device" in words else [*words, "--device", "cpu"]) == status
        )
        return capsys.readouterr()

    return run


def test_report_json(command):
    report = json.loads(command("report --json --simulate hcu:gfx936 --op gemm_bf16_fp32").out)
    assert report["schema"] == 1
    assert report["platform"].items() >= {"vendor": "hcu", "arch": "gfx936", "simulated": True}.items()
    statuses = {kernel["id"]: kernel["status"] for kernel in report["ops"]["gemm_bf16_fp32"]["kernels"]}
    assert (
        statuses.items() >= {"hcu.aiter_tuned": "absent", "rocm.aiter": "unsupported", "reference": "available"}.items()
    )
    assert "aiter-das" in report["libraries"]["aiter"]["fix"]


def test_report_shows_an_installed_library_that_this_platform_does_not_use(command):
    triton = json.loads(command("report --json").out)["libraries"]["triton"]
    assert (triton["status"], triton["version"][:2]) == ("unsupported", "3.")


def test_report_lists_every_op_and_checks_requirements(command):
    assert all(name in command("report --require reference").out for name in ops.names())
    assert (
        "nvidia.cublas of gemm_bf16_fp32 is unsupported" in command("report --require reference,nvidia.cublas", 1).err
    )
    assert "not among those" in command("report --require typo", 1).err


def rows_of(text):
    return {line.split()[0]: line.split()[1:] for line in text.splitlines() if line.strip()}


def test_report_has_a_row_an_op_and_all_has_the_rest(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    short = command("report").out
    assert len(short.splitlines()) <= len(ops.names()) + 5
    assert all(rows_of(short)[name] == ["reference", "reference"] for name in ops.names())
    assert "nvidia.cublas" not in short
    assert rows_of(command("report --all --op gemm_bf16_fp32").out)["nvidia.cublas"][0] == "unsupported"


def test_report_shows_who_serves_a_users_op_and_what_is_broken(command):
    @hal.define_op(inputs=lambda make, T=4, H=8: make.normal(T, H))
    def reported(x: Tensor) -> Tensor:
        return x * 2

    backend = hal.Backend("acme", {"cpu"})
    backend.kernel("reported", "small", priority=2, accepts=lambda _, x: "large" if len(x) > 64 else None)(
        lambda lib, x: x + x
    )
    backend.kernel("reported", "large", priority=1)(lambda lib, x: x + x)
    backend.kernel("reported", "wrong", priority=3)(lambda lib, x: x + 1)
    backend.kernel("reported", "missing", priority=2, needs={"f": "nowhere:f"})(lambda lib, x: x + x)
    backend.kernel("reported", "slow", priority=0, needs={"f": "worthless:f"})(lambda lib, x: x + x)
    hal.register(backend)
    rows = rows_of(command("report --op reported").out)
    assert rows["reported"] == ["acme.small", "acme.large"]
    assert (rows["broken"][0], rows["install"][0]) == ("acme.wrong", "nowhere:")
    assert "worthless" not in command("report --op reported").out
    assert "a build of worthless" in command("report --op reported --all").out
    serving = json.loads(command("report --op reported --json").out)["ops"]["reported"]["serving"]
    assert (serving["prefill"]["case"], serving["prefill"]["chosen"]) == ({"T": 4096}, "acme.large")


def test_report_names_a_plan_that_cannot_be_read(command, monkeypatch):
    monkeypatch.setenv("HAL_PLAN", "missing.json")
    shown = command("report --op rms_norm,swiglu").out
    assert (rows_of(shown)["swiglu"][:2], shown.count("missing.json")) == (["no", "kernel"], 1)


@pytest.mark.parametrize("is_on", [True, False])
def test_report_says_when_the_fast_warm_path_is_off(command, monkeypatch, is_on):
    monkeypatch.setattr("hal.compat.HAS_TENSOR_GUARDS", is_on)
    assert ("no fast warm path" in command("report --op swiglu").out) != is_on


def test_explain_needs_no_memory_for_its_sizes(command):
    shown = command("explain mhc_post_pre m=1,100000000 --device cpu H=7168 dtype=fp16").out
    assert "M=100000000 n=4 H=7168 dtype=float16" in shown
    assert shown.count("reference, by priority") == 2


@pytest.mark.parametrize("op", ops.names())
def test_explain_has_defaults_for_every_op(command, op):
    assert json.loads(command(f"explain {op} --json").out)["calls"][0]["chosen"] == "reference"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("explain mhc", "valid: "),
        ("explain mhc_pre Q=3", "unknown size or option 'Q'"),
        ("explain mhc_pre M=-1", "M: expected a whole number"),
        ("explain mhc_pre M", "expected NAME=VALUE"),
        ("explain mhc_pre dtype=int4x", "expected a dtype"),
        ("explain mhc_pre dtype=int32", "expected dtype bfloat16"),
        ("explain mla_decode tokens=many", "tokens: expected a whole number"),
        ("report --simulate amd", "cannot simulate"),
        ("report --device cuda:99", "GPUs"),
        ("tune", "deepseek-v4-flash"),
        ("tune --model llama", "deepseek-v4-flash"),
        ("verify --junit /", "cannot write"),
        ("bench --plot out.txt", ".png"),
    ],
)
def test_bad_input_names_its_cause(command, line, cause):
    assert cause in command(line, 2).err


def test_bench_gives_time_floor_error_and_a_plot(command, tmp_path):
    bench = json.loads(command(f"bench hc_combine M=1,4 H=64 --json --plot {tmp_path}/sweep.png").out)
    for result in bench["results"]:
        assert {row["id"] for row in result["kernels"]} == {"ops.call", "torch eager"}
        assert all(
            0 < row["error"] < 5e-3 and row["floor_share"] == result["floor_us"] / row["time_us"]
            for row in result["kernels"]
        )
    assert bench["results"][1]["floor_us"] == pytest.approx(4 * (5 * 64 * 2 + 16) / bench["bandwidth"] * 1e6)
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


FAULTY = """
import os, torch, hal
print("a plugin that prints")
backend = hal.Backend("<acme&>", {"cpu"})
def right(residual, pre):
    return (pre.float()[:, :, None] * residual.float()).sum(1).to(residual.dtype)
def declare(name, function, **traits):
    backend.kernel("hc_combine", name, **traits)(lambda lib, residual, pre: function(residual, pre))
declare("aborts", lambda r, p: os.abort() if len(r) == 33 else right(r, p))
declare("right", right, determinism="batch")
declare("wrong_at_size", lambda r, p: right(r, p) * (len(r) != 33))
declare("wrong_always", lambda r, p: right(r, p) * 2)
declare("jitters", lambda r, p: right(r, p * (1 + 1e-6 * torch.rand_like(p))), determinism="run")
declare("counts_rows", lambda r, p: right(r, p * (1 + 1e-7 * len(r))), determinism="batch")
as_if_dense = lambda tensor: tensor.as_strided(tensor.shape, torch.empty(tensor.shape).stride())
declare("ignores_strides", lambda r, p: right(as_if_dense(r), p), strided={"residual"})
declare("absent", right, needs={"f": "nowhere:f"})
"""


def test_verify_finds_each_kind_of_fault(tmp_path):
    install_plugins(write_files(tmp_path, faulty=FAULTY), faulty="faulty:backend")
    options = ("--op", "hc_combine", "--json", "--junit", tmp_path / "out.xml", "--require", "<acme&>.absent,reference")
    done = python("-m", "hal", "verify", *options, path=[tmp_path], status=1, forked=True)
    report = json.loads(done.stdout)
    summaries = {
        kernel["id"].removeprefix("<acme&>."): f"{kernel['outcome']}: {kernel['summary']}"
        for kernel in report["kernels"]
    }
    for kernel, start, cause in [
        ("right", "passed", "batch"),
        ("reference", "passed", "batch"),
        ("aborts", "failed: accuracy at M=33", "Aborted"),
        ("wrong_at_size", "failed: accuracy at M=33", "wrong answer"),
        ("wrong_always", "failed: trial", "wrong answer"),
        ("jitters", "failed: same bits on every run", "other bits"),
        ("counts_rows", "failed: same bits in any batch", "other bits"),
        ("ignores_strides", "failed: any strides", "wrong answer"),
        ("absent", "not run", "nowhere"),
    ]:
        assert summaries[kernel].startswith(start) and cause in summaries[kernel]
    assert len(report["unmet"]) == 1
    assert "hc_combine: <acme&>.right" in done.stderr
    failing = {
        suite.get("name") for suite in ElementTree.parse(tmp_path / "out.xml").getroot() if suite.get("failures") != "0"
    }
    assert len(failing) == 7 and {"required", "hc_combine.<acme&>.aborts"} <= failing


def test_verify_passes_on_the_references_unless_more_is_required(command):
    assert "0 failed" in command("verify").out
    assert "did not run" in command("verify --op grouped_splits --require portable.triton", 1).err
    assert "no kernel ran" in command("verify --kernel rocm", 1).err
