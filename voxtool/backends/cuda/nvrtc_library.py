"""Making CuPy load the NVRTC of the CUDA that it was built for."""

import ctypes
from importlib.util import find_spec
from pathlib import Path


def _has_cupy_for_cuda_12() -> bool:
    from importlib.metadata import distributions  # It is slow to import.

    return any(distributions(name="cupy-cuda12x"))


def load_own_nvrtc() -> None:
    """Call this before CuPy is imported, since some of its versions choose their NVRTC then.

    CuPy takes an NVRTC that is already loaded, or else the newest that is installed. torch installs that of
    CUDA 13, whose kernels a CUDA 12 driver cannot run. So we load the `cuda12` extra's first.
    """
    spec = find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or ()
    libraries = [path for root in roots for path in Path(root).glob("cuda_nvrtc/lib/libnvrtc.so.12")]
    if libraries and _has_cupy_for_cuda_12():
        for path in (*libraries[0].parent.glob("libnvrtc-builtins.so.12*"), libraries[0]):
            ctypes.CDLL(str(path))
        # Other versions choose on first use, which must come before torch can load its own.
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
