"""Checking mode: a routed site also runs the engine's own code, and the two results are compared.

HAL_ROUTE_CHECK is 1, or the name of a JSON file. Each process keeps its own rows.
"""

import dataclasses
import math
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from hal.base.logs import logger, warn_once
from hal.base.storage import write_json
from hal.errors import ArgumentError

Results = Tensor | Sequence[Tensor | None]

_OFF, _ON = ("", "0", "false", "no", "off"), ("1", "true", "yes", "on")
_SECONDS_BETWEEN_WRITES = 1.0  # Engines kill their workers, so the file cannot wait for the exit.


@dataclasses.dataclass
class Row:
    site: str
    tolerance: float
    calls: int = 0
    failures: int = 0
    error: float = 0.0  # The worst of any call.

    @property
    def passed(self) -> bool:
        return not self.failures


_rows: dict[str, Row] = {}
_next_write: threading.Timer | None = None
_writing = threading.Lock()
_file: Path | None = None


def _setting() -> str:
    return os.environ.get("HAL_ROUTE_CHECK", "").strip().strip("'\"").strip()


def is_on() -> bool:
    setting = _setting().lower()
    if setting not in _OFF + _ON and not setting.endswith(".json"):
        raise ArgumentError(f"HAL_ROUTE_CHECK: expected 0, 1 or a file name that ends in .json, got {_setting()!r}")
    return setting not in _OFF


def _relative_error(ours: Tensor | None, stock: Tensor | None) -> float:
    """Relative L2, or for integers the share that differs. A NaN on either side, or another shape, is infinite."""
    if ours is None or stock is None:
        return 0.0 if ours is stock else math.inf
    if ours.shape != stock.shape:
        return math.inf
    if not ours.numel():
        return 0.0
    if not (ours.is_floating_point() or stock.is_floating_point()):
        return int((ours != stock).sum()) / ours.numel()
    ours, stock = ours.detach().float(), stock.detach().float()
    masked = stock.isinf() & (ours == stock)
    difference, size = (
        float(torch.linalg.vector_norm(values.masked_fill(masked, 0), dtype=torch.float64))
        for values in (ours - stock, stock)
    )
    if not math.isfinite(difference):
        return math.inf
    return difference / size if size else math.inf if difference else 0.0


def compare(site: str, ours: Results, stock: Results, tolerance: float) -> float:
    """Records this call's error, the worst among its results, and returns it. It waits for the device."""
    left, right = ((results,) if isinstance(results, Tensor) else results for results in (ours, stock))
    error = max(map(_relative_error, left, right), default=0.0) if len(left) == len(right) else math.inf
    return record(site, error, tolerance)


def record(site: str, error: float, tolerance: float) -> float:
    """For a site that has a measure of its own, as a top-k with ties does."""
    error = math.inf if math.isnan(error) else error
    if not _rows:  # Unlike atexit, this also runs when a forked worker ends.
        multiprocessing.util.Finalize(None, _finish, exitpriority=0)
    row = _rows.setdefault(site, Row(site, tolerance))
    is_news = not row.calls or (error > tolerance and row.passed)
    if error > tolerance and row.passed:
        cause = " (a NaN, an infinity or another shape)" if math.isinf(error) else ""
        logger.warning(
            "HAL_ROUTE_CHECK: %s differs from the engine's own code by %.3g%s; its tolerance is %.3g",
            *(site, error, cause, tolerance),
        )
    elif not row.calls:
        logger.info("HAL_ROUTE_CHECK: %s agrees with the engine's own code to %.3g", site, error)
    row.calls += 1
    row.failures += error > tolerance
    if error >= row.error:
        row.error, row.tolerance = error, tolerance
    if is_news:
        _write()
    else:
        _write_soon()
    return error


def report() -> list[Row]:
    return [dataclasses.replace(_rows[site]) for site in sorted(_rows)]


def table() -> str:
    width = max(map(len, ["site", *_rows]))
    lines = [f"{'site':<{width}}  {'calls':>7}  {'worst error':>11}  {'tolerance':>9}"]
    for row in report():
        verdict = "ok" if row.passed else f"FAILED in {row.failures}"
        lines.append(f"{row.site:<{width}}  {row.calls:>7}  {row.error:>11.2e}  {row.tolerance:>9.1e}  {verdict}")
    return "\n".join(lines)


def _own_file() -> Path:
    """The named file, or among several ranks `check.rank1.json`, or in one of several replicas `check.pid7.json`."""
    named = Path(_setting()).expanduser().absolute()
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        named = named.with_suffix(f".rank{distributed.get_rank()}{named.suffix}")
    return named if _claim(named) else named.with_suffix(f".pid{os.getpid()}{named.suffix}")


_claims: list[object] = []


def _claim(path: Path) -> bool:
    """False if another living process writes this file."""
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        return False
    _claims.append(lock)
    return True


def _write() -> None:
    global _file
    with _writing:
        rows = [
            {**dataclasses.asdict(row), "error": row.error if math.isfinite(row.error) else None, "passed": row.passed}
            for row in report()
        ]
        if not rows or not _setting().lower().endswith(".json"):
            return
        try:
            _file = _file or _own_file()
            write_json(_file, {"passed": all(row["passed"] for row in rows), "sites": rows})
        except OSError as error:
            warn_once(f"HAL_ROUTE_CHECK: cannot write {_setting()}: {error}", key="HAL_ROUTE_CHECK")


def _write_soon() -> None:
    global _next_write

    def write() -> None:
        global _next_write
        _next_write = None
        _write()

    if _next_write is None:
        _next_write = timer = threading.Timer(_SECONDS_BETWEEN_WRITES, write)
        timer.daemon = True
        timer.start()


def _finish() -> None:
    if _rows:
        _write()
        # Not through logging, whose level or closed handlers would swallow what the user asked for.
        print(f"HAL_ROUTE_CHECK, process {os.getpid()}:\n{table()}", file=sys.stderr, flush=True)
        reset()


def reset() -> None:
    global _file
    with _writing:
        _rows.clear()
        _claims.clear()
        _file = None
