"""Voxels in the order of their first points, in NumPy.

Touching fresh memory costs more than the arithmetic here, so each step's temporaries die before the next.
"""

import numpy as np

from voxtool.backends.cpu.keys import run_starts, sort_keys, unflatten
from voxtool.host.memory import check_host_memory
from voxtool.ops.voxelize.cpu import point_keys
from voxtool.ops.voxelize.lattice import Lattice

_POINTS_PER_STEP = 1 << 13


def _arrivals(positions: np.ndarray, lattice: Lattice, max_voxels: int) -> tuple[np.ndarray, ...]:
    """The points' rows by cell, each cell's number of them, the kept cells in order, and their keys."""
    with np.errstate(all="ignore"):  # A point that is not finite lies in no lattice.
        rows, keys = point_keys(positions, lattice, np.ones(len(positions), bool))
    keys, rows = sort_keys(keys, rows)
    starts = np.flatnonzero(run_starts(keys))
    kept = sort_keys(rows.take(starts))[1][:max_voxels]
    return rows, np.diff(starts, append=len(keys)), kept, keys.take(starts.take(kept))


def _places(positions: np.ndarray, lattice: Lattice, max_voxels: int, slots: int) -> tuple[np.ndarray, ...]:
    """The rows of the kept points, their places among all voxels' slots, and the rest of `FirstSeen`."""
    rows, counts, kept, keys = _arrivals(positions, lattice, max_voxels)
    cells, numbers = unflatten(keys, lattice.shape), np.full(len(counts), -1, np.int32)
    numbers[kept] = np.arange(len(kept), dtype=np.int32)
    sizes = counts.take(kept).clip(max=min(slots, len(rows))).astype(np.int32)
    del keys, kept
    point_voxels = np.full(len(positions), -1)
    point_voxels[rows] = numbers = numbers.repeat(counts)
    ranks = np.arange(len(rows), dtype=np.int32)
    ranks -= (counts.cumsum() - counts).astype(np.int32).repeat(counts)
    members = (ranks < min(slots, len(rows))) & (numbers >= 0)
    places = numbers[members].astype(np.int64)
    places *= slots
    places += ranks[members]
    return rows.astype(np.int32)[members], places, cells, sizes, point_voxels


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
