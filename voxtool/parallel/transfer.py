"""Passing objects between processes, with their arrays in reused shared memory instead of in the pickle."""

import io
import mmap
import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from voxtool.backends.device import Later
from voxtool.core.results import Array
from voxtool.host.memory import check_host_memory

_ALIGNMENT = 256
_SMALLEST = 1 << 20
LARGEST_KEPT = 256 << 20
"""Memory that has grown past this shrinks again for the next small object."""
_PLACEHOLDER = pickle.PickleBuffer(bytearray(1))

Download = Callable[[Sequence[tuple[Array, int]], np.ndarray], None]
"""Starts copying a GPU's arrays, each to its offset in the bytes given."""


class Parcel(NamedTuple):
    """What the receiver needs besides the memory."""

    pickled: bytes
    size: int


class Packed(NamedTuple):
    """A pickle, and the arrays that must still be copied to their offsets."""

    pickled: bytes
    arrays: list[tuple[Array, int]]
    size: int


@dataclass(frozen=True)
class Joined:
    """Host arrays of one type and width, which arrive end to end. Sending them is then their only copy."""

    parts: Sequence[np.ndarray]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.concatenate(self.parts, dtype=dtype)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5, buffer_callback=lambda buffer: buffer is not _PLACEHOLDER)
        self.arrays: list[tuple[Array, int]] = []
        self.late: list[Later] = []
        self.size = 0

    def reducer_override(self, value: Any) -> Any:
        """Pickle a host or GPU array as a host array at an offset in the buffer that `loads` is given."""
        if type(value) is Later:
            self.late.append(value)
            return Later, (None,)
        if isinstance(value, Joined):
            parts, shape = value.parts, (sum(map(len, value.parts)), *value.parts[0].shape[1:])
        elif hasattr(type(value), "__dlpack_device__") and not value.dtype.hasobject:
            parts, shape = [value], value.shape
        else:
            return NotImplemented
        offset = self.size
        for part in parts:
            self.arrays.append((part, self.size))
            self.size += part.nbytes
        self.size += -self.size % _ALIGNMENT
        return np.ndarray, (shape, parts[0].dtype, _PLACEHOLDER, offset)


def pack(value: Any) -> Packed:
    """Pickle all but the arrays' contents. An array that appears twice stays one array."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    pickler.dump([(part, part.value) for part in pickler.late])
    return Packed(file.getvalue(), pickler.arrays, pickler.size)


class SharedMemory:
    """Memory that one process fills and another reads, in turns. It has no name, so it cannot leak."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = _anonymous_file() if descriptor is None else descriptor
        self.bytes = np.empty(0, np.uint8)

    def size_for(self, needed: int) -> int:
        """The present size if it suits `needed` bytes, else one with room to spare."""
        size = len(self.bytes)
        if size and needed <= size <= max(2 * needed, LARGEST_KEPT):
            return size
        return (needed + min(needed // 2, LARGEST_KEPT)) // _SMALLEST * _SMALLEST + _SMALLEST

    def resize(self, size: int) -> None:
        """Change the size. Only the sender may, or the receiver before the first use."""
        if size != len(self.bytes):
            check_host_memory(size - len(self.bytes), "Passing the arrays between processes")
            os.ftruncate(self.descriptor, size)
            self.map(size)

    def fill(self, packed: Packed, download: Download | None = None) -> Parcel:
        """Copy the arrays in, those on a GPU with `download`."""
        self.resize(self.size_for(packed.size))
        on_gpu = []
        for array, offset in packed.arrays:
            if download is None or isinstance(array, np.ndarray):
                np.ndarray(array.shape, array.dtype, self.bytes, offset)[...] = array
            else:
                on_gpu.append((array, offset))
        if download:
            download(on_gpu, self.bytes)
        return Parcel(packed.pickled, len(self.bytes))

    def unpack(self, parcel: Parcel) -> Any:
        """The object, whose arrays are views that last until the next `fill`."""
        if parcel.size != len(self.bytes):
            self.map(parcel.size)
        unpickler = pickle.Unpickler(io.BytesIO(parcel.pickled), buffers=repeat(self.bytes))
        whole = unpickler.load()
        for part, value in unpickler.load():
            part.value = value
        return whole

    def close(self) -> None:
        """Let go of the memory, which lasts as long as any view of it."""
        os.close(self.descriptor)
        self.bytes = np.empty(0, np.uint8)

    def map(self, size: int) -> None:
        """See the memory at the size that the sender gave it."""
        # Pages that are made all at once are three times as quick to pin.
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        self.bytes = np.frombuffer(mmap.mmap(self.descriptor, size, flags), np.uint8)


def _anonymous_file() -> int:
    # Unlike POSIX shared memory, this is not limited by a container's small /dev/shm.
    if hasattr(os, "memfd_create"):
        return os.memfd_create("voxtool")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
