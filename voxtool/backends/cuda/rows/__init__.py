"""Launches rows.cu."""

from functools import cache

import numpy as np

from voxtool.backends.cpu import keys
from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.numbers import c_type
from voxtool.backends.cuda.occupancy import UNBOUNDED
from voxtool.backends.cuda.structs import read_struct
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_EXTENT
from voxtool.core.results import Array

SOURCE = "backends/cuda/rows/rows.cu"
_pack = read_struct("backends/cuda/rows/rows.cuh", "StridedRows").pack
_THREADS = 256
_INT32 = np.dtype(np.int32)


def strided_rows(array: Array) -> bytes:
    """The `StridedRows` of an array with two axes."""
    return rows_at(array.data.ptr, array.shape, array.strides)


def rows_at(address: int, shape: Shape, strides: Shape) -> bytes:
    """The same from its parts. Strides count bytes."""
    return _pack(
        first=address, rows=shape[0], columns=shape[1], row_stride=strides[0], column_stride=strides[1]
    )


@cache
def narrowing_spec(dtype: np.dtype) -> KernelSpec:
    """The kernel that `enqueue_narrowing` needs."""
    return KernelSpec(SOURCE, f"narrow<{c_type(dtype)}>")


def enqueue_narrowing(
    on: int, source: bytes, dtype: np.dtype, size: int, target: int, rows: bytes = UNBOUNDED
) -> None:
    """Copy `StridedRows` into the `size` int32 at `target`, whose rows may be `Bounded`."""
    kernel = runtime.loaded(narrowing_spec(dtype))
    kernel.for_each(size, on, kernel.pack(source=source, target=target, rows=rows))


def narrow(coords: Array) -> Array:
    """Integer rows as C-contiguous int32, aligned for whole-row loads: `coords` itself if it is that."""
    columns = coords.shape[1]
    packed = coords.strides == (4 * columns, 4)
    if packed and coords.dtype == _INT32 and not (columns == 4 and coords.data.ptr % 16):
        return coords
    rows = runtime.empty(coords.shape, _INT32)
    if rows.size:
        enqueue_narrowing(runtime.stream(), strided_rows(coords), coords.dtype, rows.size, rows.data.ptr)
    return rows


def infer_extents(rows: Array, given: Array) -> Shape:
    """Each column's maximum + 1, for `rows = narrow(given)`."""
    columns = rows.shape[1]
    if not rows.size:
        return (0,) * columns
    maxima = runtime.filled(columns, _INT32)
    blocks = columns * min(runtime.blocks_for(len(rows), 8 * _THREADS), 256)
    kernel = runtime.kernel(SOURCE, "column_maxima")
    job = kernel.pack(values=rows.data.ptr, columns=columns, count=rows.size, maxima=maxima.data.ptr)
    kernel.launch(blocks, _THREADS, runtime.stream(), job)
    largest = maxima.get().tolist()
    if MAX_EXTENT in largest:  # Saturated: the error should quote the true size.
        return keys.infer_extents(given.get())
    return tuple(value + 1 for value in largest)
