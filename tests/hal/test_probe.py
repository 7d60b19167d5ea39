"""The probe, against real throwaway libraries in real child processes."""

import contextlib
import json
import logging
import os
import resource
import select
import signal
import subprocess
import sys
from types import SimpleNamespace

import filelock
import pytest
import torch

import hal
import ops
from hal.op.inputs import META
from hal.op.registry import registry
from hal.platforms.devices import platform_of
from hal.probe import fingerprint, hangs, pool, runner
from hal.probe.coverage import smallest_sample
from tests.support.helpers import (
    CPU,
    combine,
    combine_inputs,
    environment,
    install_plugins,
    python,
    reasons,
    write_files,
)
from tests.support.probing import run_here
from tests.support.state import forget_everything

GOOD = """
import torch
def combine(residual, pre):
    return (pre.float()[:, :, None] * residual.float()).sum(1).to(residual.dtype)
"""
COUNTED = GOOD + "import os\nwith open(os.environ['IMPORT_LOG'], 'a') as log: print(os.getpid(), file=log)\n"
# name: source, status, part of the reason
LIBRARIES = {
    "works": (GOOD, "available", ""),
    "prints": (GOOD + "import os\nos.write(1, b'{\"result\": 1}\\n' * 20000)\nos.write(2, b'\\xff')", "available", ""),
    "reads_stdin": (GOOD + "import sys\nsys.stdin.read()", "available", ""),
    "sees_no_rank": (GOOD + "import os\nassert not {'RANK', 'MASTER_ADDR'} & set(os.environ)", "available", ""),
    "import_error": ("raise ImportError('libfoo.so is missing')", "broken", "ImportError: libfoo.so is missing"),
    "os_error": ("raise OSError('no libcuda.so.1')", "broken", "OSError: no libcuda.so.1"),
    "runtime_error": ("raise RuntimeError('no ROCm version file')", "broken", "no ROCm version file"),
    "type_error": ("None + 1", "broken", "TypeError"),
    "lacks_dependency": ("import not_installed_anywhere", "broken", "not_installed_anywhere"),
    "calls_exit": ("raise SystemExit(3)", "broken", "SystemExit: 3"),
    "exits": (
        "import os\nos.write(2, b'undefined symbol: _ZN3c10')\nos._exit(127)",
        "broken",
        "127): undefined symbol: _ZN3c10",
    ),
    "aborts": ("import os\ndef combine(*_):\n print('bad size')\n os.abort()", "broken", "Aborted): bad size"),
    "hangs": ("import time\ndef combine(*_): time.sleep(600)", "unverified", "timed out"),
    "raises": ("def combine(*_): raise RuntimeError('no kernel image')", "broken", "no kernel image"),
    "starves": ("import torch\ndef combine(*_): raise torch.OutOfMemoryError('full')", "unverified", "full"),
    "is_wrong": ("def combine(residual, pre): return residual.sum(1)", "broken", "wrong answer"),
    "gives_nan": ("def combine(residual, pre): return residual.sum(1) * float('nan')", "broken", "wrong answer"),
    "gives_a_view": ("def combine(residual, pre): return residual[:, 0]", "broken", "not contiguous"),
    "gives_nothing": ("def combine(residual, pre): pass", "broken", "returned NoneType"),
    "scribbles": (
        "def combine(residual, pre): return residual.mul_(pre[..., None]).sum(1)",
        "broken",
        "changed its input",
    ),
    "lacks_symbol": ("other = 1", "absent", "lacks_symbol has no combine"),
    "has_none": ("combine = None", "absent", "has_none has no combine"),
    "shouts": ("raise OSError('\\x1b[31m[bold]<b>&\\x07\\nnext')", "broken", "[bold]<b>&\\x07 next"),
}


def plugin(folder, kernels, **libraries):
    """`kernels` maps names to the keywords of `Backend.kernel`, as source."""
    lines = [f"backend.kernel('hc_combine', {name!r}, {traits})(call)" for name, traits in kernels.items()]
    head = "import hal\nbackend = hal.Backend('acme', {'cpu'})\ndef call(lib, *args): return lib.combine(*args)\n"
    return install_plugins(write_files(folder, acme_hal=head + "\n".join(lines), **libraries), acme="acme_hal:backend")


def needs(*libraries):
    return f"needs={{'combine': {tuple(f'{name}:combine' for name in libraries)}}}"


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    kernels = {name: needs(name) for name in LIBRARIES}
    kernels |= {"second_home": needs("exits", "lacks_symbol", "works"), "missing": needs("nowhere")}
    plugin(folder, kernels, **{name: source for name, (source, _, _) in LIBRARIES.items()})
    options = {
        "path": [folder],
        "HAL_CACHE_DIR": folder / "cache",
        "HAL_PROBE_TIMEOUT": 5,
        "RANK": 0,
        "MASTER_ADDR": "127.0.0.1",
    }
    done = python("-m", "hal", "report", "--json", "--op", "hc_combine", **options)
    return json.loads(done.stdout), done.stderr, options


@pytest.mark.xdist_group("zoo")
class TestZoo:
    @pytest.mark.parametrize("name", LIBRARIES)
    def test_verdict(self, zoo, name):
        _, status, reason = LIBRARIES[name]
        (kernel,) = [k for k in zoo[0]["ops"]["hc_combine"]["kernels"] if k["id"] == f"acme.{name}"]
        assert kernel["status"] == status
        assert reason in (kernel["reason"] or "")

    def test_a_later_home_serves_when_the_first_ends_the_process(self, zoo):
        statuses = {kernel["id"]: kernel["status"] for kernel in zoo[0]["ops"]["hc_combine"]["kernels"]}
        assert (statuses["acme.second_home"], statuses["acme.missing"]) == ("available", "absent")
        assert zoo[0]["libraries"]["exits"]["status"] == "broken"
        assert "exits" in zoo[0]["libraries"]["exits"]["fix"]

    def test_each_fault_is_one_warning(self, zoo):
        assert zoo[1].count("undefined symbol") == 1
        assert "nowhere" not in zoo[1]

    def test_only_lasting_verdicts_are_kept(self, zoo):
        kept = {json.loads(path.read_text())["kernel"] for path in zoo[2]["HAL_CACHE_DIR"].glob("verdicts/*.json")}
        assert {"acme.works", "acme.exits", "acme.aborts"} <= kept
        assert not {"acme.hangs", "acme.starves"} & kept

    def test_the_call_works_without_importing_what_is_broken(self, zoo):
        source = (
            "import sys, torch, ops\n"
            "assert ops.hc_combine(torch.ones(1, 4, 8), torch.ones(1, 4)).tolist() == [[4.0] * 8]\n"
            "assert 'works' in sys.modules and not {'exits', 'aborts', 'prints', 'lacks_symbol'} & set(sys.modules)"
        )
        python("-c", source, **zoo[2], HAL_DISABLE="hangs, STARVES")

    def test_the_table_fits_and_keeps_outside_text_as_text(self, zoo):
        table = python(
            "-m", "hal", "report", "--op", "hc_combine", **zoo[2], HAL_DISABLE="hangs,starves", COLUMNS=80
        ).stdout
        assert max(map(len, table.splitlines())) <= 80
        assert "[bold]<b>&" in table
        assert "\x1b" not in table


@pytest.fixture
def counted(tmp_path, monkeypatch):
    """A working plugin on the path, and a function that counts the other processes that imported its library."""
    log = tmp_path / "imports"
    log.touch()
    monkeypatch.setenv("IMPORT_LOG", str(log))
    monkeypatch.syspath_prepend(plugin(tmp_path / "site", {"a": needs("lib"), "b": needs("lib")}, lib=COUNTED))
    return lambda: len(set(log.read_text().split()) - {str(os.getpid())})


def chosen_after_restart():
    forget_everything()
    return hal.explain("hc_combine", *combine_inputs()).chosen


def test_one_child_serves_all_kernels_until_something_changes(counted, tmp_path, caplog):
    assert (chosen_after_restart(), counted()) == ("acme.a", 1)
    assert (chosen_after_restart(), counted()) == ("acme.a", 1)

    first, second = (tmp_path / "cache" / "verdicts").iterdir()
    first.write_text("")
    second.write_text(second.read_text().replace('"combine": 0', '"combine": 7'))
    assert (chosen_after_restart(), counted()) == ("acme.a", 2)
    assert caplog.text.count("is damaged") == 1

    (tmp_path / "site" / "lib.py").write_text(COUNTED + "combine = lambda residual, pre: residual.sum(1)")
    assert (chosen_after_restart(), counted()) == ("reference", 3)


def test_a_warm_start_looks_only_at_the_library_that_serves_and_capture_still_knows_the_others(tmp_path, monkeypatch):
    for_one_row = "accepts=lambda _, residual, pre: 'takes more rows' if len(residual) == 1 else None"
    kernels = {"a": f"{needs('best')}, priority=200, {for_one_row}", "b": needs("spare")}
    monkeypatch.syspath_prepend(plugin(tmp_path / "site", kernels, best=GOOD, spare=GOOD))
    hal.prepare(["hc_combine"])
    forget_everything()
    looked_at = []
    monkeypatch.setattr(fingerprint, "package_of", lambda name: looked_at.append(name) or name)
    monkeypatch.setattr(runner, "run", None)
    ops.hc_combine(*combine_inputs(2))
    assert {"best", "spare"} & {*looked_at} == {"best"}

    monkeypatch.setattr("hal.selection.lifecycle.is_capturing", lambda device: True)
    ops.hc_combine(*combine_inputs(1))
    assert "spare" in sys.modules


def test_installing_a_missing_dependency_is_noticed(tmp_path, monkeypatch):
    site = plugin(tmp_path / "site", {"a": needs("lib")}, lib="import its_dependency\n" + GOOD)
    monkeypatch.syspath_prepend(site)
    assert chosen_after_restart() == "reference"
    write_files(site, its_dependency="")
    assert chosen_after_restart() == "acme.a"


def test_ranks_that_start_together_probe_once(counted, tmp_path):
    source = "import sys, hal, ops; hal.prepare(['hc_combine']); assert 'lib' in sys.modules"
    ranks = [subprocess.Popen([sys.executable, "-c", source], env=environment([tmp_path / "site"])) for _ in range(3)]
    assert [rank.wait() for rank in ranks] == [0] * 3
    assert counted() == len(ranks) + 1


def test_a_server_with_many_open_files_can_probe(counted):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as files:
        files.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        for _ in range(1100):
            files.enter_context(open(os.devnull))
        assert chosen_after_restart() == "acme.a"


def test_an_unwritable_cache_is_no_error(counted, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert chosen_after_restart() == "acme.a"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_nothing_is_probed_for_other_ops_or_a_disabled_library(counted):
    ops.grouped_splits(torch.tensor([1]), last_dim=1)
    with hal.policy(disable={"lib"}):
        assert reasons(hal.explain("hc_combine", *combine_inputs()))["acme.a"] == "lib is disabled"
    assert counted() == 0
    assert "lib" not in sys.modules


def test_a_library_that_fails_only_in_this_process_costs_only_itself(tmp_path, monkeypatch, caplog):
    source = GOOD + f"import os\nassert os.getpid() != {os.getpid()}, 'clashes with the engine'"
    monkeypatch.syspath_prepend(plugin(tmp_path / "site", {"a": needs("lib")}, lib=source))
    inputs = combine_inputs()
    torch.testing.assert_close(ops.hc_combine(*inputs), combine(*inputs))
    assert "clashes with the engine" in caplog.text


def test_a_hanging_import_is_explained_and_asked_about_again(tmp_path, monkeypatch, caplog):
    source = GOOD + "import os, time\nif os.environ['HANG']: time.sleep(600)"
    monkeypatch.syspath_prepend(plugin(tmp_path / "site", {"a": needs("lib")}, lib=source))
    monkeypatch.setenv("HANG", "yes")
    monkeypatch.setenv("HAL_PROBE_TIMEOUT", "1.5")
    monkeypatch.setattr(runner, "_FIRST_NOTICE", 0.5)
    assert "unverified: importing lib timed out" in reasons(hal.explain("hc_combine", *combine_inputs()))["acme.a"]
    assert "still importing lib" in caplog.text
    monkeypatch.setenv("HANG", "")
    monkeypatch.setenv("HAL_PROBE_TIMEOUT", "")
    hal.prepare(["hc_combine"], "cpu")
    assert hal.explain("hc_combine", *combine_inputs()).chosen == "acme.a"


def test_a_kernel_that_accepts_no_sample_is_tried_on_its_first_call(tmp_path, monkeypatch):
    only = "accepts=lambda platform, residual, pre: None if residual.shape[2] == 24 else 'needs H = 24', "
    kernels = {"bad": only + needs("wrong"), "good": only + needs("lib")}
    monkeypatch.syspath_prepend(plugin(tmp_path / "site", kernels, lib=GOOD, wrong=LIBRARIES["is_wrong"][0]))
    assert reasons(hal.explain("hc_combine", *combine_inputs(hidden=16)))["acme.good"] == "needs H = 24"
    why = hal.explain("hc_combine", *combine_inputs(hidden=24))
    assert why.chosen == "acme.good"
    assert "wrong answer" in reasons(why)["acme.bad"]


def test_samples_that_a_kernel_refuses_are_not_filled_even_if_it_minds_sketches(monkeypatch):
    op, filled = registry["hc_combine"], []
    build, last = op.build, op.contract.samples[-1]
    wanted = op.build(last, META).tensors["residual"].shape
    monkeypatch.setattr(type(op), "build", lambda _, case, at: filled.extend([case] * (at != META)) or build(case, at))

    def first_accepted(minds_sketches):
        def refusal(platform, call):
            residual = call.tensors["residual"]
            return "too small" if residual.shape != wanted else "a sketch" * (minds_sketches and residual.is_meta)

        filled.clear()
        return smallest_sample(op, SimpleNamespace(format_fields={}, refusal=refusal), platform_of(CPU), CPU)

    for minds_sketches in (False, True):
        assert first_accepted(minds_sketches) == last and filled == [op.contract.samples[0], last]


def test_a_kernel_that_awaits_its_call_holds_up_no_other_after_freeze(tmp_path, monkeypatch):
    only = "accepts=lambda platform, residual, pre: None if residual.shape[2] == 24 else 'needs H = 24', "
    monkeypatch.syspath_prepend(plugin(tmp_path / "site", {"a": only + needs("lib")}, lib=GOOD))
    hal.prepare(["hc_combine"], "cpu")
    hal.freeze()
    assert [hal.explain("hc_combine", *combine_inputs(hidden=size)).chosen for size in (16, 24)] == ["reference"] * 2
    assert "lib" not in sys.modules


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan"])
def test_a_bad_timeout_is_named(counted, monkeypatch, value):
    monkeypatch.setenv("HAL_PROBE_TIMEOUT", value)
    with pytest.raises(hal.ArgumentError, match="HAL_PROBE_TIMEOUT"):
        hal.prepare(["hc_combine"], "cpu")


def test_a_dependency_that_changes_in_place_is_probed_again(tmp_path, monkeypatch):
    site = plugin(tmp_path / "site", {"a": needs("lib")}, lib="import helper\n" + GOOD, helper="")
    monkeypatch.syspath_prepend(site)
    assert chosen_after_restart() == "acme.a"
    write_files(site, helper="import os; os.abort()")
    assert chosen_after_restart() == "reference"
    write_files(site, helper="mended = True")
    assert chosen_after_restart() == "acme.a"


@pytest.mark.parametrize("source", ["kernel.cu", "tiles.cuh"])
def test_a_changed_cuda_source_is_probed_again(tmp_path, monkeypatch, source):
    site, probed = plugin(tmp_path / "site", {"a": needs("lib")}), []
    file = write_files(site / "lib", __init__=GOOD) / source
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(runner, "run", lambda jobs, *rest: probed.append(jobs) or run_here(jobs, *rest))
    for text, count in [("// one", 1), (None, 1), ("// another", 2)]:
        if text:
            file.write_text(text)
        assert (chosen_after_restart(), len(probed)) == ("acme.a", count)


def test_a_crash_on_one_variant_costs_only_that_and_children_work_side_by_side(tmp_path, monkeypatch):
    source = COUNTED + "right = combine\ncombine = lambda r, p: os.abort() if r.dtype == torch.half else right(r, p)"
    kernels = {"a": "priority=200, " + needs("lib"), "b": needs("other")}
    monkeypatch.syspath_prepend(plugin(tmp_path / "site", kernels, lib=source, other=COUNTED))
    monkeypatch.setenv("IMPORT_LOG", str(tmp_path / "imports"))
    monkeypatch.setattr(pool, "_JOBS_WORTH_A_CHILD", 1)
    monkeypatch.setattr(pool, "room_for_children", lambda device: 2)
    hal.prepare(["hc_combine"], "cpu")
    assert len(set((tmp_path / "imports").read_text().split()) - {str(os.getpid())}) == 3  # One after the crash.
    hal.freeze()
    dtypes = torch.bfloat16, torch.float16, torch.float32
    whys = [hal.explain("hc_combine", *combine_inputs(dtype=dtype)) for dtype in dtypes]
    assert [why.chosen for why in whys] == ["acme.a", "acme.b", "acme.a"]
    assert "Aborted" in reasons(whys[1])["acme.a"]


@pytest.mark.parametrize("breakage", ["del judging.run_reference", "judging.run_reference = lambda _: os.abort()"])
def test_a_failure_of_hals_own_code_in_the_child_is_neither_blamed_nor_kept(tmp_path, monkeypatch, breakage):
    source = GOOD + f"import os\nfrom hal.backend import comparison as judging\n{breakage}"
    monkeypatch.syspath_prepend(plugin(tmp_path / "site", {"a": needs("lib")}, lib=source))
    reason = reasons(hal.explain("hc_combine", *combine_inputs()))["acme.a"]
    assert reason.startswith("unverified: could not be tried, since kernel-hal's own code")
    assert not list(tmp_path.glob("cache/verdicts/*"))


def test_a_hanging_import_is_waited_for_once_by_all_ops_and_ranks(tmp_path, monkeypatch):
    site = plugin(tmp_path / "site", {"a": needs("lib")}, lib="import time; time.sleep(600)")
    with (site / "acme_hal.py").open("a") as file:
        file.write(f"\nbackend.kernel('mhc_post', 'a', {needs('lib')})(call)")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("HAL_PROBE_TIMEOUT", "1")
    started = hangs._started
    assert hal.explain("hc_combine", *combine_inputs()).chosen == "reference"
    monkeypatch.setattr(runner, "run", None)
    hal.prepare(["hc_combine", "mhc_post"], "cpu")
    forget_everything()
    with monkeypatch.context() as another_rank:
        another_rank.setattr(hangs, "_started", started)
        assert "importing lib timed out" in reasons(hal.explain("hc_combine", *combine_inputs()))["acme.a"]
    forget_everything()
    assert runner.known_hang("lib", platform_of(torch.device("cpu"))) is None


def test_a_killed_parent_leaves_no_child_and_no_lock_though_its_worker_lives(tmp_path):
    """The library and a process that it starts hold a FIFO open, so that their end can be awaited."""
    library = """
        import ctypes, os, subprocess
        fifo = open(os.environ["FIFO"], "w")
        subprocess.Popen(["sleep", "60"], stdout=fifo)
        print("hanging", file=fifo, flush=True)
        ctypes.PyDLL(None).sleep(60)  # With the GIL.
    """
    engine = """if True:
        import os, sys, threading, hal, ops
        threading.Thread(target=hal.prepare, args=(["hc_combine"], "cpu")).start()
        sys.stdin.readline()
        if os.fork() == 0:
            print("forked", flush=True)
            sys.stdin.read()
            os._exit(0)
    """
    os.mkfifo(tmp_path / "fifo")
    variables = environment([plugin(tmp_path / "site", {"a": needs("lib")}, lib=library)], FIFO=tmp_path / "fifo")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        open(os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as fifo,
        subprocess.Popen([sys.executable, "-c", engine], env=variables, **pipes) as parent,
    ):
        assert select.select([fifo], [], [], 300)[0] and fifo.read(99) == b"hanging\n"
        parent.stdin.write(b"\n")
        assert parent.stdout.readline() == b"forked\n"
        parent.send_signal(signal.SIGKILL)
        parent.wait()
        assert select.select([fifo], [], [], 30)[0] and fifo.read(99) == b""
        (lock,) = tmp_path.glob("cache/locks/*")
        with filelock.FileLock(lock, timeout=0):
            pass
