"""Launches rows.cu."""

import numpy as np

from voxtool.backends.cpu import keys
from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers import c_type
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_EXTENT
from voxtool.core.results import Array

SOURCE = "backends/cuda/rows.cu"
_THREADS = 256
_INT32 = np.dtype(np.int32)


def narrow(coords: Array) -> Array:
    """Integer rows as C-contiguous int32, aligned for whole-row loads: `coords` itself if it is that."""
    columns = coords.shape[1]
    packed = coords.strides == (4 * columns, 4)
    if packed and coords.dtype == _INT32 and not (columns == 4 and coords.data.ptr % 16):
        return coords
    rows = runtime.empty(coords.shape, _INT32)
    name = f"narrow<{c_type(coords.dtype)}>"
    runtime.for_each(SOURCE, name, rows.size, coords.data.ptr, *coords.strides, columns, rows.size, rows)
    return rows


def infer_extents(rows: Array, given: Array) -> Shape:
    """Each column's maximum + 1, for `rows = narrow(given)`."""
    columns = rows.shape[1]
    if not rows.size:
        return (0,) * columns
    maxima = runtime.filled(columns, _INT32)
    blocks = columns * min(runtime.blocks_for(len(rows), 8 * _THREADS), 256)
    runtime.kernel(SOURCE, "column_maxima")(blocks, _THREADS, rows, columns, rows.size, maxima)
    largest = maxima.get().tolist()
    if MAX_EXTENT in largest:  # Saturated: the error should quote the true size.
        return keys.infer_extents(given.get())
    return tuple(value + 1 for value in largest)
