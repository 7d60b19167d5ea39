"""What each release offered still stands. record.py made the snapshots: 0.1.0 is commit 0f3c0de."""

import json
import pickle
from pathlib import Path

import pytest

import hal
import ops
from tests.support.helpers import python, sample

HERE = Path(__file__).parent
RELEASES = ["0.1.0", "5745d6c", "072c91d", "1370e66"]

pytestmark = pytest.mark.xdist_group("released")


def snapshot(release):
    return json.loads((HERE / f"{release}.json").read_text())


@pytest.fixture(params=RELEASES)
def released(request):
    return snapshot(request.param)


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return json.loads(python(HERE / "record.py", HAL_CACHE_DIR=tmp_path_factory.mktemp("cache")).stdout)


def test_every_call_that_bound_still_binds(today, released):
    for name, old in released["signatures"].items():
        new = today["signatures"][name]
        by_position = [parameter for parameter in old if parameter[1] not in ("KEYWORD_ONLY", "VAR_KEYWORD")]
        assert new[: len(by_position)] == by_position, name
        assert [parameter for parameter in old if parameter not in new] == [], name
        assert [parameter for parameter in new if parameter not in old and parameter[2] == "required"] == [], name


@pytest.mark.parametrize("part", ["members", "flags", "json_keys", "kernels"])
def test_nothing_is_gone(today, released, part):
    gone = {name: set(items) - set(today[part].get(name, ())) for name, items in released[part].items()}
    assert {name: items for name, items in gone.items() if items} == {}


def test_exported_graphs_find_their_arguments_in_place(today, released):
    assert {name: today["torch_ops"][name][: len(old)] for name, old in released["torch_ops"].items()} == released[
        "torch_ops"
    ]


def test_pickles_find_their_classes_in_a_new_process():
    names = sorted({name for release in RELEASES for name in snapshot(release)["pickled"]})
    source = "import pickle, sys\nfor name in sys.argv[1:]: print(pickle.loads(name.encode()).__name__)"
    pickles = ["c{}\n{}\n.".format(*name.split(":")) for name in names]
    assert python("-c", source, *pickles, forked=True).stdout.split() == [name.split(":")[1] for name in names]
    assert pickle.loads(pickle.dumps(ops.rms_norm)) is ops.rms_norm


def test_calls_have_the_sizes_that_plans_name(today, released):
    assert {op: today["cases"][op] for op in released["cases"]} == released["cases"]


@pytest.mark.parametrize(("release", "earlier"), [("0.1.0", None), ("072c91d", "0.1.0"), ("1370e66", "072c91d")])
def test_a_plan_tuned_by_a_release_decides_for_every_op_that_it_added(tmp_path, caplog, release, earlier):
    plan = snapshot(f"{release}-plan")
    here = str(hal.explain("rms_norm", *sample("rms_norm").tensors.values()).platform)
    entries = [{**entry, "device": here, "versions": {}} for entry in plan["entries"]]
    (tmp_path / "plan.json").write_text(json.dumps({**plan, "entries": entries}))
    hal.load_plan(tmp_path / "plan.json")
    added = set(snapshot(release)["cases"]) - set(snapshot(earlier)["cases"] if earlier else ())
    assert {entry["op"] for entry in entries} == added
    for entry in entries:
        call = sample(entry["op"], **entry["tuned_at"])
        assert call.pass_to(hal.explain, entry["op"]).basis == "plan", entry
    assert caplog.text == ""
