"""Copies to host memory that run beside the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import cupy
import numpy as np
from cupy.cuda import runtime as cudart

from voxtool.backends.cuda import runtime


class Copier:
    """A stream for downloads, and the host memory that has been page-locked for them."""

    def __init__(self) -> None:
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._pinned: set[int] = set()

    def pin(self, memory: np.ndarray) -> None:
        """Page-lock memory that someone else allocated. Where the system refuses, copies are just slower."""
        with suppress(cudart.CUDARuntimeError):
            cudart.hostRegister(memory.ctypes.data, memory.nbytes, 0)
            self._pinned.add(memory.ctypes.data)

    def unpin(self, memory: np.ndarray) -> None:
        """Undo `pin`, which must happen before the memory is freed."""
        if (address := memory.ctypes.data) in self._pinned:
            self._pinned.remove(address)
            with suppress(cudart.CUDARuntimeError):
                cudart.hostUnregister(address)

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Downloads started inside see all earlier work. Keep their arrays alive until `wait` returns."""
        runtime.wait()
        with self._stream:
            yield

    def wait(self) -> None:
        """Block until every download has arrived."""
        self._stream.synchronize()
