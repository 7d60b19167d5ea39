"""Kernels whose libraries cost a start too much to be probed in case."""

import json
import sys

import pytest
import torch

import hal
import ops
from hal import cli
from tests.support.helpers import write_files
from tests.support.state import forget_everything

OP, A = "gemm_bf16_fp32", torch.ones(2, 8, dtype=torch.bfloat16)


@pytest.fixture
def register(monkeypatch, tmp_path):
    """An engine's kernel that leads from 100 rows, and another that takes packed weights. Ours needs 8 columns."""
    source = "def gemm(a, b): return a.float() @ b.float().T"
    monkeypatch.syspath_prepend(write_files(tmp_path, engine=source, packer=source))

    def register():
        backend = hal.Backend("test", {"cpu"})
        same = backend.weight_format("same", pack=torch.clone, unpack=lambda b: b.data)
        ours = backend.kernel(OP, "ours", accepts=lambda _, a, b, lossy: None if a.shape[1] >= 8 else "narrow")
        ours(lambda lib, a, b, lossy: a.float() @ b.float().T)
        for name, formats in (("engine", {}), ("packer", {"b": same})):
            backend.kernel(
                OP,
                name,
                needs={"gemm": f"{name}:gemm"},
                formats=formats,
                priority=lambda _, a, b, lossy, name=name: 1 if len(a) < 100 else 200 + (name == "packer"),
                accepts=lambda _, a, b, lossy: None if a.shape[1] > 1 else "too narrow",
                on_demand=True,
            )(lambda lib, a, b, lossy: lib.gemm(a, b.data))
        hal.register(backend)

    register()
    return register


def imported():
    return {"engine", "packer"} & set(sys.modules)


def test_a_start_imports_no_library_that_is_behind(register):
    hal.prepare([OP], "cpu")
    assert hal.pack(OP, 2, A, A)["b"] is A
    ops.gemm_bf16_fp32(A, A)
    hal.freeze()
    assert hal.explain(OP, A.repeat(64, 1), A).chosen == "test.ours" and not imported()
    assert hal.explain(OP, A[:, :1], A[:, :1]).chosen == "reference"
    with pytest.raises(hal.NoKernel, match=r"make this call before hal\.freeze"):
        ops.gemm_bf16_fp32(A[:, :2], A[:, :2])


def test_what_a_call_or_a_packing_chose_outlasts_the_freeze(register):
    many = A.repeat(64, 1)
    packed = hal.pack(OP, len(many), A, A)
    assert imported() == {"packer"}
    ops.gemm_bf16_fp32(many, A)
    hal.freeze()
    assert [hal.explain(OP, many, b).chosen for b in (A, packed["b"])] == ["test.engine", "test.packer"]


@pytest.mark.parametrize("chooser", ["policy", "plan"])
def test_it_is_prepared_where_it_will_be_asked_for(register, tmp_path, chooser):
    if chooser == "plan":
        path = tmp_path / "plan.json"
        assert cli.main(["tune", OP, "M=2", "N=2", "K=8", "--output", str(path)]) == 0
        plan = json.loads(path.read_text())
        plan["entries"][0]["winner"] = "test.engine"
        path.write_text(json.dumps(plan))
        forget_everything()
        register()
        hal.load_plan(path)
    with hal.policy(force={OP: "test.engine"} if chooser == "policy" else {}):
        hal.prepare([OP], "cpu")
        hal.freeze()
        assert hal.explain(OP, A, A).chosen == "test.engine"
