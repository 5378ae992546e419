"""Voxelize in NumPy."""

from math import prod

import numpy as np

from voxtool.backends.cpu.groups import Groups
from voxtool.backends.cpu.keys import sort_keys
from voxtool.host.memory import check_host_memory
from voxtool.ops.voxelize.lattice import Lattice
from voxtool.ops.voxelize.options import VoxelOptions


def count_frames(batch: np.ndarray) -> int:
    """The largest frame number + 1, or 0 without points."""
    return int(batch.max(initial=0)) + 1 if len(batch) else 0


def _finite(points: np.ndarray) -> np.ndarray:
    check_host_memory(80 * len(points), f"Voxelizing {len(points):,} points")
    return np.isfinite(points[:, 0]) & np.isfinite(points[:, 1]) & np.isfinite(points[:, 2])


def finite_bounds(points: np.ndarray) -> np.ndarray | None:
    """The float64 `[2, 3]` minima and maxima of the finite points, or None if there are none."""
    finite = _finite(points)
    if not finite.any():
        return None
    columns = (points[:, axis][finite] for axis in range(3))
    return np.array([(column.min(), column.max()) for column in columns]).astype(np.float64).T


def _point_keys(points: np.ndarray, frames: np.ndarray, lattice: Lattice) -> tuple[np.ndarray, np.ndarray]:
    """Each point's key, and whether it lies in the lattice. Other points' keys mean nothing."""
    keys, inside = frames.astype(np.int64), np.ones(len(points), bool)
    for column, low, size, first, extent in zip(*lattice[1:], strict=True):
        position = points[:, column]
        if position.dtype.kind in "iu":  # One route for 64-bit integers, so that both devices round alike.
            position = position.astype(np.float64)
        position = position.astype(lattice.precision)
        position -= low
        position /= size
        cells = np.floor(position, out=position).astype(np.float64, copy=False)
        cells -= first
        inside &= (cells >= 0) & (cells < extent)
        keys *= extent
        keys += cells.astype(np.int64)
    return keys, inside


def _drop_late_voxels(keys: np.ndarray, voxels: Groups, frame_cells: int, max_voxels: int) -> None:
    """Drop the points of all but the first `max_voxels` voxels seen in each frame."""
    frames = voxels.keys // frame_cells
    _, arrivals = sort_keys(frames * len(keys) + voxels.first_rows)
    late = np.ones(voxels.size + 1, bool)  # The spare entry keeps out the points that are in no voxel.
    late[arrivals[:max_voxels]] = False
    late[arrivals[max_voxels:]] = frames[max_voxels:] == frames[:-max_voxels]
    keys[late[voxels.inverse]] = -1


def group_points(
    points: np.ndarray,
    batch: np.ndarray | None,
    frames: int,
    frame_rows: int,
    lattice: Lattice,
    options: VoxelOptions,
    ordered: bool,
) -> tuple[Groups, int, int, int]:
    """The points by voxel, and how many are not finite, out of range, and in a frame that does not exist."""
    finite = _finite(points)
    if batch is None:
        batch = np.arange(len(points)) // max(frame_rows, 1)
    with np.errstate(all="ignore"):
        keys, inside = _point_keys(points, batch, lattice)
    stray = (batch < 0) | (batch >= frames)
    keys[stray | ~inside] = -1
    groups = Groups(keys, options.max_points)
    if options.max_voxels is not None and groups.size > options.max_voxels:
        _drop_late_voxels(keys, groups, prod(lattice.shape), options.max_voxels)
        groups = Groups(keys, options.max_points)
    usable, kept, strays = (int(np.count_nonzero(mask)) for mask in (finite, inside, stray))
    return groups, len(points) - usable, usable - kept, strays
