"""The package as installed, the examples, the generated docs and the test run's own guards."""

import json
import re
import runpy
import zipfile

import pytest

from tests.support.helpers import ROOT, python, write_files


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
    assert {"hal/py.typed", "ops/py.typed", "backends/py.typed", "backends/nvidia/kernels/common.cuh"} <= set(names)
    assert {name.partition("/")[0] for name in names if "dist-info" not in name} == {"hal", "ops", "backends"}

    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-index", "--no-deps", "--target", site, ours, plugin)
    away = {"cwd": tmp_path, "PYTHONPATH": site}
    report = json.loads(
        python(site / "bin" / "hal", "verify", "--kernel", "acme", "--require", "acme.fused", "--json", **away).stdout
    )
    assert set(report["backends"]) == {"acme", "hcu", "nvidia", "portable", "rocm"}
    assert report["libraries"]["acme_lib"]["version"] == "1.0"
    source = "import torch, hal, ops; inputs = torch.ones(1, 4, 8), torch.ones(1, 4)\n"
    source += "print(hal.__file__, hal.explain('hc_combine', *inputs).chosen)"
    assert python("-c", source, **away).stdout.split() == [str(site / "hal" / "__init__.py"), "acme.fused"]


def test_the_decode_loop_example():
    lines = python(ROOT / "examples" / "decode_loop.py", "--tokens", 1, 2, "--layers", 1).stdout.splitlines()
    assert [line.split()[:2] for line in lines[-2:]] == [["1", "reference"], ["2", "reference"]]


def test_the_readme_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "mhc_post_pre on cpu" in python("-c", example).stdout


def test_the_support_table_is_current_and_claims_no_amd_or_hygon_hardware():
    generator = runpy.run_path(str(ROOT / "scripts" / "support_table.py"))
    table = generator["table"]()
    assert generator["PAGE"].read_text().partition(generator["MARK"])[2] == table, "run scripts/support_table.py"
    for row in table.splitlines()[2:]:
        kernel, verified = row.split("|")[2].strip(" `"), row.split("|")[-2].strip()
        assert verified
        assert not (kernel.startswith(("rocm", "hcu")) and "on hardware" in verified)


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
