"""Grouping rows that have equal keys, and reducing their features."""

from collections.abc import Sequence
from functools import cache
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.numbers import C_TYPES, PIECES, c_type, dtype_code, span_of
from voxtool.backends.cuda.numbers.divisor import divisor, divisors
from voxtool.backends.cuda.occupancy import UNBOUNDED, Bounded, Buffers
from voxtool.backends.cuda.rank_index import NODE_BYTES, plan_index
from voxtool.backends.cuda.streams import Stream, current_stream
from voxtool.backends.cuda.structs import read_struct
from voxtool.backends.reductions import REDUCTIONS, overflow
from voxtool.core.dtypes import DTYPE_NAMES, real_dtype
from voxtool.core.errors import LimitError
from voxtool.core.limits import MAX_ROWS
from voxtool.core.results import Array

GROUP = KernelSpec("backends/cuda/groups/groups.cu", "group_rows")
CELLS = KernelSpec("backends/cuda/groups/cells.cu", "list_cells")
_pack = read_struct("backends/cuda/groups/groups.cuh", "Groups").pack
_pack_keys = read_struct("backends/cuda/groups/keys.cuh", "RowKeys").pack
_THREADS, _ROWS_PER_BLOCK = 512, 1536
"""A small call is mostly barriers, which are quicker among fewer blocks."""
_WINDOW = 3 << 20
"""So many dealt rows stay in the L2 cache, beside all else that passes through it."""
CROWD = 256
"""As in groups.cuh."""
_MAX_COLUMNS = 9
_TALLY_BYTES = 128
_INT32 = np.dtype(np.int32)
_REDUCERS = [KernelSpec("backends/cuda/groups/reduce.cu", f"reduce_groups<{name}>") for name in C_TYPES]


@cache
def reduction_spec(dtype: np.dtype) -> KernelSpec:
    """The kernel that reduces such features."""
    return _REDUCERS[dtype_code(real_dtype(dtype))]


class Features(NamedTuple):
    """C-contiguous rows of `width` real numbers, whose type has the `dtype_code` `dtype`."""

    address: int
    width: int
    dtype: int
    split: int = MAX_ROWS
    """The rows from this one on are in a second array, at the address `rest`."""
    rest: int = 0


class Groups:
    """Rows grouped by key, in ascending key order. Only the first `max_rows` of each key are members.

    Making it plans and allocates for `rows` rows, whose keys are below `cells`. `reduce` needs `ordered`.
    After `clear`, a kernel of the caller's puts every key in `row_keys`, and may add to three u32 at
    `tallies`. `finish` follows. The memory is from `stream`, by default CuPy's current one. With `fixed`, it
    is from those buffers, the numbers of rows and of groups stay on the GPU, and `enqueue` replaces `finish`.
    """

    def __init__(
        self,
        rows: int,
        cells: int,
        max_rows: int | None = None,
        ordered: bool = False,
        fixed: tuple[Buffers, Bounded, Bounded] | None = None,
        stream: Stream | None = None,
    ) -> None:
        stream = fixed[0].stream if fixed else stream or current_stream()
        self.rows, self._cells, self.stream = rows, cells, stream
        self._index = index = plan_index(-(-cells // 32) or 1, rows, rows)
        most, sortable = min(rows, cells), 4 * rows if ordered or max_rows else 0

        # One allocation, laid out from offset 0: what must be zeroed, then 8-byte arrays, then 4-byte ones.
        nodes = runtime.GRID_STATE_BYTES + _TALLY_BYTES
        row_keys = nodes + NODE_BYTES * index.capacity
        order = row_keys + 8 * rows
        starts = order + (3 * sortable or 4 * most)
        crowded = starts + 4 * (most + 1)
        nbytes = crowded + 4 * (rows // CROWD)
        self._memory: Any
        base, self._memory = (fixed[0].scratch(nbytes), None) if fixed else stream.scratch(nbytes)
        self.zeroed = base, nodes + NODE_BYTES * index.top_size
        """The address and size of what `clear` clears."""
        self.tallies, self._row_keys = base + runtime.GRID_STATE_BYTES, base + row_keys
        self._packed_index = index.at(base + nodes, 0)
        self._slots, self._dealt = base + order + sortable, base + order + 2 * sortable
        self._inverse, self.inverse = self._per_row(fixed)
        self._row_groups: int
        self._row_groups, self.row_groups = self._per_row(fixed) if max_rows else (0, self.inverse)
        """`inverse`, with the group of each row beyond `max_rows`."""
        self.bounded_rows = fixed[1].packed if fixed else UNBOUNDED
        self.size = fixed[2].capacity if fixed else 0
        self._late: runtime.LateValues | None = None
        self.packed = _pack(
            row_keys=self._row_keys,
            starts=base + starts,
            order=sortable and base + order,
            any_row=base + order,
            crowded=base + crowded,
            max_rows=max_rows or MAX_ROWS,
            tallies=self.tallies,
            rows=self.bounded_rows,
            size=fixed[2].packed if fixed else UNBOUNDED,
        )

    def _per_row(self, fixed: tuple[Buffers, Bounded, Bounded] | None) -> tuple[int, Any]:
        """An address, and its array in fixed buffers. Otherwise its owner, until `finish` has time."""
        if fixed:
            return fixed[0].array((self.rows,), _INT32, padding=-1)
        return self.stream.reserve((self.rows,), _INT32)

    def row_keys(self, first: int = 0) -> bytes:
        """The `RowKeys` of the rows from `first` on."""
        return _pack_keys(keys=self._row_keys + 8 * first, index=self._packed_index)

    def clear(self, on: int) -> None:
        """Zero the tallies and the index."""
        runtime.fill(on, *self.zeroed)

    def enqueue(self, on: int, findings: int = 0) -> None:
        """Launch the grouping, which writes six int64 at the address `findings`, if there is one."""
        kernel = runtime.loaded(GROUP)
        blocks = max(self.rows, self._index.top_size // 3) // _ROWS_PER_BLOCK + 1
        work = kernel.pack(
            rows=self.rows,
            cells=self._cells,
            window=_WINDOW,
            inverse=self._inverse,
            row_groups=self._row_groups,
            slots=self._slots,
            dealt=self._dealt,
            findings=findings,
            state=self.zeroed[0],
            groups=self.packed,
            index=self._packed_index,
        )
        kernel.launch(min(blocks, kernel.cooperative_blocks(_THREADS)), _THREADS, on, work, True)

    def finish(self) -> list[int]:
        """`enqueue`, and wait for the number of groups, on which the outputs' sizes depend.

        Returns the caller's tallies. The kernel is still placing the rows, while the host allocates.
        """
        mailbox, on = runtime.mailbox(), self.stream.handle
        mailbox.expect()
        self._late = runtime.LateValues(mailbox, 6, on)
        self.enqueue(on, mailbox.address)
        self.inverse = self.stream.array((self.rows,), _INT32, self.inverse)
        self.row_groups = (
            self.stream.array((self.rows,), _INT32, self.row_groups) if self._row_groups else self.inverse
        )
        self.size, *tallies = mailbox.receive(4, on)
        if self.size > self.rows:
            raise LimitError(
                f"{self.rows:,} rows are too many to index in a grid of {self._cells:,} cells.",
                "Split the input.",
            )
        return tallies

    @property
    def members(self) -> int:
        """After `finish`, the number of rows that are in a group."""
        assert self._late
        return self._late.receive()[4]

    @property
    def _crowded(self) -> int:
        """The number of crowded groups; in fixed buffers, the most that there can be."""
        return self._late.receive()[5] if self._late else self.rows // CROWD

    def cells(self, extents: Sequence[int]) -> tuple[Array, Array]:
        """Each group's coordinates in a row-major grid, and its number of members."""
        stream, size = self.stream, self.size
        (first, coords), (second, counts) = (
            stream.empty((size, len(extents)), _INT32),
            stream.empty((size,), _INT32),
        )
        if size:
            self.enqueue_cells(stream.handle, extents, first, second)
        return coords, counts

    def enqueue_cells(self, on: int, extents: Sequence[int], coords: int, counts: int) -> None:
        """The launch of `cells`, given the addresses. That of the counts may be 0."""
        kernel = runtime.loaded(CELLS)
        job = kernel.pack(
            size=self.size,
            columns=len(extents),
            coords=coords,
            counts=counts,
            groups=self.packed,
            extents=divisors(tuple(extents), _MAX_COLUMNS),
        )
        kernel.for_each(self.size, on, job)

    def reduce(self, features: Array, reduce: str, dtype: np.dtype) -> Array:
        """Each group's features, reduced in row order."""
        if features.dtype.kind != "c" and dtype.kind == "c":
            return self.reduce(features, reduce, real_dtype(dtype)).astype(dtype)
        output = runtime.empty((self.size, *features.shape[1:]), dtype)
        if not output.size:
            return output
        features = runtime.contiguous(features)
        may_overflow = dtype.kind in "iu" and (reduce == "sum" or dtype != features.dtype)
        first_overflow = runtime.filled(1, _INT32, 0xFF) if may_overflow else None
        if reduce == "majority":
            self._elect(features, output, None, first_overflow)
        else:
            flag = 0 if first_overflow is None else first_overflow.data.ptr
            self.enqueue_reduction(self.stream.handle, features, reduce, output, flag)
        if first_overflow is not None and (row := int(first_overflow.get()[0])) >= 0:
            raise overflow(reduce, dtype, row)
        return output

    def enqueue_reduction(self, on: int, features: Array, reduce: str, output: Array, overflow: int) -> None:
        """The launch of `reduce`. The first group that does not fit its type goes to `overflow`."""
        width = prod(features.shape[1:]) * (2 if features.dtype.kind == "c" else 1)
        rows = Features(features.data.ptr, width, dtype_code(real_dtype(features.dtype)))
        self.enqueue_reduction_at(
            on, rows, reduce, output.data.ptr, dtype_code(real_dtype(output.dtype)), overflow
        )

    def enqueue_reduction_at(
        self, on: int, features: Features, reduce: str, output: int, dtype: int, overflow: int = 0
    ) -> None:
        """The same on addresses. `dtype` is the output's code."""
        address, width, own_dtype, split, rest = features
        kernel = runtime.loaded(_REDUCERS[own_dtype])
        span = span_of(DTYPE_NAMES[dtype], width, address | rest | output) if dtype == own_dtype else 1
        job = kernel.pack(
            features=address,
            rest=rest,
            split=split,
            size=self.size,
            crowded=(crowded := self._crowded),
            reduction=REDUCTIONS.index(reduce),
            dtype=dtype,
            output=output,
            overflow=overflow,
            width=divisor(width),
            pieces=divisor(width // span),
            groups=self.packed,
        )
        kernel.for_each(32 * crowded * width + self.size * (width // span), on, job)

    def vote(self, labels: Array, ignored: int | None) -> Array:
        """Each group's most frequent label, the smallest on a tie. `ignored` wins only alone."""
        winners = runtime.empty(self.size, labels.dtype)
        if self.size:
            self._elect(runtime.contiguous(labels), winners, ignored, None)
        return winners

    def _elect(self, values: Array, output: Array, ignored: int | None, first_overflow: Array | None) -> None:
        width = output.size // self.size
        ordinal = -1 if ignored is None else ignored + (values.dtype != np.uint64) * 2**63
        tallies, _owner = self.stream.scratch(16 * self.rows) if self._crowded else (0, None)
        kernel = runtime.kernel("backends/cuda/groups/majority.cu", f"majority<{c_type(values.dtype)}>")
        vote = kernel.pack(
            values=values.data.ptr,
            size=self.size,
            crowded=self._crowded,
            ignoring=0 <= ordinal < 2**64,
            ignored=ordinal % 2**64,
            dtype=dtype_code(output.dtype),
            output=output.data.ptr,
            overflow=0 if first_overflow is None else first_overflow.data.ptr,
            tallies=tallies,
            width=divisor(width),
            groups=self.packed,
        )
        kernel.launch(self._crowded + runtime.blocks_for(output.size, 256), 256, self.stream.handle, vote)

    def padded(self, table: Array, slots: int) -> Array:
        """`[groups, slots, C]`: each group's rows of `table` in their order, and then zeros."""
        table, row_bytes = runtime.contiguous(table), table.shape[1] * table.itemsize
        padded, piece = (
            runtime.empty((self.size, slots, table.shape[1]), table.dtype),
            gcd(16, row_bytes, table.data.ptr),
        )
        job = {"table": table, "padded": padded, "count": padded.nbytes // piece, "groups": self.packed}
        job |= {"width": divisor(row_bytes // piece), "slots": divisor(slots)}
        runtime.for_each(
            "backends/cuda/groups/padding.cu", f"pad_groups<{PIECES[piece]}>", job["count"], **job
        )
        return padded
