"""Launches rows.cu."""

import numpy as np

from voxtool.backends.cpu import keys
from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers import c_type
from voxtool.backends.cuda.structs import read_struct
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_EXTENT
from voxtool.core.results import Array

SOURCE = "backends/cuda/rows.cu"
_THREADS = 256
_INT32 = np.dtype(np.int32)


def strided_rows(array: Array) -> bytes:
    """The `StridedRows` of an array with two axes."""
    (rows, columns), (down, across) = array.shape, array.strides
    pack = read_struct(SOURCE, "StridedRows").pack
    return pack(first=array.data.ptr, rows=rows, columns=columns, row_stride=down, column_stride=across)


def narrow(coords: Array) -> Array:
    """Integer rows as C-contiguous int32, aligned for whole-row loads: `coords` itself if it is that."""
    columns = coords.shape[1]
    packed = coords.strides == (4 * columns, 4)
    if packed and coords.dtype == _INT32 and not (columns == 4 and coords.data.ptr % 16):
        return coords
    rows = runtime.empty(coords.shape, _INT32)
    runtime.for_each(
        SOURCE, f"narrow<{c_type(coords.dtype)}>", rows.size, source=strided_rows(coords), target=rows
    )
    return rows


def infer_extents(rows: Array, given: Array) -> Shape:
    """Each column's maximum + 1, for `rows = narrow(given)`."""
    columns = rows.shape[1]
    if not rows.size:
        return (0,) * columns
    maxima = runtime.filled(columns, _INT32)
    blocks = columns * min(runtime.blocks_for(len(rows), 8 * _THREADS), 256)
    kernel = runtime.kernel(SOURCE, "column_maxima")
    kernel(blocks, _THREADS, values=rows, columns=columns, count=rows.size, maxima=maxima)
    largest = maxima.get().tolist()
    if MAX_EXTENT in largest:  # Saturated: the error should quote the true size.
        return keys.infer_extents(given.get())
    return tuple(value + 1 for value in largest)
