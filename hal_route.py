"""The entry points that vLLM and SGLang call in each of their processes.

It lies outside `hal` and `ops`, which import torch, so that without HAL_ROUTE an engine pays nothing for it.
"""

import importlib
import os


def _is_asked_for() -> bool:
    return bool(os.environ.get("HAL_ROUTE", "").strip(" \t\r\n,'\""))


def vllm() -> None:
    if _is_asked_for():
        importlib.import_module("ops.integrations.vllm").register()


def sglang() -> None:
    if not _is_asked_for():
        return
    try:
        importlib.import_module("ops.integrations.sglang").register()
    except Exception as error:
        # SGLang would log a plugin's Exception and go on to serve without it.
        raise SystemExit(f"kernel-hal cannot route SGLang: {type(error).__name__}: {error}") from error
