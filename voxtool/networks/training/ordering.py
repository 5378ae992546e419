"""Launches ordering.cu, which describes the order.

Layers gather far quicker from sorted rows than from shuffled ones, and rulebooks need distinct cells. So a
training plan works in this order throughout, and its caller permutes whatever goes in or comes out.
"""

from math import prod

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.groups import GROUP, Groups
from voxtool.backends.cuda.occupancy import Buffers, Count, open_call
from voxtool.backends.cuda.schedule import Schedule
from voxtool.backends.cuda.structs import read_struct
from voxtool.ops.conv.cuda.plans import TableView
from voxtool.ops.conv.tiles import ELEMENTS
from voxtool.ops.rulebook.cuda.fixed import FixedLevel

SOURCE = "networks/training/ordering.cu"
_THREADS = 256


def _spec(name: str, dtype: str = "float32") -> KernelSpec:
    return KernelSpec(SOURCE, name, f"#define Element {ELEMENTS[dtype]}")


class RowOrder:
    """Fills `cells`, the input level, with a frame's distinct cells.

    Without `takes_repeats`, a repeat is an overflow. With it, each takes up two rows of the capacity.
    """

    SLOTS = 3
    """The rows of the buffers' status that it needs."""

    def __init__(self, buffers: Buffers, cells: FixedLevel, takes_repeats: bool) -> None:
        capacity = cells.rows.capacity
        self._buffers, self._cells, self.takes_repeats = buffers, cells.rows, takes_repeats
        self.rows, self.with_sums = buffers.bounded(capacity), buffers.bounded(capacity)
        """The frame's rows, and those of a gradient after `enqueue_sums`."""
        repeats = buffers.bounded(capacity if takes_repeats else 0)
        groups = Groups(capacity, prod(cells.extents), None, True, (buffers, self.rows, cells.rows))
        self.row_at = buffers.scratch(4 * capacity, 0)
        """The address of an int32 for each place: the caller's row there."""
        self.place_of = buffers.scratch(4 * capacity, 0)
        """The same for the place of each of the caller's rows."""
        self._order = read_struct(SOURCE, "Order").pack(
            groups=groups.packed, cell_of=buffers.scratch(4 * capacity, 0)
        )
        names = "write_keys", "arrange_rows", "estimate_pairs"
        self._keying, self._arranging, self._estimating, _ = runtime.kernels([*map(_spec, names), GROUP])
        self._arguments = self._keying.arguments.given(
            order=self._order,
            true_extents=cells.true_extents,
            largest_extents=cells.extents,
            row_keys=groups.row_keys(),
            row_cells=buffers.stream.address(groups.inverse),
            row_at=self.row_at,
            place_of=self.place_of,
            coords=cells.buffer.address,
            repeats=repeats.packed,
            with_sums=self.with_sums.packed,
        )
        self._zeroed, self._grouping = groups.zeroed, Schedule()
        groups.enqueue(self._grouping.lanes[0])

    def enqueue(self, on: int, rows: bytes, count: int) -> None:
        """Begin a call: check and order so many int32 `StridedRows`, at least 1 and at most the capacity."""
        arguments = self._arguments(source=rows)
        open_call(on, self.rows, count, Count(), self._zeroed)
        self._keying.for_each(count, on, arguments)
        self._grouping.run(on)
        self._arranging.for_each(count, on, arguments)

    def extended(self, on: int, table: TableView, offsets: int, mirrored: bool) -> TableView:
        """The forward table of a layer whose outputs are the rows, from that of the cells."""
        result = table.address if mirrored else self._buffers.scratch(4 * offsets * table.stride)
        return self._restated(on, "extend_table", table, result, offsets, mirrored, self._cells.count)

    def reading_sums(self, on: int, table: TableView, offsets: int, mirrored: bool) -> TableView:
        """The same for the table of its input gradient."""
        result = self._buffers.scratch(4 * offsets * table.stride)
        filled = self._cells.count if table.row_count == self.rows.count else table.row_count
        return self._restated(on, "read_sums", table, result, offsets, mirrored, filled)

    def _restated(
        self, on: int, name: str, table: TableView, result: int, offsets: int, mirrored: bool, filled: int
    ) -> TableView:
        kernel = runtime.loaded(_spec(name))
        arguments = kernel.pack(
            order=self._order,
            table=table.address,
            result=result,
            columns=table.row_count,
            filled=filled,
            width=table.stride,
            offsets=offsets,
            centre=offsets // 2 if mirrored else -1,
        )
        blocks = min(runtime.blocks_for(table.outputs, _THREADS), kernel.resident_blocks(_THREADS))
        kernel.launch(blocks, _THREADS, on, arguments)
        return table._replace(address=result)

    def enqueue_sums(self, on: int, gradient: int, pitch: int, channels: int, dtype: str) -> None:
        """Append to a gradient's rows the sum of each cell that has several."""
        kernel = runtime.loaded(_spec("sum_repeats", dtype))
        arguments = kernel.pack(order=self._order, gradient=gradient, pitch=pitch, channels=channels)
        kernel.launch(kernel.resident_blocks(_THREADS), _THREADS, on, arguments)

    def counter(self, on: int, table: TableView, offsets: int) -> int:
        """The address of int32 `[offsets]`: about how many pairs each offset of an unsorted table has."""
        counter = self._buffers.scratch(4 * offsets, 0)
        arguments = self._estimating.pack(
            table=table.address, row_count=table.row_count, counter=counter, width=table.stride
        )
        self._estimating.launch(offsets, 1024, on, arguments)
        return counter
