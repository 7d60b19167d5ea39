"""A platform that a plugin brings, of a vendor that hal has never heard of."""

import sys

import pytest
import torch

import hal
import ops
from hal.platforms import devices
from tests.support.helpers import CPU, install_plugins, reasons, script, write_files

ZENITH = """
    import os, torch, hal

    class Zenith(hal.Vendor):
        name, device_type, has_triton = "zenith", "cpu", True
        syncs, capturing = 0, False

        def detect(self, device):
            return hal.Platform("zenith", "z1", "Zenith One", cores=6) if os.environ.get("ZENITH_CARD") else None

        def simulate(self, arch):
            return super().simulate(arch) if arch in ("z1", "z2") else None

        def shared_memory(self, platform):
            return 48 * 1024

        def fp8_dtype(self, platform):
            return torch.float8_e4m3fnuz

        def synchronize(self, device):
            self.syncs += 1

        def is_capturing(self, device):
            return self.capturing

    backend = hal.Backend("zenith", {"zenith"}, platform=Zenith())

    @backend.kernel("swiglu", "native", archs={"z1"})
    def native(lib, x, up, limit):
        import ops
        return ops.activation.swiglu_reference(x, up, limit=limit)
"""


@pytest.fixture
def zenith(tmp_path):
    return install_plugins(write_files(tmp_path, zenith=ZENITH), zenith="zenith:backend")


def test_its_detection_limits_synchronisation_and_capture_state_are_used_and_our_triton_kernels_serve_it(zenith):
    source = """
        import json, torch, hal, ops, zenith
        x, vendor = torch.ones(2, 64), zenith.backend.platform
        values, _ = ops.quant_fp8(x)
        why = hal.explain("quant_fp8", x)
        found = [str(why.platform), why.platform.num_sms, why.platform.shared_memory, why.chosen, str(values.dtype)]
        with hal.tuning():
            ops.swiglu(x)
        found += [sorted(c.kernel for c in hal.explain("swiglu", x).eligible), vendor.syncs > 0]
        vendor.capturing = True
        try:
            ops.rms_norm(x)
        except hal.NoKernel as error:
            found.append("during graph capture" in str(error))
        print(json.dumps(found))
    """
    assert script(source, path=[zenith], forked=True, ZENITH_CARD="1", TRITON_INTERPRET="1") == [
        *("zenith:z1 (Zenith One)", 6, 48 * 1024, "portable.triton", "torch.float8_e4m3fnuz"),
        *(["portable.triton", "reference", "zenith.native"], True, True),
    ]


def test_it_can_be_simulated_and_claims_nothing_where_its_card_is_absent(zenith, monkeypatch):
    monkeypatch.syspath_prepend(zenith)
    assert devices.platform_of(CPU).vendor == "cpu"
    assert devices.parse_simulation("Zenith:z2").fp8_dtype == torch.float8_e4m3fnuz
    with pytest.raises(hal.ArgumentError, match="zenith has no architecture z3"):
        devices.parse_simulation("zenith:z3")


def test_a_vendor_whose_detection_raises_costs_only_itself(caplog):
    class Faulty(hal.Vendor):
        name = "faulty"

        def detect(self, device):
            raise OSError("no driver")

    hal.register(hal.Backend("faulty", {"faulty"}, platform=Faulty()))
    assert devices.platform_of(CPU).vendor == "cpu" and "no driver" in caplog.text
    with pytest.raises(hal.ArgumentError, match=r"expected a hal\.Vendor"):
        hal.Backend("other", {"other"}, platform=hal.Platform("other", "a"))


def test_a_package_is_scanned_only_for_its_platform_and_a_bad_module_costs_only_itself(tmp_path, monkeypatch):
    declaration = "from scanned import backend\nbackend.kernel('swiglu', 'found')(lambda lib, x, up, limit: x)"
    package = "import hal\nbackend = hal.Backend('scanned', {'elsewhere'}, package=__name__)"
    write_files(tmp_path / "scanned", __init__=package, activation=declaration, broken="1 / 0")
    monkeypatch.syspath_prepend(install_plugins(tmp_path, scanned="scanned:backend"))
    ops.swiglu(torch.ones(2))
    assert "scanned" in sys.modules and "scanned.activation" not in sys.modules
    why = hal.explain("swiglu", torch.ones(2))
    assert reasons(why)["scanned.found"] == "unsupported: for elsewhere, not cpu"
    assert "ZeroDivisionError" in "".join(why.notes)
