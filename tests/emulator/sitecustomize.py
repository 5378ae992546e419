"""Claims a driver in every process that has this folder on its path, so that commands use the emulator too."""

import ctypes
from types import SimpleNamespace

_open_library = ctypes.CDLL


def _get_version(reference):
    reference._obj.value = 13000
    return 0


class _Library(_open_library):
    def __new__(cls, name, *args, **options):
        if name == "libcuda.so.1":
            return SimpleNamespace(cuDriverGetVersion=_get_version)
        return super().__new__(cls)


ctypes.CDLL = _Library
