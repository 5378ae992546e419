"""Making CuPy load the NVRTC of the CUDA that it was built for."""

import ctypes
from importlib.util import find_spec
from pathlib import Path


def load_own_nvrtc() -> None:
    """Call this after importing CuPy, and before it compiles anything.

    CuPy takes an NVRTC that is already loaded, or else the newest that is installed. torch installs that of
    CUDA 13, whose kernels a CUDA 12 driver cannot run. So we load the `cuda12` extra's first.
    """
    wheels = spec.submodule_search_locations or () if (spec := find_spec("nvidia")) else ()
    library = next(
        (path for root in wheels for path in Path(root).glob("cuda_nvrtc/lib/libnvrtc.so.12")), None
    )
    if library is None:
        return
    from cupy.cuda import driver, nvrtc

    if driver.get_build_version() // 1000 == 12:
        for path in (*library.parent.glob("libnvrtc-builtins.so.12*"), library):
            ctypes.CDLL(str(path))
        nvrtc.getVersion()  # CuPy chooses now, before a later import of torch can load the other.
