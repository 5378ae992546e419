"""Coalesce on the GPU."""

from math import prod

from voxtool.backends.cuda import rows as cuda_rows
from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.groups import Groups
from voxtool.backends.cuda.numbers import c_type
from voxtool.core.geometry import Shape
from voxtool.core.results import Array

_THREADS = 256


def infer_extents(coords: Array) -> Shape:
    """Each column's maximum + 1, or 0 without rows."""
    return cuda_rows.infer_extents(cuda_rows.narrow(coords), coords)


def group_rows(coords: Array, extents: Shape, ordered: bool) -> Groups:
    """The equal rows, grouped. Rows outside the grid are in no group."""
    rows, columns = coords.shape

    def write_keys(keys: int, _tallies: int) -> None:
        if rows:
            kernel = runtime.kernel("ops/coalesce/kernels.cu", f"row_keys<{c_type(coords.dtype)}>")
            slots = (coords.data.ptr, *coords.strides, rows, columns, keys, *extents)
            kernel.launch(runtime.blocks_for(rows, _THREADS), _THREADS, runtime.stream(), slots)

    return Groups(rows, prod(extents), write_keys, ordered=ordered)
