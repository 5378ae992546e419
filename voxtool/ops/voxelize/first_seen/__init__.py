"""Voxels in the order of their first points, each with its points side by side, as spconv gives them."""

from typing import NamedTuple

from voxtool.backends.arrays import operands
from voxtool.backends.dispatch import backend_of
from voxtool.core.arguments import check_addressable
from voxtool.core.geometry import Shape
from voxtool.core.limits import check_rows
from voxtool.core.results import Array
from voxtool.ops.voxelize.lattice import Lattice


class FirstSeen(NamedTuple):
    """M voxels of N points."""

    points: Array
    """float32 `[M, max_points, C]`: each voxel's first points in their order, and then zeros."""
    cells: Array
    """int32 `[M, D]`."""
    counts: Array
    """int32 `[M]`: the points that each voxel kept."""
    point_voxels: Array
    """int64 `[N]`: each point's voxel, even if that was full, or -1."""


def first_seen_voxels(
    points: Array,
    lattice: Lattice,
    max_voxels: int,
    max_points: int,
    positions: Array | None = None,
) -> FirstSeen:
    """The first `max_voxels` voxels that float32 points `[N, C]` reach, in a lattice of 1 to 4 axes.

    `positions` are the same points in a wider type, and then decide the cells.
    """
    with operands(points, positions) as (points, positions):
        most = most_voxels(points.shape, max_voxels, max_points)
        positions = points if positions is None else positions
        return FirstSeen(*backend_of(__name__, points).voxels(points, positions, lattice, most, max_points))


def most_voxels(shape: Shape, max_voxels: int, max_points: int) -> int:
    """How many voxels points of this shape can give. It refuses sizes past the limits."""
    check_rows(shape[0], "points")
    most = min(max_voxels, shape[0])
    check_addressable(4 * most * max_points * shape[1], f"Padding to {max_points:,} points a voxel")
    return most
