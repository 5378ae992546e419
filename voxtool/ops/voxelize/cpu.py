"""Voxelize in NumPy."""

from math import prod

import numpy as np

from voxtool.backends.cpu.groups import Groups
from voxtool.backends.cpu.keys import sort_keys
from voxtool.core.limits import MAX_EXTENT
from voxtool.host.memory import check_host_memory
from voxtool.ops.voxelize.cylinder import cylindrical
from voxtool.ops.voxelize.lattice import Lattice
from voxtool.ops.voxelize.options import VoxelOptions

__all__ = ["as_int32", "count_frames", "cylindrical", "finite_bounds", "frame_numbers", "group_points"]

_EXACT_IN_FLOAT32 = 1 << 24


def count_frames(batch: np.ndarray) -> int:
    """The largest frame number + 1, or 0 without points."""
    return int(batch.max(initial=0)) + 1 if len(batch) else 0


def _finite(points: np.ndarray) -> np.ndarray:
    check_host_memory(80 * len(points), f"Voxelizing {len(points):,} points")
    if points.shape[1] <= 8 and np.isfinite(points).all():  # The usual case, and much the quicker test.
        return np.ones(len(points), bool)
    return np.isfinite(points[:, 0]) & np.isfinite(points[:, 1]) & np.isfinite(points[:, 2])


def finite_bounds(points: np.ndarray) -> np.ndarray | None:
    """The float64 `[2, 3]` minima and maxima of the finite points, or None if there are none."""
    finite = _finite(points)
    if not finite.any():
        return None
    rows = slice(None) if finite.all() else finite
    columns = (np.ascontiguousarray(points[rows, axis]) for axis in range(3))
    return np.array([(column.min(), column.max()) for column in columns]).astype(np.float64).T


def _quotients(column: np.ndarray, low: float, size: float, precision: str) -> np.ndarray:
    if column.dtype.kind in "iu":  # One route for 64-bit integers, so that both devices round alike.
        column = column.astype(np.float64)
    values = column.astype(precision)
    if low:
        values -= low
    values /= size
    return values


def point_keys(points: np.ndarray, lattice: Lattice, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the `wanted` points that lie in the lattice, and their keys within a frame."""
    keys: np.ndarray = np.zeros(len(points), np.int32 if prod(lattice.shape) <= MAX_EXTENT else np.int64)
    for column, low, size, first, extent in zip(*lattice[1:6], strict=True):
        cells = _quotients(points[:, column], low, size, lattice.precision)
        np.floor(cells, out=cells)
        if first or extent > _EXACT_IN_FLOAT32:
            cells = cells.astype(np.float64, copy=False)
            cells -= first
        if lattice.clamp:
            cells.clip(0, extent - 1, out=cells)
        else:
            wanted &= cells >= 0
            wanted &= cells < extent
        keys *= extent
        keys += cells.astype(np.int32)  # The keys of the other points mean nothing, and may wrap around.
    rows = wanted.nonzero()[0]
    return rows, (keys if len(rows) == len(keys) else keys.take(rows)).astype(np.int64, copy=False)


def _late_voxels(voxels: Groups, frames: int, frame_cells: int, rows: int, max_voxels: int) -> np.ndarray:
    """All but the first `max_voxels` voxels seen in each frame."""
    first_rows = voxels.first_rows
    if frames == 1:
        return np.flatnonzero(first_rows >= np.partition(first_rows, max_voxels)[max_voxels])
    frame = voxels.keys // frame_cells
    _, arrivals = sort_keys(frame * rows + first_rows)
    return arrivals[max_voxels:][frame[max_voxels:] == frame[:-max_voxels]]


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
    finite, frame_cells = _finite(points), prod(lattice.shape)
    usable = int(np.count_nonzero(finite))
    if batch is not None and (strays := int(np.count_nonzero((batch < 0) | (batch >= frames)))):
        return Groups(np.zeros(0, np.int64)), 0, 0, strays
    with np.errstate(all="ignore"):
        rows, keys = point_keys(points, lattice, finite)
    if frames > 1:
        keys += frame_cells * (rows // max(frame_rows, 1) if batch is None else batch[rows].astype(np.int64))
    groups = Groups(keys, rows, len(points))
    if options.max_voxels is not None and groups.size > options.max_voxels:
        groups.drop(_late_voxels(groups, frames, frame_cells, len(points), options.max_voxels))
    if options.max_points is not None:
        groups.cap(options.max_points)
    return groups, len(points) - usable, usable - len(rows), 0


def as_int32(batch: np.ndarray) -> np.ndarray:
    """A copy of the points' frame numbers."""
    return batch.astype(np.int32)


def frame_numbers(frames: int, frame_rows: int) -> np.ndarray:
    """Each point's frame, for frames of equal length."""
    return np.repeat(np.arange(frames, dtype=np.int32), frame_rows)
