"""Grouping rows that have equal keys, and reducing their features."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod

import numpy as np
from cupy.cuda import runtime as cudart

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.divisor import divisor
from voxtool.backends.cuda.numbers import c_type, dtype_code
from voxtool.backends.cuda.rank_index import NODE_BYTES, plan_index
from voxtool.backends.reductions import REDUCTIONS, overflow
from voxtool.core.dtypes import real_dtype
from voxtool.core.errors import LimitError
from voxtool.core.limits import MAX_ROWS
from voxtool.core.results import Array

_GROUPING_THREADS = 512
_THREADS = 256
_CROWD = 256
_FLAGS_OFFSET = 4
_INT32 = np.dtype(np.int32)


class Groups:
    """Rows grouped by key, in ascending key order. Building it waits for the GPU once."""

    def __init__(
        self,
        rows: int,
        cells: int,
        write_keys: Callable[[int, int], None],
        max_rows: int | None = None,
        ordered: bool = False,
    ) -> None:
        """Group `rows` rows, whose keys are below `cells`. Only the first `max_rows` of each key are members.

        `write_keys(keys, tallies)` launches a kernel that fills the u64 array at the address `keys`. It may
        add to three zeroed u32 at `tallies`, which come back in `self.tallies`. `reduce` needs `ordered`.
        """
        depth, top, capacity = plan_index(max(-(-cells // 32), 1), rows, rows)
        most = min(rows, cells)
        sortable = 4 * rows if ordered or max_rows else 0
        sizes = (
            NODE_BYTES * capacity,
            8 * rows,
            8 * most,
            4 * most + 4,
            4 * (rows // _CROWD),
            *(sortable,) * 3,
        )
        *offsets, nbytes = accumulate((size + 127 & -128 for size in sizes), initial=runtime.GRID_STATE_BYTES)
        self._memory = runtime.empty(nbytes, np.uint8)
        state = self._memory.data.ptr
        nodes, row_keys, keys, starts, crowded, slots, dealt, order = (state + offset for offset in offsets)

        self.inverse = runtime.empty(rows, _INT32)
        self.view = (keys, starts, order if sortable else 0, crowded, max_rows or MAX_ROWS)
        """The fields of `Groups` in groups.cuh."""

        stream, mailbox = runtime.stream(), runtime.mailbox()
        cudart.memsetAsync(state, 0, runtime.GRID_STATE_BYTES + NODE_BYTES * top, stream)
        write_keys(row_keys, state + _FLAGS_OFFSET)
        kernel = runtime.kernel("backends/cuda/groups.cu", "group_rows")
        blocks = min(max(rows, top // 8) // _GROUPING_THREADS + 1, kernel.resident_blocks(_GROUPING_THREADS))
        work = (row_keys, rows, self.inverse.data.ptr, slots, dealt, mailbox.address, state)
        kernel.launch(
            blocks, _GROUPING_THREADS, stream, (*work, *self.view, nodes, 0, depth, top, capacity), True
        )
        runtime.wait()  # The outputs' sizes depend on the number of groups.
        *self.tallies, self.members, self._crowded, self.size = mailbox.values[:6]
        if self.size > rows:
            raise LimitError(
                f"{rows:,} rows are too many to index in a grid of {cells:,} cells.\nSplit the input."
            )

    def cells(self, extents: Sequence[int]) -> tuple[Array, Array]:
        """Each group's coordinates in a row-major grid, and its number of members."""
        coords, counts = runtime.empty((self.size, len(extents)), _INT32), runtime.empty(self.size, _INT32)
        if self.size:
            slots = [self.size, len(extents), coords.data.ptr, counts.data.ptr, *self.view]
            for extent in extents:
                slots += divisor(extent)
            blocks = runtime.blocks_for(self.size, _THREADS)
            kernel = runtime.kernel("backends/cuda/cells.cu", "list_cells")
            kernel.launch(blocks, _THREADS, runtime.stream(), slots)
        return coords, counts

    def reduce(self, features: Array, reduce: str, dtype: np.dtype) -> Array:
        """Each group's features, reduced in row order."""
        parts = 2 if features.dtype.kind == "c" else 1
        if parts == 1 and dtype.kind == "c":
            return self.reduce(features, reduce, real_dtype(dtype)).astype(dtype)
        output = runtime.empty((self.size, *features.shape[1:]), dtype)
        if not output.size:
            return output
        features, width = runtime.contiguous(features), parts * prod(features.shape[1:])
        may_overflow = dtype.kind in "iu" and (reduce == "sum" or dtype != features.dtype)
        first_overflow = runtime.filled(1, _INT32, 0xFF) if may_overflow else None

        kernel = runtime.kernel(
            "backends/cuda/reduce.cu", f"reduce_groups<{c_type(real_dtype(features.dtype))}>"
        )
        blocks = runtime.blocks_for((32 * self._crowded + self.size) * width, _THREADS)
        source = (features.data.ptr, self.size, self._crowded, REDUCTIONS.index(reduce))
        target = (
            dtype_code(real_dtype(dtype)),
            output.data.ptr,
            0 if first_overflow is None else first_overflow.data.ptr,
        )
        kernel.launch(blocks, _THREADS, runtime.stream(), (*source, *target, *divisor(width), *self.view))
        if first_overflow is not None and (row := int(first_overflow.get()[0])) >= 0:
            raise overflow(reduce, dtype, row)
        return output
