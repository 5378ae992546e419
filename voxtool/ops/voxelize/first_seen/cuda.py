"""Voxels in the order of their first points, on the GPU: three launches, with one wait before the last."""

from math import prod

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.groups import Groups
from voxtool.backends.cuda.numbers.divisor import divisor
from voxtool.backends.cuda.streams import current_stream
from voxtool.core.geometry import Shape
from voxtool.core.results import Array
from voxtool.ops.voxelize.cuda import enqueue_keys
from voxtool.ops.voxelize.first_seen import Allocator
from voxtool.ops.voxelize.lattice import Lattice

_KERNEL = KernelSpec("ops/voxelize/first_seen/kernels.cu", "list_first_seen")
_THREADS = 512


def _allocate(shape: Shape, dtype: str) -> tuple[int, Array]:
    return current_stream().empty(shape, np.dtype(dtype))


def voxels(
    points: Array,
    positions: Array,
    lattice: Lattice,
    max_voxels: int,
    max_points: int,
    allocate: Allocator | None,
) -> tuple[Array, ...]:
    """The fields of `FirstSeen`."""
    points, positions = runtime.contiguous(points), runtime.contiguous(positions)
    (rows, width), stream, allocate = points.shape, current_stream(), allocate or _allocate
    groups = Groups(rows, prod(lattice.shape), None, True)
    groups.clear(stream.handle)
    enqueue_keys(stream.handle, groups, positions, 0, 1, max(rows, 1), lattice)
    groups.finish()

    size = min(groups.size, max_voxels)
    (padded, cells, counts, point_voxels), results = zip(
        allocate((size, max_points, width), "float32"),
        allocate((size, lattice.dims), "int32"),
        allocate((size,), "int32"),
        allocate((rows,), "int64"),
        strict=True,
    )
    if not rows:
        return results
    kernel, (scratch, _owner) = runtime.loaded(_KERNEL), stream.scratch(4 * (groups.size + size + 1))
    job = kernel.pack(
        points=points.data.ptr,
        row_groups=groups.inverse.data.ptr,
        rows=rows,
        size=size,
        dims=lattice.dims,
        arrivals=scratch,
        voxel_groups=scratch + 4 * groups.size,
        padded=padded,
        cells=cells,
        counts=counts,
        point_voxels=point_voxels,
        state=stream.grid_state,
        groups=groups.packed,
        width=divisor(width),
        slots=divisor(max_points),
        extents=list(map(divisor, lattice.shape)),
    )
    blocks = runtime.blocks_for(max(rows, size * max_points), _THREADS)
    kernel.launch(min(blocks, kernel.cooperative_blocks(_THREADS)), _THREADS, stream.handle, job, True)
    return results
