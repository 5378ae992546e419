"""Buffers of a fixed capacity, whose counts stay on the GPU. See occupancy.cuh."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.streams import Stream
from voxtool.backends.cuda.structs import read_struct
from voxtool.core.geometry import Shape
from voxtool.core.padding import Occupancy
from voxtool.core.results import Array

OPEN = KernelSpec("backends/cuda/occupancy/occupancy.cu", "open_call")
_pack = read_struct(OPEN.path, "Bounded").pack
UNBOUNDED = _pack(occupancy=0, overflow=0, capacity=0)
"""The `Bounded` of rows whose number the host knows."""
_ROW_BYTES = 4 * len(Occupancy._fields)


@dataclass(frozen=True)
class Bounded:
    """Up to `capacity` rows."""

    capacity: int
    slot: int
    """Their row of `Buffers.status`."""
    count: int
    """The address of their number, an int32."""
    packed: bytes


class Count(NamedTuple):
    """An integer of 4 or 8 bytes on the GPU. The default is none."""

    address: int = 0
    nbytes: int = 4


class Buffers:
    """Memory from a stream's allocator, for up to `slots` sets of rows.

    Each row of the int32 `status` is an `Occupancy`, but the first, which starts with the overflow flag.
    """

    def __init__(self, stream: Stream, slots: int) -> None:
        self.stream, self.nbytes, self._slots = stream, 0, iter(range(1, slots + 1))
        self._held: list[Any] = []
        self._fills: list[tuple[int, int, int]] = []
        self.overflow, self.status = self.array((1 + slots, len(Occupancy._fields)), "int32", 0)
        self.grid_state = self.scratch(runtime.GRID_STATE_BYTES, 0)

    def bounded(self, capacity: int) -> Bounded:
        """A new set of rows."""
        slot = next(self._slots)
        address = self.overflow + _ROW_BYTES * slot
        return Bounded(
            capacity, slot, address, _pack(occupancy=address, overflow=self.overflow, capacity=capacity)
        )

    def _keep(self, address: int, owner: Any, nbytes: int, padding: int | None) -> None:
        self._held.append(owner)
        self.nbytes += nbytes
        if padding is not None:
            self._fills.append((address, nbytes, padding & 0xFF))
            self.stream.fill(*self._fills[-1])

    def array(self, shape: Shape, dtype: Any, padding: int) -> tuple[int, Array]:
        """A new array that is all `padding`, 0 or -1, after its address."""
        address, array = self.stream.empty(shape, np.dtype(dtype))
        self._keep(address, array, prod(shape) * np.dtype(dtype).itemsize, padding)
        return address, array

    def scratch(self, nbytes: int, padding: int | None = None) -> int:
        """The address of new memory."""
        address, owner = self.stream.scratch(nbytes)
        self._keep(address, owner, nbytes, padding)
        return address

    def reset(self, stream: Stream) -> None:
        """Empty everything, as is needed after a call that was only partly enqueued."""
        for fill in self._fills:
            stream.fill(*fill)


def open_call(
    on: int,
    bounded: Bounded,
    rows: int,
    count: Count,
    zeroed: tuple[int, int] = (0, 0),
    voxels: bytes = UNBOUNDED,
) -> None:
    """Begin a call on `rows` rows, or the first `count` of them.

    `zeroed` is (address, bytes) to clear, and `voxels` another `Bounded` that takes those rows.
    """
    kernel, pieces = runtime.loaded(OPEN), runtime.blocks_for(zeroed[1], 16)
    job = kernel.pack(
        input=bounded.packed,
        voxels=voxels,
        rows=rows,
        count=count.address,
        count_bytes=count.nbytes,
        zeroed=zeroed[0],
        zeroed_pieces=pieces,
    )
    kernel.launch(pieces // 1024 + 1, 256, on, job)
