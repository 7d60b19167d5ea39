"""The package as installed, the examples, the generated docs and the test run's own guards."""

import json
import re
import runpy
import zipfile

import pytest

import hal
from tests.support.helpers import CPU, ROOT, present, python, write_files


def build_wheel(project, folder):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, project)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_installed_wheels_work_away_from_the_checkout(tmp_path):
    ours, plugin = (
        build_wheel(ROOT, tmp_path / "ours"),
        build_wheel(ROOT / "examples" / "acme-hal", tmp_path / "acme"),
    )
    names = zipfile.ZipFile(ours).namelist()
    assert {"hal/py.typed", "ops/py.typed", "backends/py.typed", "backends/nvidia/runtime/common.cuh"} <= set(names)
    top_level = {name.partition("/")[0] for name in names if "dist-info" not in name}
    assert top_level == {"hal", "ops", "backends", "hal_route.py"}

    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-index", "--no-deps", "--target", site, ours, plugin)
    away = {"cwd": tmp_path, "PYTHONPATH": site}
    source = "import sys, importlib.metadata as m; groups = 'vllm.general_plugins', 'sglang.srt.plugins'\n"
    source += "print([m.entry_points(group=group)['kernel_hal'].load()() for group in groups])\n"
    source += "print(sys.modules['hal_route'].__file__, *{'torch', 'hal', 'ops'} & set(sys.modules))"
    for unset in (None, "", " '' "):
        lines = python("-c", source, HAL_ROUTE=unset, **away).stdout.splitlines()
        assert lines == ["[None, None]", str(site / "hal_route.py")]
    report = json.loads(
        python(site / "bin" / "hal", "verify", "--kernel", "acme", "--require", "acme.fused", "--json", **away).stdout
    )
    assert set(report["backends"]) == {"acme", "hcu", "nvidia", "portable", "rocm"}
    assert report["libraries"]["acme_lib"]["version"] == "1.0"
    source = "import torch, hal, ops; inputs = torch.ones(1, 4, 8), torch.ones(1, 4)\n"
    source += "print(hal.__file__, hal.explain('hc_combine', *inputs).chosen)"
    assert python("-c", source, **away).stdout.split() == [str(site / "hal" / "__init__.py"), "acme.fused"]
    assert {kernel["op"] for kernel in report["kernels"] if kernel["outcome"] == "passed"} == {
        "hc_combine",
        "scale_add",
    }
    source = "import torch, hal, ops; x = torch.ones(2); print(ops.call('scale_add', x, x, alpha=2).tolist())\n"
    source += "print(hal.explain('scale_add', x, x).chosen)"
    assert python("-c", source, **away).stdout.splitlines() == ["[3.0, 3.0]", "acme.axpy"]


def test_the_decode_loop_example():
    lines = python(ROOT / "examples" / "decode_loop.py", "--tokens", 1, 2, "--layers", 1).stdout.splitlines()
    assert [line.split()[:2] for line in lines[-2:]] == [["1", "reference"], ["2", "reference"]]


def test_the_readme_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "mhc_post_pre on cpu" in python("-c", example).stdout


def test_the_example_of_the_v4_page_runs(capsys):
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "deepseek-v4.md").read_text(), re.DOTALL)[0], {})
    assert capsys.readouterr().out.startswith("torch.Size([5, 1024]) [[")


def test_the_examples_of_defining_an_op_run():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "defining-ops.md").read_text(), re.DOTALL)
    assert "scale_add on cpu" in python("-c", "".join(examples)).stdout


def test_the_support_table_is_current():
    generator = runpy.run_path(str(ROOT / "scripts" / "support_table.py"))
    assert generator["PAGE"].read_text().partition(generator["MARK"])[2] == generator["table"](), "run the script"


def test_the_support_table_claims_only_what_a_run_on_hardware_passed(tmp_path):
    def results(name, simulated, **outcomes):
        kernels = [{"op": op, "id": "portable.triton", "outcome": outcome} for op, outcome in outcomes.items()]
        document = {"platform": {"name": name, "simulated": simulated}, "kernels": kernels}
        (tmp_path / f"{name}.json").write_text(json.dumps(document))

    results("Card A", False, rms_norm="passed", swiglu="failed", quant_fp8="not run")
    results("Card B", True, rms_norm="passed", swiglu="passed")
    rows = runpy.run_path(str(ROOT / "scripts" / "support_table.py"))["table"](tmp_path).splitlines()
    claims = {row.split()[1]: re.search(r"(\w+) on Card ([^;|]*)", row).groups() for row in rows if "Card" in row}
    assert claims == {"rms_norm": ("passed", "A"), "swiglu": ("FAILED", "A")}


def test_a_later_run_replaces_only_its_own_kernels_in_a_cards_record(tmp_path):
    def run(name, **outcomes):
        kernels = [{"op": op, "id": "a.b", "outcome": o, "summary": "", "checks": [1]} for op, o in outcomes.items()]
        document = {"kernel_hal": "0", "platform": {"name": "Card A"}, "libraries": {}, "kernels": kernels}
        (tmp_path / name).write_text(json.dumps(document))
        runpy.run_path(str(ROOT / "scripts" / "support_table.py"))["record"]([tmp_path / name], tmp_path / "runs")

    run("first", rms_norm="passed", swiglu="passed")
    run("second", swiglu="failed")
    kernels = json.loads((tmp_path / "runs" / "card-a.json").read_text())["kernels"]
    assert [(kernel["op"], kernel["outcome"]) for kernel in kernels] == [("rms_norm", "passed"), ("swiglu", "failed")]


def test_a_kernel_that_fails_its_trial_fails_a_gpu_test_and_an_absent_one_skips_it():
    backend = hal.Backend("test", {"cpu"})
    backend.kernel("hc_combine", "zeros")(lambda lib, residual, pre: residual[:, 0] * 0)
    backend.kernel("hc_combine", "absent", needs={"f": "no_such_library:f"})(lambda lib, residual, pre: None)
    hal.register(backend)
    with pytest.raises(AssertionError, match="broken"):
        present("hc_combine", "test.zeros", CPU)
    with pytest.raises(pytest.skip.Exception, match="not installed"):
        present("hc_combine", "test.absent", CPU)


def test_links_in_the_docs_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [page.parent / target for page in pages for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("def check(): pass", 2, "holds no test"),
        ("import pytest\ndef test_a(): pytest.skip()", 1, "every test was skipped"),
    ],
)
def test_a_file_that_runs_nothing_fails_the_job(tmp_path, source, status, message):
    write_files(tmp_path, test_idle=source, test_fine="def test_a(): pass")
    assert message in python("-m", "pytest", "-p", "tests.support.lanes", cwd=tmp_path, status=status).stdout
