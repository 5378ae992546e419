"""triu_indices in NumPy."""

from functools import cache

import numpy as np

from voxtool.host.memory import check_host_memory
from voxtool.ops.triu_indices.triangle import Triangle

_CHUNK = 1 << 17
"""Pairs per step: the temporaries stay in the cache."""
_LONG_ROW = 1024
"""Rows of this many pairs are quicker to write one by one, with no temporaries."""


@cache
def _steps() -> np.ndarray:
    return np.arange(_CHUNK)


def _fill(indices: np.ndarray, triangle: Triangle, start: int) -> None:
    count = indices.shape[1]
    (top, left), (bottom, right) = triangle.locate(start), triangle.locate(start + count - 1)
    rows = np.arange(top, bottom + 1)
    firsts = np.maximum(rows + max(triangle.offset, -triangle.rows), 0)
    firsts[0] = left
    lengths = triangle.cols - firsts
    lengths[-1] = right + 1 - firsts[-1]
    begins = lengths.cumsum() - lengths
    if count < _LONG_ROW * len(rows):
        indices[0] = rows.repeat(lengths)
        np.add((firsts - begins).repeat(lengths), _steps()[:count], out=indices[1], casting="unsafe")
        return
    steps = np.arange(lengths.max(), dtype=indices.dtype)
    for row, first, begin, length in np.column_stack([rows, firsts, begins, lengths]).tolist():
        indices[0, begin : begin + length] = row
        np.add(steps[:length], first, out=indices[1, begin : begin + length])


def list_pairs(triangle: Triangle, start: int, stop: int, dtype: np.dtype) -> np.ndarray:
    """The pairs numbered from `start` to before `stop`."""
    count = stop - start
    check_host_memory(
        2 * count * dtype.itemsize,
        f"A list of {count:,} pairs",
        lambda option: f"Select fewer with {option('start')} and {option('stop')}.",
    )
    indices = np.empty((2, count), dtype)
    for done in range(0, count, _CHUNK):
        _fill(indices[:, done : done + _CHUNK], triangle, start + done)
    return indices
