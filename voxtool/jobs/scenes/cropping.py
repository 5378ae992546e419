"""Reading only the points of a large cloud that lie in the range."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from voxtool.host.memory import check_host_memory
from voxtool.inputs import Excerpt, Piece, Reading
from voxtool.jobs.scenes.pieces import arrays_of, finite_rows, outline_of
from voxtool.ops.voxelize import VoxelOptions

_ROUNDING = 1e-6
"""More than float32's relative error in finding a point's cell."""


def can_crop(options: VoxelOptions) -> bool:
    """Whether these options drop the points outside a box."""
    return bool(options.range) and not (options.clamp or options.cylindrical)


def _near_range(points: np.ndarray, options: VoxelOptions) -> np.ndarray:
    """The rows that may lie in the range. Voxelizing has the last word on those at its edge."""
    assert options.range
    near = np.ones(len(points), bool)
    for axis, size in enumerate(options.voxel_size):
        low, high = np.array(options.range[axis::3])
        slack = _ROUNDING * (abs(low) + abs(high) + size)
        near &= points[:, axis] >= low - slack
        near &= points[:, axis] <= high + size / 2 + slack  # The grid is a whole number of voxels.
    return np.flatnonzero(near)


def _append(kept: dict[str, np.ndarray], name: str, more: np.ndarray) -> None:
    """An array grows in place, so that it is never in memory twice."""
    array = kept.get(name, more[:0].copy())
    kept[name] = array = array.astype(np.result_type(array, more), copy=False)
    array.resize((len(array) + len(more), *more.shape[1:]), refcheck=False)
    array[len(array) - len(more) :] = more


def cropped(pieces: Iterable[Piece], options: VoxelOptions) -> Reading:
    """The points in and next to the range. An input that comes in one piece is left whole."""
    kept: dict[str, Any] = {}
    outline, not_finite = None, 0
    for first, total, reading in pieces:
        if len(reading.coords) == total:
            return reading
        outline, rows = outline_of(reading, outline), _near_range(reading.coords, options)
        not_finite += len(reading.coords) - int(np.count_nonzero(finite_rows(reading.coords)))
        for name, array in arrays_of(reading).items():
            _append(kept, name, array[rows])
        _append(kept, "rows", (rows + first).astype(np.int32))
        # Voxelizing them will need more than this, so there is no use in reading on.
        check_host_memory(kept["coords"].nbytes // 2, f"Keeping {len(kept['rows']):,} points")
    assert outline
    rows = kept.pop("rows")
    dropped = {"not_finite": not_finite, "out_of_range": total - not_finite - len(rows)}
    whole = replace(outline, excerpt=Excerpt(rows, total, dropped), **kept)
    return whole.signed(whole.source, rows, dropped, whole.categories)
