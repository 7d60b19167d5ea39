"""The published vLLM and SGLang on a CPU: offline, on loopback, and with usage statistics off.

`make test-engines` installs them and runs these tests. Child processes inherit the settings.
"""

import importlib.util
import os

import pytest

if not any(map(importlib.util.find_spec, ("vllm", "sglang"))):
    raise pytest.UsageError("tests/engines can import neither vllm nor sglang: run `make test-engines`")

SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    # Without these, each engine finds its own address by routing to a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@pytest.fixture(scope="package", autouse=True)
def engines_stay_on_this_machine(tmp_path_factory):
    home = tmp_path_factory.mktemp("engines")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("VLLM_", "SGLANG_", "HAL_"))]:
            patch.delenv(name)
        for name, value in SETTINGS.items():
            patch.setenv(name, value)
        for name in ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "SGLANG_CACHE_DIR", "HF_HOME", "HAL_CACHE_DIR"):
            patch.setenv(name, str(home / name.lower()))
        yield
