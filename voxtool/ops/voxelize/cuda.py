"""Voxelize on the GPU."""

from math import prod

import numpy as np

from voxtool.backends.cuda import rows as cuda_rows
from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.groups import Groups
from voxtool.backends.cuda.numbers import c_type
from voxtool.core.results import Array
from voxtool.ops.voxelize.lattice import Lattice
from voxtool.ops.voxelize.options import VoxelOptions

SOURCE = "ops/voxelize/kernels.cu"
_BOUNDS_THREADS = 512 * 256
_REALS = {"float32": "float", "float64": "double"}


def count_frames(batch: Array) -> int:
    """The largest frame number + 1, or 0 without points."""
    return cuda_rows.infer_extents(cuda_rows.narrow(batch[:, None]), batch[:, None])[0]


def finite_bounds(points: Array) -> np.ndarray | None:
    """The float64 `[2, 3]` minima and maxima of the finite points, or None if there are none."""
    bounds = runtime.filled((2, 3), np.int64)
    threads = min(len(points), _BOUNDS_THREADS)
    runtime.for_each(
        SOURCE,
        f"finite_bounds<{c_type(points.dtype)}>",
        threads,
        runtime.contiguous(points),
        *points.shape,
        bounds,
    )
    ordinals = bounds.get()
    if not ordinals.any():
        return None
    bits = np.where(ordinals < 0, ordinals & 2**63 - 1, ~ordinals)
    return bits.view(np.float64) * [[-1], [1]]


def _first_voxels(
    voxels: Groups, frames: int, frame_cells: int, options: VoxelOptions, ordered: bool
) -> Groups:
    """The first `max_voxels` voxels seen in each frame."""
    rows = len(voxels.inverse)

    def write_arrivals(keys: int, _tallies: int) -> None:
        runtime.for_each(
            SOURCE, "arrival_keys", voxels.size, voxels.size, rows, frame_cells, keys, *voxels.view
        )

    arrivals = Groups(voxels.size, frames * rows, write_arrivals).inverse

    def write_early(keys: int, _tallies: int) -> None:
        runtime.for_each(
            SOURCE,
            "early_keys",
            rows,
            voxels.inverse,
            rows,
            arrivals,
            options.max_voxels,
            frame_cells,
            keys,
            *voxels.view,
        )

    return Groups(rows, frames * frame_cells, write_early, options.max_points, ordered)


def group_points(
    points: Array,
    batch: Array | None,
    frames: int,
    frame_rows: int,
    lattice: Lattice,
    options: VoxelOptions,
    ordered: bool,
) -> tuple[Groups, int, int, int]:
    """The points by voxel, and how many are not finite, out of range, and in a frame that does not exist."""
    points, frame_cells = runtime.contiguous(points), prod(lattice.shape)
    if batch is not None:
        batch = cuda_rows.narrow(batch[:, None])

    def write_keys(keys: int, tallies: int) -> None:
        name = f"point_keys<{c_type(points.dtype)}, {_REALS[lattice.precision]}>"
        axes = (field for axis in zip(*lattice[1:], strict=True) for field in axis)
        runtime.for_each(
            SOURCE, name, len(points), points, *points.shape, batch, frames, frame_rows, keys, tallies, *axes
        )

    cap = options.max_voxels
    groups = Groups(
        len(points), frames * frame_cells, write_keys, options.max_points, ordered or cap is not None
    )
    not_finite, out_of_range, strays = groups.tallies
    if cap is not None and groups.size > cap:
        groups = _first_voxels(groups, frames, frame_cells, options, ordered)
    return groups, not_finite, out_of_range, strays
