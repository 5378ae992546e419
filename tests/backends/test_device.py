import subprocess
import sys
from importlib import import_module

import pytest

import voxtool
from voxtool.backends import device
from voxtool.core.extras import hiding


@pytest.fixture
def machine(monkeypatch):
    """Pretend that the driver supports this CUDA version, and that CuPy is not installed."""

    def with_driver(version):
        monkeypatch.setattr(device, "driver_version", lambda: version)
        monkeypatch.setattr(device, "find_spec", lambda name: None)
        monkeypatch.setattr(device, "usable_gpu", device.usable_gpu.__wrapped__)

    return with_driver


@pytest.mark.parametrize(
    ("version", "cause", "remedy"),
    [
        (None, "No NVIDIA driver was found", "--gpus all"),
        ((11, 8), "The NVIDIA driver supports only CUDA 11", "Update"),
        ((12, 4), "CuPy is not installed", "'cuda12'"),
        ((13, 0), "CuPy is not installed", "'cuda13'"),
    ],
)
def test_auto_falls_back_and_cuda_does_not(machine, version, cause, remedy):
    machine(version)
    assert device.choose_device("auto") == device.Device(None, reason=cause)
    with pytest.raises(voxtool.DeviceError, match=f"{cause}.\n.*{remedy}"):
        device.choose_device("cuda:1")


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "CPU "])
def test_unknown_devices(name):
    with pytest.raises(voxtool.OptionError, match="auto, cpu, cuda"):
        device.choose_device(name)


@pytest.mark.gpu
def test_a_gpu_that_is_not_there():
    with pytest.raises(voxtool.DeviceError, match="no cuda:99"):
        device.choose_device("cuda:99")


@pytest.mark.gpu
def test_a_kernel_is_loaded_once(monkeypatch):
    from voxtool.backends.cuda import runtime

    loads, load = [], runtime.Kernel
    monkeypatch.setattr(runtime, "Kernel", lambda *arguments: loads.append(1) or load(*arguments))
    wanted = runtime.KernelSpec(
        "backends/cuda/tables/tables.cu", "table_mask", "// not loaded by any other test"
    )
    first, second = runtime.kernels([wanted, wanted])
    assert first is second is runtime.kernel(*wanted)
    assert loads == [1]


@pytest.mark.gpu
@pytest.mark.parametrize(("in_use", "visits"), [(True, [1, 0]), (False, [1])])
def test_work_on_another_gpu_does_not_open_the_first(monkeypatch, in_use, visits):
    from voxtool.backends.cuda import scope

    made_current = []
    monkeypatch.setattr(scope.cudart, "setDevice", made_current.append)
    monkeypatch.setattr(scope, "_has_context", lambda gpu: in_use)
    scope.Scope(1).close()
    assert made_current == visits


@pytest.mark.real_gpu
def test_asking_whether_a_gpu_is_open_does_not_open_it():
    code = (
        "import cupy; from voxtool.backends.cuda.scope import _has_context as opened;"
        "cupy.cuda.runtime.getDevice(); assert not opened(0) and not opened(0);"
        "cupy.empty(1); assert opened(0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_hidden_module_is_missing_only_inside_the_block(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    with hiding({"colorsys"}), pytest.raises(ModuleNotFoundError):
        import_module("colorsys")
    assert import_module("colorsys")
