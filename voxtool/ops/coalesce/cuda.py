"""Coalesce on the GPU."""

from math import prod

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.groups import Groups
from voxtool.backends.cuda.numbers import c_type
from voxtool.core.geometry import Shape
from voxtool.core.results import Array
from voxtool.ops.rulebook import cuda_arrays

_THREADS = 256


def infer_extents(coords: Array) -> Shape:
    """Each column's maximum + 1, or 0 without rows."""
    return cuda_arrays.infer_extents(cuda_arrays.narrow(coords), coords)


def group_rows(coords: Array, extents: Shape, ordered: bool) -> Groups:
    """The equal rows, grouped. Rows outside the grid are in no group."""

    def write_keys(keys: int, _tallies: int) -> None:
        kernel = runtime.kernel("ops/coalesce/kernels.cu", f"row_keys<{c_type(coords.dtype)}>")
        strides = (stride // coords.itemsize for stride in coords.strides)
        kernel(
            runtime.blocks_for(len(coords), _THREADS),
            _THREADS,
            coords.data.ptr,
            *strides,
            *coords.shape,
            keys,
            *extents,
        )

    return Groups(len(coords), prod(extents), write_keys, ordered=ordered)
