"""Voxels in the order of their first points, in NumPy."""

import numpy as np

from voxtool.backends.cpu.groups import Groups
from voxtool.backends.cpu.keys import sort_keys
from voxtool.host.memory import check_host_memory
from voxtool.ops.voxelize.cpu import point_keys
from voxtool.ops.voxelize.lattice import Lattice


def voxels(
    points: np.ndarray,
    positions: np.ndarray,
    lattice: Lattice,
    max_voxels: int,
    max_points: int,
) -> tuple[np.ndarray, ...]:
    """The fields of `FirstSeen`."""
    with np.errstate(all="ignore"):  # A point that is not finite lies in no lattice.
        rows, keys = point_keys(positions, lattice, np.ones(len(points), bool))
    groups = Groups(keys, rows, len(points))
    _, arrivals = sort_keys(groups.first_rows)
    groups.select(arrivals[:max_voxels])
    groups.cap(max_points)
    nbytes = 4 * groups.size * max_points * points.shape[1]
    check_host_memory(nbytes, f"Padding to {max_points:,} points a voxel", "Keep fewer points of each voxel.")
    padded = groups.padded(np.ascontiguousarray(points), max_points)
    return padded, *groups.cells(lattice.shape), groups.row_groups.astype(np.int64)
