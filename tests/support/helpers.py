import atexit
import functools
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch

import hal
import ops
from hal.backend import discovery
from hal.backend.comparison import Judge, results_of
from hal.op.registry import registry
from hal.platforms.devices import platform_of
from hal.probe import prober

ROOT = Path(__file__).resolve().parents[2]
CPU = torch.device("cpu")
_TIMEOUT = 500


def sample(op, device=CPU, seed=0, **case):
    return registry[op].build(case, device, seed)


def smallest(op, device=CPU):
    return sample(op, device, **registry[op].contract.samples[0])


def run(call):
    return call.pass_to(ops.call, call.op.name)


def run_into(call, out):
    return ops.call(call.op.name, **call.values, **{} if out is None else {"out": out})


def results(call):
    """As a tuple. For an op that writes a cache, a copy of what it makes of that cache."""
    return results_of(call, lambda: run(call))


def explain(call):
    return call.pass_to(hal.explain, call.op.name)


def reasons(why):
    return {candidate.kernel: candidate.reason for candidate in why.candidates}


def with_padded_pages(cache):
    pages, page_size, width = cache.shape
    memory = cache.new_full((pages, page_size * width + 576), 0xFF)
    return memory[:, :-576].unflatten(1, (page_size, width)).copy_(cache)


def pages_apart(cache, multiple):
    pages, page_size, width = cache.shape
    memory = cache.new_full((pages, -(-page_size * width // multiple) * multiple), 0xFF)
    return memory[:, : page_size * width].unflatten(1, (page_size, width)).copy_(cache)


def combine_inputs(tokens=2, hidden=16, dtype=torch.float32):
    return tuple(sample("hc_combine", M=tokens, H=hidden, dtype=dtype).tensors.values())


def combine(residual, pre):
    return torch.einsum("mi,mih->mh", pre.double(), residual.double()).to(residual.dtype)


def combine_backend(name="test", **kernels):
    """Registers hc_combine kernels, each given as its keywords plus an optional `before(residual)`.

    The list that it returns gets the name of each kernel that runs after the trials.
    """
    backend, calls = hal.Backend(name, vendors={"cpu"}), []
    for kernel, traits in kernels.items():
        traits = dict(traits)
        before = traits.pop("before", lambda residual: None)

        def function(lib, residual, pre, kernel=kernel, before=before):
            calls.append(kernel)
            before(residual)
            return combine(residual, pre)

        backend.kernel("hc_combine", kernel, **traits)(function)
    hal.register(backend)
    hal.prepare(["hc_combine"], CPU)
    calls.clear()
    return calls


def available_kernels(op, device):
    kernels = discovery.kernels_of(registry[op])
    prober.probe(kernels, device, frozenset())
    return [k for k in kernels if prober.known(k, platform_of(device), frozenset()).status == "available"]


def present(op, kernel_id, device):
    """The kernel. Skips the test where it is not installed, and fails it where the probe turned it down."""
    kernel = discovery.find_kernel(registry[op], kernel_id)
    prober.probe([kernel], device, frozenset())
    verdict = prober.known(kernel, platform_of(device), frozenset())
    if verdict.status in ("absent", "unsupported"):
        pytest.skip(verdict.reason)
    assert verdict.status == "available", f"{kernel_id} is {verdict.status}: {verdict.reason}"
    return kernel


def each_kernel(call):
    """Yields with each kernel that may serve the call forced in turn. Ours must be among them."""
    ids = [candidate.kernel for candidate in explain(call).eligible]
    assert "portable.triton" in ids
    for kernel in ids:
        with hal.policy(force={call.op.name: kernel}):
            yield kernel


def assert_meets_contract(call, judge=None):
    """Through ops.call, under the policy in force."""
    kernel = explain(call).eligible[0].declared
    _, problem = (judge or Judge(call))(kernel, lambda *_: run(call))
    assert problem is None, f"{kernel.id} at {call.case} {problem}"


def write_files(folder, **modules):
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
    return folder


def install_plugins(folder, **entry_points):
    """Makes the folder look as if pip had installed a distribution with these backends."""
    info = folder / f"plugins_{'_'.join(entry_points)}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {info.name.partition('-')[0]}\nVersion: 1.0\n")
    lines = [f"{name} = {target}" for name, target in entry_points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[hal.backends]", *lines]))
    return folder


def environment(path=(), **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HAL_", "STANDIN_"))}
    folders = [*map(str, path), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    merged = {
        **inherited,
        "HAL_CACHE_DIR": os.environ.get("HAL_CACHE_DIR"),
        "PYTHONPATH": os.pathsep.join(folders),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        **variables,
    }
    return {name: str(value) for name, value in merged.items() if value is not None}


@functools.cache
def _fork_server():
    command, pipe = [sys.executable, "-m", "tests.support.fork_server"], subprocess.PIPE
    server = subprocess.Popen(command, env=environment(), stdin=pipe, stdout=pipe, text=True)
    atexit.register(server.communicate)
    return server


def _run_forked(arguments, variables):
    server = _fork_server()
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        outputs = stdout.name, stderr.name
        order = {"arguments": arguments, "environment": variables, "outputs": outputs, "timeout": _TIMEOUT}
        print(json.dumps(order), file=server.stdin, flush=True)
        return subprocess.CompletedProcess(arguments, int(server.stdout.readline()), stdout.read(), stderr.read())


def python(*arguments, path=(), status=0, cwd=None, forked=False, **variables):
    """A new interpreter without a GPU. A variable of None is removed.

    With `forked`, for `-c` and `-m`, it has torch imported already: see fork_server.py.
    """
    arguments, variables = list(map(str, arguments)), environment(path, **variables)
    if forked:
        assert cwd is None
        done = _run_forked(arguments, variables)
    else:
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=variables, cwd=cwd, capture_output=True, text=True, timeout=_TIMEOUT)
    assert done.returncode == status, f"{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done


def script(source, **options):
    """The JSON on the last line that the source prints."""
    return json.loads(python("-c", textwrap.dedent(source), **options).stdout.splitlines()[-1])
