import gc
import os
import sys
from pathlib import Path
from types import ModuleType

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.

import pytest
from hypothesis import HealthCheck, settings

import ops  # noqa: F401
from hal.dispatch.define import functions
from hal.op.registry import registry
from tests.support.interpreter import speed_up
from tests.support.probing import run_here
from tests.support.state import forget_everything

pytest_plugins = ["tests.support.lanes"]
collect_ignore = ["engines", "vllm_gpu"]  # Unless they are named, since they need the engines.

settings.register_profile(
    "quick",
    max_examples=12 if torch.cuda.is_available() else 8,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
if not torch.cuda.is_available():
    speed_up()
    folders = os.environ.get("PYTHONPATH"), str(Path(__file__).parent / "support" / "quick")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
torch.set_num_threads(1)  # The tests run side by side.


def pytest_collection_finish():
    gc.freeze()  # Or every collection of garbage walks all that torch and transformers made on import.
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch, tmp_path):
    """Each test meets hal as a new process would, with an empty cache."""
    for name in [name for name in os.environ if name.startswith("HAL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HAL_SIMULATE", "")  # So that it is put back after `hal --simulate`.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    forget_everything()
    built_in = set(registry)
    yield
    for name in set(registry) - built_in:  # torch keeps them, so each test names its ops anew.
        del registry[name], functions[name]
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def shared_cache(monkeypatch, tmp_path_factory):
    """For tests that are not about the probe, and would only wait for it."""
    root = tmp_path_factory.getbasetemp()
    monkeypatch.setenv("HAL_CACHE_DIR", str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"))


@pytest.fixture
def device(monkeypatch, shared_cache):
    """The GPU; without one, a CPU that runs Triton's interpreter in its place."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    monkeypatch.setenv("HAL_SIMULATE", "nvidia:sm90")
    monkeypatch.setenv("HAL_DISABLE", "nvidia")  # In the interpreter, its Triton kernels are just the portable ones.
    monkeypatch.setattr("hal.probe.runner.run", run_here)
    return torch.device("cpu")


@pytest.fixture
def tensor(device):
    return lambda values, dtype=torch.float32: torch.as_tensor(values).to(dtype).to(device)
