"""What the plugins for vLLM and SGLang share. The plugins themselves are tested in tests/engines."""

import json
import math

import pytest
import torch

import hal
from ops.integrations._engine import checking
from ops.integrations._engine.parts import Summary, requested
from ops.integrations._engine.sites import require_signature, require_version
from tests.support.helpers import python, write_files

PARTS = ("mhc", "fp32_gemm", "norm")


@pytest.fixture(autouse=True)
def no_rows():
    yield
    checking.reset()


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("", ()),
        (" ALL ", PARTS),
        ("norm,all", PARTS),
        ("'Norm, mhc,'", ("mhc", "norm")),
        ('"fp32-gemm" norm,,norm', ("fp32_gemm", "norm")),
    ],
)
def test_parts_are_read_as_people_type_them(monkeypatch, text, parts):
    monkeypatch.setenv("HAL_ROUTE", text)
    assert requested(PARTS) == parts


def test_an_unknown_part_is_an_error_that_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv("HAL_ROUTE", "all,norms")
    with pytest.raises(hal.ArgumentError, match=r"'norms' \(did you mean norm\?\).*mhc, fp32_gemm, norm"):
        requested(PARTS)


def test_the_summary_is_one_line_without_repeats():
    summary = Summary()
    assert summary.line() == "kernel-hal routed: nothing. Stock: nothing."
    for _ in range(2):
        summary.routed("mhc")
        summary.routed("norm", "3 sites")
        summary.stock("norm", "no weight")
    assert summary.line() == "kernel-hal routed: mhc, norm (3 sites). Stock: norm (no weight)."


@pytest.mark.parametrize(
    ("version", "is_known"),
    [("0.35.0", True), ("0.35+cpu", True), ("0.35.0rc1.dev7+g1a2b", True), ("0.35.1.dev0", False), ("dev", False)],
)
def test_builds_of_a_known_release_pass(monkeypatch, version, is_known):
    monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    if is_known:
        assert require_version("engine", ["0.34.0", "0.35.0"]) == version
    else:
        with pytest.raises(hal.HalError, match=f"knows engine 0.35.0, but {version} is installed"):
            require_version("engine", "0.35.0")


def test_an_engine_without_metadata_is_an_error():
    with pytest.raises(hal.HalError, match="version is unknown"):
        require_version("no-such-engine", ["1.0"])


def test_a_site_that_changed_or_went_is_an_error():
    assert require_signature("json.JSONEncoder.encode", ["o"]) is json.JSONEncoder.encode
    assert require_signature(json.JSONEncoder().encode, ["self", "o"])
    with pytest.raises(hal.HalError, match=r"JSONEncoder.encode\(o, indent\), but it takes \(o\)"):
        require_signature(json.JSONEncoder.encode, ["o", "indent"])
    with pytest.raises(hal.HalError, match=r"cannot reach json\.gone"):
        require_signature("json.gone", [])


def test_a_site_whose_module_cannot_be_imported_gives_the_cause(tmp_path, monkeypatch):
    write_files(tmp_path / "engine", __init__="", layers="import a_missing_library")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(hal.HalError, match="No module named 'a_missing_library'"):
        require_signature("engine.layers.norm", [])


@pytest.mark.parametrize(
    ("ours", "stock", "error"),
    [
        ([3.0, 5.0], [3.0, 4.0], 0.2),
        ([3.0, 5.0, -math.inf], [3.0, 4.0, -math.inf], 0.2),
        ([1e30, 0.0], [2e30, 0.0], 0.5),
        ([1, 2, 3, 5], [1, 2, 3, 4], 0.25),
        ([0.0], [0.0], 0),
        ([], [], 0),
        ([1.0], [0.0], math.inf),
        ([1.0], [math.inf], math.inf),
        ([math.nan], [math.nan], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
    ],
)
def test_the_error_of_a_call_is_that_of_its_worst_result(ours, stock, error):
    same = torch.ones(2)
    found = checking.compare("site", (same, None, torch.tensor(ours)), (same, None, torch.tensor(stock)), 0.1)
    assert found == pytest.approx(error)


def test_a_site_keeps_its_worst_error_and_warns_once(caplog):
    for value in (1.0, 1.5, 2.0, 1.0):
        checking.compare("site", torch.tensor(value), torch.tensor(1.0), 0.1)
    assert checking.report() == [checking.Row("site", 0.1, calls=4, failures=2, error=1.0)]
    assert caplog.text.count("site differs") == 1


def test_the_switch(monkeypatch):
    for text, is_on in {"": False, "Off": False, "0": False, " 1": True, "'a/b.json'": True}.items():
        monkeypatch.setenv("HAL_ROUTE_CHECK", text)
        assert checking.is_on() == is_on
    monkeypatch.setenv("HAL_ROUTE_CHECK", "ture")
    with pytest.raises(hal.ArgumentError, match="HAL_ROUTE_CHECK"):
        checking.is_on()


def test_each_process_reports_at_its_exit_into_a_file_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("HAL_ROUTE_CHECK", str(tmp_path / "check.json"))
    checking.record("here", 0.0, 0.1)
    source = "from ops.integrations._engine.checking import record\nfor e in 0, 'nan', 0: record('there', float(e), 1)"
    assert "FAILED in 1" in python("-c", source, HAL_ROUTE_CHECK=tmp_path / "check.json", forked=True).stderr
    assert json.loads((tmp_path / "check.json").read_text())["passed"]
    (other,) = tmp_path.glob("check.pid*.json")
    row = {"site": "there", "tolerance": 1, "calls": 3, "failures": 1, "error": None, "passed": False}
    assert json.loads(other.read_text()) == {"passed": False, "sites": [row]}
