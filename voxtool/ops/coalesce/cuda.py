"""Coalesce on the GPU."""

from functools import cache
from math import prod

import numpy as np

from voxtool.backends.cuda import rows as cuda_rows, runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.groups import Groups
from voxtool.backends.cuda.numbers import c_type
from voxtool.core.geometry import Shape
from voxtool.core.results import Array


def infer_extents(coords: Array) -> Shape:
    """Each column's maximum + 1, or 0 without rows."""
    return cuda_rows.infer_extents(cuda_rows.narrow(coords), coords)


@cache
def _keys_spec(dtype: np.dtype) -> KernelSpec:
    return KernelSpec("ops/coalesce/kernels.cu", f"row_keys<{c_type(dtype)}>")


def enqueue_keys(
    groups: Groups, first: int, count: int, rows: bytes, dtype: np.dtype, extents: Shape
) -> None:
    """Give `groups` the keys of `count` `StridedRows`, as those of its rows from `first` on."""
    kernel = runtime.loaded(_keys_spec(dtype))
    job = kernel.pack(coords=rows, keys=groups.row_keys(first), extents=extents)
    kernel.for_each(count, groups.stream.handle, job)


def group_rows(coords: Array, extents: Shape, ordered: bool) -> Groups:
    """The equal rows, grouped. Rows outside the grid are in no group."""
    groups = Groups(len(coords), prod(extents), ordered=ordered)
    groups.clear(groups.stream.handle)
    enqueue_keys(groups, 0, groups.rows, cuda_rows.strided_rows(coords), coords.dtype, extents)
    groups.finish()
    return groups
