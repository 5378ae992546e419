"""Which versions of the driver, CuPy, NVRTC and torch go together."""

import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

import voxtool
from tests.helpers.running import voxtool as run
from voxtool.backends import device
from voxtool.backends.toolchain import Toolchain

TWELVE = Toolchain((12, 4), ("cupy-cuda12x",), (12, 9), (12, 9), (2, 11), (12, 8))
THIRTEEN = Toolchain((13, 0), ("cupy-cuda13x",), (13, 0), (13, 0), (2, 14), (13, 0))


@pytest.mark.parametrize(
    "tools", [Toolchain(), Toolchain(torch=(2, 13)), TWELVE, THIRTEEN, replace(TWELVE, driver=(13, 0))]
)
def test_versions_that_go_together(tools):
    assert tools.mismatches() == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cupy_packages": ("cupy-cuda12x", "cupy-cuda13x")}, "cupy-cuda12x and cupy-cuda13x overwrite"),
        ({"cupy": (13, 0), "nvrtc": (13, 0)}, "CuPy is built for CUDA 13, but the driver .* 12.4"),
        ({"nvrtc": (13, 0)}, "NVRTC 13 is loaded, but the driver supports only CUDA 12"),
        ({"nvrtc": (13, 0), "driver": (13, 0)}, "CuPy is built for CUDA 12, but NVRTC is 13.0"),
        ({"torch": (2, 4)}, "torch is 2.4, but .* 2.11"),
        ({"torch_cuda": None}, "torch is built for the CPU alone"),
        ({"torch_cuda": (13, 0)}, "torch is built for CUDA 13, but the driver .* its build for CUDA 12"),
        ({"torch_cuda": (13, 0), "driver": (13, 0)}, "CuPy is for CUDA 12.*'cuda13'"),
    ],
)
def test_doctor_names_each_mismatch(monkeypatch, changes, message):
    monkeypatch.setattr(Toolchain, "installed", lambda: replace(TWELVE, **changes))
    (mismatch,) = json.loads(run("doctor --json").out)["mismatches"]
    assert re.search(message, mismatch)
    assert mismatch in run("doctor").out


def test_torchs_versions_are_found():
    torch, tools = pytest.importorskip("torch"), Toolchain.installed()
    assert torch.__version__.startswith("{}.{}.".format(*tools.torch))
    assert torch.version.cuda == (tools.torch_cuda and "{}.{}".format(*tools.torch_cuda))


def test_a_gpu_is_refused_if_its_driver_cannot_run_what_nvrtc_compiles(monkeypatch):
    probe = SimpleNamespace(probe=lambda index: "A card", nvrtc_version=lambda: (13, 0))
    monkeypatch.setitem(sys.modules, "voxtool.backends.cuda.probe", probe)
    monkeypatch.setattr(device, "find_spec", lambda name: True)
    monkeypatch.setattr(device, "driver_version", lambda: (13, 0))
    assert device.usable_gpu.__wrapped__(0) == "A card"
    monkeypatch.setattr(device, "driver_version", lambda: (12, 8))
    with pytest.raises(voxtool.DeviceError, match=r"(?s)NVRTC 13 is loaded.*'cuda12'"):
        device.usable_gpu.__wrapped__(0)
