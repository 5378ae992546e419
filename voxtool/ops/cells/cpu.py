"""Looking cells up with NumPy."""

from collections.abc import Sequence

import numpy as np

from voxtool.backends.cpu.keys import flatten, key_strides, sort_keys
from voxtool.core.geometry import Shape
from voxtool.ops.rulebook.cpu import index_of
from voxtool.ops.rulebook.level import Level


def find_rows(level: Level, cells: np.ndarray, moves: Sequence[Shape] | None = None) -> np.ndarray:
    """int32 `[Q]`: the row of each cell `[Q, 1 + D]`, or -1.

    With `moves`, each 0 or 1 along every axis, it is `[moves, Q]`: the rows of the cells after each.
    """
    index, extents = index_of(level), level.extents
    each_move = moves or [(0,) * len(level.shape)]
    found = np.full((len(each_move), len(cells)), -1, np.int32)
    columns = np.ascontiguousarray(cells.T)
    inside = [
        [(column >= -by) & (column < size - by) for by in range(2 if moves else 1)]
        for column, size in zip(columns, extents, strict=True)
    ]
    # A search is several times as quick for keys that ascend. Those of cells off the grid may wrap.
    keys = flatten(columns.T, extents)
    order = sort_keys(keys.clip(0))[1]
    keys, strides = keys.take(order), key_strides(level.shape)[1:]
    for move, line in zip(each_move, found, strict=True):
        is_inside = np.logical_and.reduce(
            [inside[0][0], *(axis[by] for axis, by in zip(inside[1:], move, strict=True))]
        )
        wanted = np.flatnonzero(is_inside.take(order))
        places, rows = index.find(
            keys.take(wanted) + sum(by * step for by, step in zip(move, strides, strict=True))
        )
        line[order.take(wanted.take(places))] = rows
    return found if moves else found[0]


def kept_rows(keep: np.ndarray, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The int64 places where `keep` is true, and those rows of each array."""
    rows = np.flatnonzero(keep)
    return rows, [array.take(rows, axis=0) for array in arrays]
