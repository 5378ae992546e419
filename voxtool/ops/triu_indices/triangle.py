"""The pairs of an upper triangle, counted and located in Python's exact integers."""

from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from voxtool.core.arguments import whole_number
from voxtool.core.dtypes import parse_dtype
from voxtool.core.errors import LimitError, OptionError
from voxtool.core.limits import MAX_CELLS


class Triangle(NamedTuple):
    """The cells with `column - row >= offset`: some full rows, then rows that each start one column later."""

    rows: int
    cols: int
    offset: int

    @classmethod
    def create(cls, rows: int, cols: int | None = None, offset: int = 0) -> "Triangle":
        """Check the arguments. `cols` defaults to `rows`."""
        rows = whole_number("rows", rows, 0)
        cols = rows if cols is None else whole_number("cols", cols, 0)
        if max(rows, cols) > MAX_CELLS:
            raise LimitError(
                f"A side of {max(rows, cols):,} exceeds the limit of 2**63 - 1.", "Use a smaller matrix."
            )
        return cls(rows, cols, whole_number("offset", offset))

    @property
    def full_rows(self) -> int:
        """The number of rows before the first that the diagonal crosses."""
        return min(max(-self.offset, 0), self.rows)

    def first_column(self, row: int) -> int:
        """Where `row` starts."""
        return min(max(row + self.offset, 0), self.cols)

    def pairs_before(self, row: int) -> int:
        """The number of pairs in the rows before `row`."""
        full, width = min(row, self.full_rows), self.cols - self.first_column(self.full_rows)
        sloping = min(row - full, width)
        return full * self.cols + sloping * (2 * width + 1 - sloping) // 2

    @property
    def size(self) -> int:
        """The number of pairs."""
        return self.pairs_before(self.rows)

    def locate(self, pair: int) -> tuple[int, int]:
        """The row and column of pair number `pair`, which must exist."""
        if (beyond := pair - self.full_rows * self.cols) < 0:
            return divmod(pair, self.cols)
        # Counted back from the tip of the whole triangle, rows have 1, 2, 3... pairs.
        width = self.cols - self.first_column(self.full_rows)
        from_tip = width * (width + 1) // 2 - 1 - beyond
        row = self.full_rows + width - 1 - (isqrt(8 * from_tip + 1) - 1) // 2
        return row, self.first_column(row) + pair - self.pairs_before(row)

    def select(self, start: int = 0, stop: int | None = None) -> tuple[int, int]:
        """A checked range of pair numbers. `stop` is clipped to the size."""
        start, size = whole_number("start", start, 0), self.size
        if start > size:
            raise OptionError(
                f"start is {start:,}, but there are {size:,} pairs.",
                lambda option: f"Use a smaller {option('start')}.",
            )
        return start, size if stop is None else min(whole_number("stop", stop, start), size)

    def index_dtype(self, name: Any) -> np.dtype:
        """int64 or int32, if it holds every index."""
        dtype = parse_dtype(name)
        if dtype not in (np.int32, np.int64):
            raise OptionError(f"Indices are int64 or int32, not {dtype}.", "Use one of those.")
        if self.size and (largest := max(self.locate(self.size - 1))) >> 8 * dtype.itemsize - 1:
            raise OptionError(f"The index {largest:,} does not fit in {dtype}.", "Use int64.")
        return dtype
