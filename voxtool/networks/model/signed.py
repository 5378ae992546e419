"""Running a model whose cells have no grid: they may be negative, and its strides count from cell 0.

Moving the input by a multiple of the model's `period` only moves the result. So the cells are moved onto a
grid by such a multiple, and the result is moved back.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from voxtool.backends.arrays import beside, to_host
from voxtool.core.geometry import Shape
from voxtool.core.limits import check_grid
from voxtool.core.results import Array, Prepared
from voxtool.networks.chain import Step, level_strides
from voxtool.ops.rulebook.level import check_rows_array


def _first_cell(attrs: Any, dims: int) -> np.ndarray:
    """The cell that the voxels' 0 stands for, after any shift, and if their grid lies somewhere in space."""
    first = np.array(attrs.get("shift", [0] * dims), np.int64)
    if "origin" in attrs and "voxel_size" in attrs:
        cells = np.rint(np.divide(attrs["origin"], attrs["voxel_size"])).astype(np.int64)
        first += cells if attrs.get("axes") == "xyz" else cells[::-1]
    return first


class Placement:
    """Where some voxels go on the grid. The tiles of a scene have no negative cells, so they all agree."""

    def __init__(self, voxels: Prepared, period: Shape, steps: Sequence[Step]) -> None:
        check_rows_array(voxels.coords)
        self._steps, rows = steps, to_host(voxels.coords).astype(np.int64)
        self._first, lows = (
            _first_cell(voxels.attrs, len(period)),
            [each.min(initial=0) for each in rows.T[1:]],
        )
        self._start = (self._first + lows) // period * period
        check_grid(
            [int(each.max(initial=0)) - int(low) + 1 for each, low in zip(rows.T[1:], lows, strict=True)]
        )
        rows[:, 1:] += self._first - self._start
        self.coords = beside(rows, voxels.coords)
        """The rows on the grid."""

    def fields(self, level: int, coords: Array, shape: Shape) -> dict[str, Any]:
        """The `coords`, `spatial_shape` and any `attrs` of a result on a level.

        Its coordinates, plus any `shift` among its attributes, are the model's cells, in their own units.
        """
        if level == 0:
            moves, attrs = self._start - self._first, None
        else:
            strides = level_strides(self._steps, len(shape))[level]
            starts = zip(self._start.tolist(), strides, strict=True)
            moves = np.array([int(start / stride) for start, stride in starts])
            attrs = {"shift": moves.tolist()} if self._first.any() else None
        if attrs or not moves.any():
            return {"coords": coords, "spatial_shape": shape} | ({"attrs": attrs} if attrs else {})
        rows = to_host(coords) + np.array([0, *moves], np.int32)
        grid = None if rows.min(initial=0) < 0 else tuple((shape + moves).tolist())
        return {"coords": beside(rows, coords), "spatial_shape": grid}
