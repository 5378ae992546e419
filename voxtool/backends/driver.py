"""The NVIDIA driver. This needs neither NumPy nor CuPy, so a command can open a GPU while it imports them."""

import ctypes
import re
import sys
from functools import cache
from importlib.util import find_spec

from voxtool.host.threads import Threads

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@cache
def driver_version() -> tuple[int, int] | None:
    """The newest CUDA version that the NVIDIA driver supports, or None without a driver."""
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) or not version.value:
        return None
    return version.value // 1000, version.value % 1000 // 10


def may_have_gpu() -> bool:
    """Whether the driver and CuPy are installed."""
    return bool(driver_version() and find_spec("cupy"))


def gpu_named(name: str) -> int | None:
    """The number in `cuda` or `cuda:N`; None for any other name."""
    return int(match[1] or 0) if (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)) else None


@cache
def open_in_background(index: int) -> bool:
    """Have the driver open a GPU while this thread goes on. Returns `may_have_gpu()`."""
    if possible := may_have_gpu():
        Threads(1).submit(_make_context, index)
    return possible


def _make_context(index: int) -> None:
    """CuPy will find this context ready, or will meet the same failure and explain it."""
    driver, device, context = ctypes.CDLL(_LIBRARY), ctypes.c_int(), ctypes.c_void_p()
    if not (driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), index)):
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
