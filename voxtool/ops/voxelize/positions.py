"""What a voxel's features hold of x, y and z, when that is not their values."""

from collections.abc import Sequence

import numpy as np

from voxtool.backends.arrays import beside, to_host
from voxtool.core.dtypes import kind_of
from voxtool.core.results import Array
from voxtool.ops.voxelize.options import VoxelOptions


def centres(coords: np.ndarray, origin: Sequence[float], options: VoxelOptions) -> np.ndarray:
    """float64 `[M, 3]`: the x, y and z of each voxel's centre."""
    middle = (coords[:, options.in_axes((1, 2, 3))] + 0.5) * options.voxel_size + origin
    if options.cylindrical:
        radius, angle, z = middle.T
        return np.column_stack([radius * np.cos(angle), radius * np.sin(angle), z])
    return middle


def with_offsets(
    table: Array, coords: Array, inverse: Array, origin: Sequence[float], options: VoxelOptions
) -> Array:
    """A copy of the points' `table` in which x, y and z are measured from the centre of each one's voxel.

    The host does this for both devices, in float64 and before any reduction, so that no digit is lost.
    """
    points, voxels = to_host(table), to_host(inverse)
    moved = points.astype(points.dtype if kind_of(points.dtype) == "f" else np.float64)
    if len(coords):
        # A point in no voxel takes the last one's centre, and is never reduced.
        with np.errstate(all="ignore"):
            for axis, centre in enumerate(centres(to_host(coords), origin, options).T):
                moved[:, axis] = points[:, axis].astype(np.float64) - centre[voxels]
    return beside(moved, table)
