"""Reads which shapes the installed AITER has tuned, without importing it.

For any other it falls back on a default kernel. That of the GEMMs is slow, and that of the experts raises or faults.
"""

import contextlib
import csv
import functools
import importlib.util
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import hal


class Table(NamedTuple):
    name: str
    variable: str
    """Lists files to read in place of AITER's own."""
    shape_columns: tuple[str, ...]
    rows_column: str

    def _paths(self) -> list[Path]:
        if listed := os.environ.get(self.variable):
            return [Path(path) for path in listed.split(os.pathsep)]
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec("aiter")
            for package in (spec and spec.submodule_search_locations) or ():
                overlays = Path(package, "configs", "model_configs").glob(f"*{self.name}*.csv")
                return [Path(package, "configs", f"{self.name}.csv"), *(p for p in overlays if "untuned" not in p.name)]
        return []

    def row_counts(self, platform: hal.Platform, *shape: object) -> set[str]:
        """Those that are tuned for this GPU, as the table spells them. `shape` follows `shape_columns`."""
        return _read(self, platform.arch, platform.num_sms).get(tuple(map(str, shape)), set())


@functools.cache
def _read(table: Table, arch: str, num_sms: int) -> dict[tuple[str | None, ...], set[str]]:
    found = defaultdict(set)
    for path in table._paths():
        with contextlib.suppress(OSError, UnicodeError, csv.Error), path.open(newline="") as file:
            for row in csv.DictReader(file):
                if row.get("cu_num") == str(num_sms) and (row.get("gfx") or arch) == arch:
                    found[tuple(map(row.get, table.shape_columns))].add(row.get(table.rows_column) or "")
    return found


BLOCK_GEMM = Table("a8w8_blockscale_tuned_gemm", "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE", ("N", "K"), "M")
SHUFFLED_BLOCK_GEMM = Table(
    "a8w8_blockscale_bpreshuffle_tuned_gemm", "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE", ("N", "K"), "M"
)
_SIZES = "model_dim", "inter_dim", "expert", "topk"
_TYPES = "dtype", "q_dtype_a", "q_dtype_w", "q_type", "act_type", "use_g1u1", "doweight_stage1"
EXPERTS = Table("tuned_fmoe", "AITER_CONFIG_FMOE", (*_SIZES, *_TYPES), "token")
