"""Voxels in the order of their first points, in NumPy.

Touching fresh memory costs more than the arithmetic here, so each step's temporaries die before the next.
"""

import numpy as np

from voxtool.backends.cpu.keys import run_numbers, runs_of, sort_keys, unflatten
from voxtool.host.memory import check_host_memory
from voxtool.ops.voxelize.cpu import point_keys
from voxtool.ops.voxelize.lattice import Lattice

_POINTS_PER_STEP = 1 << 13


def _arrivals(first_rows: np.ndarray, total: int, most: int) -> np.ndarray:
    """The first `most` cells, in the order of their distinct `first_rows` among `total`, without a sort."""
    cells = np.zeros(total, np.int32)
    cells[first_rows] = np.arange(1, len(first_rows) + 1, dtype=np.int32)
    return np.subtract(cells.take((cells > 0).nonzero()[0][:most]), 1, dtype=np.intp)


def _places(positions: np.ndarray, lattice: Lattice, max_voxels: int, slots: int) -> tuple[np.ndarray, ...]:
    """The rows of the kept points, their places among all voxels' slots, and the rest of `FirstSeen`."""
    with np.errstate(all="ignore"):  # A point that is not finite lies in no lattice.
        rows, keys = point_keys(positions, lattice, np.ones(len(positions), bool))
    keys, rows = sort_keys(keys, rows)
    starts, counts = runs_of(keys)
    kept = _arrivals(rows.take(starts), len(positions), max_voxels)
    cells = unflatten(keys.take(starts.take(kept)), lattice.shape)
    sizes = np.minimum(counts.take(kept), min(slots, len(rows))).astype(np.int32)
    members = np.ones(len(rows), bool)
    np.not_equal(keys[slots:], keys[:-slots], out=members[slots:])
    del keys, counts
    numbers, cell_of = np.full(len(starts), -1), run_numbers(starts, len(rows))
    numbers[kept] = np.arange(len(kept))
    point_voxels = np.full(len(positions), -1)
    point_voxels[rows] = voxel_of = numbers.take(cell_of)
    members &= voxel_of >= 0
    del kept, voxel_of
    numbers *= slots
    numbers -= starts
    chosen = members.nonzero()[0]
    places = numbers.take(cell_of.take(chosen))
    places += chosen
    return rows.take(chosen), places, cells, sizes, point_voxels


def voxels(
    points: np.ndarray, positions: np.ndarray, lattice: Lattice, max_voxels: int, max_points: int
) -> tuple[np.ndarray, ...]:
    """The fields of `FirstSeen`."""
    rows, places, cells, counts, point_voxels = _places(positions, lattice, max_voxels, max_points)
    points, size, width = np.ascontiguousarray(points), len(cells), points.shape[1]
    nbytes = 4 * size * max_points * width
    check_host_memory(nbytes, f"Padding to {max_points:,} points a voxel", "Keep fewer points of each voxel.")
    padded, whole_row = np.zeros((size, max_points, width), np.float32), np.dtype((np.void, 4 * width))
    for first in range(0, len(rows), _POINTS_PER_STEP):
        part = slice(first, first + _POINTS_PER_STEP)
        padded.view(whole_row).put(places[part], points.take(rows[part], axis=0).view(whole_row))
    return padded, cells, counts, point_voxels
