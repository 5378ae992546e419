"""Voxels in the order of their first points, each with its points side by side, as spconv gives them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from voxtool.backends.arrays import operands
from voxtool.backends.dispatch import backend_of
from voxtool.core.arguments import check_addressable
from voxtool.core.geometry import Shape
from voxtool.core.limits import check_rows
from voxtool.core.results import Array
from voxtool.ops.voxelize.lattice import Lattice

Allocator: TypeAlias = Callable[[Shape, str], tuple[int, Any]]
"""Takes a shape and the name of a type, and gives the address of a new C-contiguous array, and the array."""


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
    allocate: Allocator | None = None,
) -> FirstSeen:
    """The first `max_voxels` voxels that float32 points `[N, C]` reach, in a lattice of 1 to 4 axes.

    `positions` are the same points in a wider type, and then decide the cells. On a GPU, `allocate` makes the
    results in another library's memory.
    """
    with operands(points, positions) as (points, positions):
        check_rows(len(points), "points")
        most = min(max_voxels, len(points))
        check_addressable(
            4 * most * max_points * points.shape[1], f"Padding to {max_points:,} points a voxel"
        )
        positions = points if positions is None else positions
        backend = backend_of(__name__, points)
        return FirstSeen(*backend.voxels(points, positions, lattice, most, max_points, allocate))
