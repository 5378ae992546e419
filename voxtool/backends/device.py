"""Choosing the CPU or a GPU, and saying why."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np

from voxtool.backends.arrays import on_device
from voxtool.backends.driver import driver_version, gpu_named, may_have_gpu, open_in_background
from voxtool.core.errors import DeviceError, OptionError, VoxtoolError, or_use_cpu
from voxtool.core.extras import hiding, install_hint
from voxtool.core.results import Array
from voxtool.host.memory import no_garbage_search

_hidden_from_cupy: set[str] = set()


@dataclass(frozen=True)
class Device:
    """Where work runs."""

    gpu: int | None
    """The CUDA device number, or None for the CPU."""
    model: str = ""
    reason: str = ""
    """Why this device was chosen, as a short phrase."""

    @property
    def name(self) -> str:
        """`cpu` or `cuda:N`."""
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    def current(self) -> on_device:
        """Make this the thread's GPU, if it is one. Running out of memory inside raises `LimitError`."""
        return on_device(self.gpu)

    def put(self, array: np.ndarray) -> Array:
        """A host array on this device, so that the operations run here."""
        if self.gpu is None:
            return array
        from voxtool.backends.cuda import runtime

        with self.current():
            return runtime.upload(array)


def cuda_hint() -> str:
    """Which extra suits this machine's driver."""
    version = driver_version()
    return install_hint("cuda12" if version and version[0] < 13 else "cuda13")


def nvrtc_too_new(nvrtc: tuple[int, int], driver: tuple[int, int]) -> DeviceError | None:
    """The error for a compiler whose kernels this driver cannot run."""
    if nvrtc[0] <= driver[0]:
        return None
    return DeviceError(
        f"NVRTC {nvrtc[0]} is loaded, but the driver supports only CUDA {driver[0]}.",
        f"{cuda_hint()} If you use torch, install its build for CUDA {driver[0]} too.",
    )


def forgo_bfloat16() -> None:
    """Promise that this process will put no bfloat16 on a GPU.

    CuPy imports `ml_dtypes` for that type wherever it is installed, which can take longer than CuPy itself.
    """
    _hidden_from_cupy.add("ml_dtypes")


@cache
def usable_gpu(index: int) -> str:
    """The model name of GPU `index`. If it is unusable, `DeviceError` gives cause and remedy."""
    # CuPy is slow to import, and without a driver it blames an old one, so ask the driver first.
    if (version := driver_version()) is None:
        raise DeviceError(
            "No NVIDIA driver was found.",
            or_use_cpu("Install the driver (in Docker, pass --gpus all)"),
        )
    if version[0] < 12:
        raise DeviceError(
            f"The NVIDIA driver supports only CUDA {version[0]}.", "Update it to CUDA 12 or later."
        )
    if find_spec("cupy") is None:
        raise DeviceError("CuPy is not installed.", cuda_hint())
    try:
        with no_garbage_search(), hiding(_hidden_from_cupy):
            from voxtool.backends.cuda.probe import nvrtc_version, probe

        model = probe(index)
        if mismatch := nvrtc_too_new(nvrtc_version(), version):
            raise mismatch
        return model
    except VoxtoolError:
        raise
    except Exception as error:
        cause = next((line for line in str(error).splitlines() if line.strip("= ")), type(error).__name__)
        raise DeviceError(f"CuPy cannot use the GPU: {cause}", cuda_hint()) from error


def gpu_count() -> int:
    """How many GPUs are visible; 0 unless the first is usable."""
    if choose_device("auto").gpu is None:
        return 0
    from voxtool.backends.cuda.probe import device_count

    return device_count()


def _gpu_number(name: str) -> int:
    if (number := 0 if name == "auto" else gpu_named(name)) is None:
        raise OptionError(f"Unknown device {name!r}.", "Use auto, cpu, cuda or cuda:N.")
    return number


def choose_device(name: str = "auto") -> Device:
    """The device for `auto`, `cpu`, `cuda` or `cuda:N`. Only `auto` falls back to the CPU."""
    if name == "cpu":
        return Device(None, reason="as asked")
    if name == "auto":
        try:
            return Device(0, usable_gpu(0), "a GPU is usable")
        except DeviceError as error:
            return Device(None, reason=error.cause.removesuffix("."))
    return Device(index := _gpu_number(name), usable_gpu(index), "as asked")


def may_be_gpu(device: Device | str) -> bool:
    """Whether a device is a GPU, or its name looks like giving one, without the time it takes to open it."""
    if isinstance(device, Device):
        return device.gpu is not None
    return device != "cpu" and may_have_gpu()


def start_opening(name: str) -> None:
    """Have the driver open the GPU that `choose_device(name)` will want, while this thread goes on."""
    if name != "cpu" and not open_in_background(index := _gpu_number(name)) and name != "auto":
        usable_gpu(index)


Call = Callable[..., Any]
"""Runs `function(*arguments, device)`, perhaps elsewhere. Its arrays last only until the next call."""


class Later:
    """A part of a call's result that waits for the GPU. Whoever sends the result asks for it last."""

    def __init__(self, finish: Callable[[], Any]) -> None:
        self._finish = finish

    @cached_property
    def value(self) -> Any:
        """What `finish` gives."""
        return self._finish()


def is_gpu(device: Device) -> bool:
    """For a `Call`. A worker knows the answer without asking its parent."""
    return device.gpu is not None


def calling(device: Device) -> Call:
    """The `Call` that runs here."""
    return lambda function, *arguments: function(*arguments, device)
