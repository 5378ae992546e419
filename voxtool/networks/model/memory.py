"""The memory of a plan: addresses are chosen while it is written, and stay the same on every run."""

from typing import Any
from weakref import finalize

import numpy as np

from voxtool.backends.cuda.occupancy import Buffers
from voxtool.backends.cuda.streams import Stream


class Lease:
    """The right to a block of memory, which serves later launches once nothing refers to this."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner


class PlanningStream(Stream):
    """Stands in for a stream while launches are noted on `lane`. Weights are packed at once, and only once.

    All launches that use its `scratch` must go on that one lane, so that they take turns.
    """

    def __init__(self, buffers: Buffers, lane: int) -> None:
        super().__init__(buffers.stream.gpu, lane)
        self._buffers, self.packing_handle, self.grid_state = (
            buffers,
            buffers.stream.handle,
            buffers.grid_state,
        )
        self._free: list[tuple[int, int, Any]] = []
        self.blocks: list[Any] = []
        """The owners of all its memory."""

    def scratch(self, nbytes: int) -> tuple[int, Lease]:
        fitting = [number for number, (size, _, _) in enumerate(self._free) if size >= nbytes]
        if fitting:
            block = self._free.pop(min(fitting, key=lambda number: self._free[number][0]))
        else:
            block = nbytes, *self._buffers.stream.scratch(nbytes)
            self.blocks.append(block[2])
        finalize(lease := Lease(block[2]), self._free.append, block).atexit = False
        return block[1], lease

    def packing_scratch(self, nbytes: int) -> tuple[int, None]:
        return self._buffers.scratch(nbytes), None

    def upload(self, array: np.ndarray) -> tuple[int, Any]:
        return self._buffers.stream.upload(array)
