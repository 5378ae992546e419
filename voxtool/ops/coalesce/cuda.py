"""Coalesce on the GPU."""

from math import prod

from voxtool.backends.cuda import rows as cuda_rows, runtime
from voxtool.backends.cuda.groups import Groups
from voxtool.backends.cuda.numbers import c_type
from voxtool.core.geometry import Shape
from voxtool.core.results import Array


def infer_extents(coords: Array) -> Shape:
    """Each column's maximum + 1, or 0 without rows."""
    return cuda_rows.infer_extents(cuda_rows.narrow(coords), coords)


def group_rows(coords: Array, extents: Shape, ordered: bool) -> Groups:
    """The equal rows, grouped. Rows outside the grid are in no group."""
    groups = Groups(len(coords), prod(extents), ordered=ordered)
    groups.clear(on := runtime.stream())
    kernel = runtime.kernel("ops/coalesce/kernels.cu", f"row_keys<{c_type(coords.dtype)}>")
    kernel.for_each(
        len(coords),
        on,
        kernel.pack(coords=cuda_rows.strided_rows(coords), keys=groups.row_keys, extents=extents),
    )
    groups.finish()
    return groups
