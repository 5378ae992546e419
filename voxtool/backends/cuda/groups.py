"""Grouping rows that have equal keys, and reducing their features."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from cupy.cuda import runtime as cudart

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.divisor import divisors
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
_TALLY_BYTES = 128
_BYTE, _INT32 = np.dtype(np.uint8), np.dtype(np.int32)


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
        depth, top, capacity = plan_index(-(-cells // 32) or 1, rows, rows)
        most, sortable = min(rows, cells), 4 * rows if ordered or max_rows else 0

        # One allocation, laid out from offset 0: what must be zeroed, then 8-byte arrays, then 4-byte ones.
        tallies = runtime.GRID_STATE_BYTES
        nodes = tallies + _TALLY_BYTES
        row_keys = nodes + NODE_BYTES * capacity
        keys = row_keys + 8 * rows
        order = keys + 8 * most
        slots, dealt, starts = order + sortable, order + 2 * sortable, order + 3 * sortable
        crowded = starts + 4 * (most + 1)
        self._memory = runtime.empty(crowded + 4 * (rows // _CROWD), _BYTE)
        base, stream = self._memory.data.ptr, runtime.stream()
        cudart.memsetAsync(base, 0, nodes + NODE_BYTES * top, stream)
        write_keys(base + row_keys, base + tallies)

        self.inverse = runtime.empty(rows, _INT32)
        self.view = (
            base + keys,
            base + starts,
            sortable and base + order,
            base + crowded,
            max_rows or MAX_ROWS,
        )
        """The fields of `Groups` in groups.cuh."""
        kernel, mailbox = runtime.kernel("backends/cuda/groups.cu", "group_rows"), runtime.mailbox()
        blocks = min(max(rows, top // 8) // _GROUPING_THREADS + 1, kernel.resident_blocks(_GROUPING_THREADS))
        arrays = (base + row_keys, rows, self.inverse.data.ptr, base + slots, base + dealt, base + tallies)
        work = (*arrays, mailbox.address, base, *self.view, base + nodes, 0, depth, top, capacity)
        mailbox.expect()
        kernel.launch(blocks, _GROUPING_THREADS, stream, work, cooperative=True)
        # The outputs' sizes depend on the number of groups.
        *self.tallies, self.members, self._crowded, self.size = mailbox.receive(6, stream)
        if self.size > rows:
            raise LimitError(
                f"{rows:,} rows are too many to index in a grid of {cells:,} cells.\nSplit the input."
            )

    def cells(self, extents: Sequence[int]) -> tuple[Array, Array]:
        """Each group's coordinates in a row-major grid, and its number of members."""
        coords, counts = runtime.empty((self.size, len(extents)), _INT32), runtime.empty(self.size, _INT32)
        if self.size:
            slots = (
                self.size,
                len(extents),
                coords.data.ptr,
                counts.data.ptr,
                *self.view,
                *divisors(*extents),
            )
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
        kernel.launch(blocks, _THREADS, runtime.stream(), (*source, *target, *divisors(width), *self.view))
        if first_overflow is not None and (row := int(first_overflow.get()[0])) >= 0:
            raise overflow(reduce, dtype, row)
        return output
