"""Nonzero in NumPy."""

import numpy as np

from voxtool.host.memory import check_host_memory
from voxtool.ops.nonzero.bits import significant_bits

_CHUNK = 1 << 17
"""Cells per step: the temporaries stay in the cache."""


def _flags(cells: np.ndarray) -> np.ndarray:
    if cells.dtype == bool:
        return cells
    words = cells.view(f"u{min(cells.itemsize, 8)}")
    if cells.itemsize == 16:
        words = words[::2] | words[1::2]
    return words & significant_bits(cells.dtype) != 0


def nonzero(array: np.ndarray, values: bool, count: int | None) -> tuple[np.ndarray, np.ndarray | None]:
    """The coordinates, and the cells if `values`."""
    if not array.flags.c_contiguous:
        check_host_memory(array.nbytes, "A contiguous copy of the array")
    flat, starts = array.ravel(), range(0, array.size, _CHUNK)
    if count is None:
        count = sum(int(np.count_nonzero(_flags(flat[start : start + _CHUNK]))) for start in starts)
    check_host_memory(count * (8 * array.ndim + values * array.itemsize), f"A list of {count:,} cells")
    coords = np.empty((count, array.ndim), np.int64)
    cells = np.zeros(count, array.dtype) if values else None

    done = 0
    for start in starts:
        if done == count:
            break
        found = np.flatnonzero(_flags(flat[start : start + _CHUNK]))[: count - done] + start
        rows = slice(done, done := done + len(found))
        if cells is not None:
            cells[rows] = flat[found]
        for axis in reversed(range(array.ndim)):
            quotient = found // array.shape[axis]
            coords[rows, axis] = found - quotient * array.shape[axis]
            found = quotient
    coords[done:] = -1
    return coords, cells
