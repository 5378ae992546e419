"""The memory of a card that is not here. A plan takes it from a `Stream`, as it would a real GPU's."""

import mmap
from bisect import bisect_right, insort
from dataclasses import dataclass
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from voxtool.backends.cuda.runtime import AbsentGpu
from voxtool.backends.cuda.schedule import Schedule
from voxtool.backends.cuda.streams import SideStream, Stream
from voxtool.core.dtypes import parse_dtype
from voxtool.core.geometry import Shape
from voxtool.core.results import Array


@dataclass(eq=False)
class Allocation:
    """What becomes one buffer in the C."""

    address: int
    nbytes: int
    pages: mmap.mmap
    contents: bytes | None = None


class _Array(np.ndarray):
    """A view of an allocation, which gives its address as CuPy's arrays do."""

    @property
    def data(self) -> Any:
        return SimpleNamespace(ptr=self.ctypes.data)


class _AbsentSide(SideStream):
    def __init__(self) -> None:
        self.handle = 0

    def new_event(self) -> object:
        return object()


class AbsentStream(Stream):
    """What is enqueued on it, such as filling buffers and packing weights, is noted in `setup`.

    Its memory is read-only pages of the host. They cost nothing, and give each buffer addresses of its own.
    """

    def __init__(self, gpu: AbsentGpu) -> None:
        self.setup = Schedule()
        super().__init__(gpu, self.setup.lanes[0])
        self._allocations: list[Allocation] = []

    def locate(self, address: int) -> tuple[Allocation, int]:
        """The allocation that an address lies in or just past, and the offset there."""
        found = self._allocations[bisect_right(self._allocations, address, key=_address) - 1]
        if not 0 <= (offset := address - found.address) <= found.nbytes:
            raise ValueError("A launch has a pointer to memory that is not its plan's.")
        return found, offset

    def scratch(self, nbytes: int) -> tuple[int, Allocation]:
        pages = mmap.mmap(-1, nbytes + 1, mmap.MAP_PRIVATE, mmap.PROT_READ)
        allocation = Allocation(np.frombuffer(pages, np.uint8).ctypes.data, nbytes, pages)
        insort(self._allocations, allocation, key=_address)
        return allocation.address, allocation

    def reserve(self, shape: Shape, dtype: np.dtype) -> tuple[int, Allocation]:
        return self.scratch(prod(shape) * dtype.itemsize)

    def array(self, shape: Shape, dtype: np.dtype, owner: Allocation) -> Array:
        return _Array(shape, dtype, owner.pages)

    def typed(self, owner: Allocation, shape: Shape, dtype: str) -> Array:
        return self.array(shape, parse_dtype(dtype), owner)

    def upload(self, array: np.ndarray) -> tuple[int, Allocation]:
        address, allocation = self.scratch(array.nbytes)
        allocation.contents = array.tobytes()
        return address, allocation

    def pinned(self, nbytes: int) -> np.ndarray:
        return np.zeros(nbytes, np.uint8)

    def side(self, urgent: bool = False) -> SideStream:
        return _AbsentSide()

    def wait(self) -> None:
        pass


def _address(allocation: Allocation) -> int:
    return allocation.address
