"""Looking cells up on a GPU."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from voxtool.backends.cuda.streams import Stream
from voxtool.core.geometry import Geometry
from voxtool.core.results import Array
from voxtool.ops.gather.cuda import take_rows
from voxtool.ops.nonzero.cuda import nonzero
from voxtool.ops.rulebook.cuda import index_level
from voxtool.ops.rulebook.cuda.search import Search, Side, cell_index
from voxtool.ops.rulebook.level import Level

_INT32 = np.dtype(np.int32)


@cache
def _same_cell(dims: int) -> Geometry:
    return Geometry.create(dims, 1).onto_cells()


def find_rows(stream: Stream, level: Level, cells: Array) -> Array:
    """int32 `[Q]`: the row of each C-contiguous int32 cell `[Q, 1 + D]`, or -1.

    The arrays are of whatever kind the stream takes. It waits only if the level has no index yet.
    """
    index_level(level, stream)
    count, index = cells.shape[0], cell_index(level)
    address, rows = stream.empty((count,), _INT32)
    wanted = Side(index, stream.address(cells), count, address)
    Search(_same_cell(len(level.shape)), wanted, Side(index, 0, 0)).enqueue(stream.handle)
    return rows


def kept_rows(keep: Array, arrays: Sequence[Array]) -> tuple[Array, list[Array]]:
    """The int64 places where `keep` is true, and those rows of each CuPy array. It waits for their number."""
    rows = nonzero(keep, False, None)[0].reshape(-1)
    return rows, [take_rows(array, rows) for array in arrays]
