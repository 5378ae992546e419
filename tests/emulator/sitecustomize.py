"""Claims a driver in every process with this folder on its path, so that commands use the emulator too."""

import ctypes


def _get_version(reference):
    reference._obj.value = 13000
    return 0


def _open(self, name, *args, _real=ctypes.CDLL.__init__, **options):
    if name == "libcuda.so.1":
        self.cuDriverGetVersion = _get_version
        self.cuInit = lambda _flags: 100  # No device: the emulator has no context to open.
    else:
        _real(self, name, *args, **options)


ctypes.CDLL.__init__ = _open
