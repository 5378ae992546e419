"""Voxels in the order of their first points, on the GPU: three launches, with one wait before the last."""

from math import prod

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.groups import Groups
from voxtool.backends.cuda.numbers.divisor import divisor, divisors
from voxtool.backends.cuda.streams import Stream, current_stream
from voxtool.core.limits import MAX_DIMS
from voxtool.core.results import Array
from voxtool.ops.voxelize.cuda import enqueue_keys_at
from voxtool.ops.voxelize.lattice import Lattice

_KERNEL = KernelSpec("ops/voxelize/first_seen/kernels.cu", "list_first_seen")
_THREADS = 512
_FLOAT32, _INT32, _INT64 = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.int64)


def voxels(
    points: Array, positions: Array, lattice: Lattice, max_voxels: int, max_points: int
) -> tuple[Array, ...]:
    """The fields of `FirstSeen`."""
    points, positions = runtime.contiguous(points), runtime.contiguous(positions)
    return voxels_on(current_stream(), points, positions, positions.dtype, lattice, max_voxels, max_points)


def voxels_on(
    stream: Stream,
    points: Array,
    positions: Array,
    dtype: np.dtype,
    lattice: Lattice,
    max_voxels: int,
    max_points: int,
) -> tuple[Array, ...]:
    """The same in the arrays of any stream. They are C-contiguous, and `dtype` is that of `positions`."""
    (rows, width), on = points.shape, stream.handle
    groups = Groups(rows, prod(lattice.shape), None, True, stream=stream)
    groups.clear(on)
    enqueue_keys_at(
        on, groups, (stream.address(positions), positions.shape[1], dtype), 0, 1, rows or 1, lattice
    )
    groups.finish()

    size = min(groups.size, max_voxels)
    (padded, cells, counts, point_voxels), results = zip(
        stream.empty((size, max_points, width), _FLOAT32),
        stream.empty((size, lattice.dims), _INT32),
        stream.empty((size,), _INT32),
        stream.empty((rows,), _INT64),
        strict=True,
    )
    if not rows:
        return results
    kernel, (scratch, _owner) = runtime.loaded(_KERNEL), stream.scratch(4 * (groups.size + size + 1))
    job = kernel.pack(
        points=stream.address(points),
        row_groups=stream.address(groups.inverse),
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
        extents=divisors(lattice.shape, MAX_DIMS),
    )
    blocks = runtime.blocks_for(max(rows, size * max_points), _THREADS)
    kernel.launch(min(blocks, kernel.cooperative_blocks(_THREADS)), _THREADS, on, job, True)
    return results
