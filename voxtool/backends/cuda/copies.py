"""Copies to host memory that run beside the kernels."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from cupy.cuda import runtime as cudart

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.streams import SideStream
from voxtool.core.results import Array


class Copier:
    """A stream for downloads, and the host memory that has been page-locked for them."""

    def __init__(self) -> None:
        self._stream = SideStream()
        self._sources: list[Array] = []
        """Kept alive while they are read."""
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

    def start(self, arrays: Sequence[tuple[Array, int]], memory: np.ndarray) -> None:
        """Copy each array to its offset in the bytes `memory`, after the current stream's work so far."""
        self._sources = sources = [runtime.contiguous(array) for array, _ in arrays]
        self._stream.follow(runtime.stream())
        base, on = memory.ctypes.data, self._stream.handle
        for source, (_, offset) in zip(sources, arrays, strict=True):
            if offset + (nbytes := source.nbytes) > len(memory):
                raise ValueError("A download does not fit its memory.")
            if nbytes:
                cudart.memcpyAsync(base + offset, source.data.ptr, nbytes, cudart.memcpyDeviceToHost, on)

    def wait(self) -> None:
        """Block until the arrays have arrived. This must come between two `start`s."""
        try:
            cudart.streamSynchronize(self._stream.handle)
        finally:
            self._sources = []
