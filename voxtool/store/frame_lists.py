"""Storing a frame value whose shape varies, such as boxes. In memory it is a list, with an array or None.

`frame_lists/NAME` holds all the frames' values, flat and end to end. `frame_shapes/NAME` has a row for each
frame: where its values start, their number of axes (-1 if it has none), and their extents.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from voxtool.core.results import Array

VALUES, SHAPES = "frame_lists", "frame_shapes"


def flattened(items: Sequence[Array | None]) -> dict[str, np.ndarray]:
    """The two arrays that store a list, by their groups' names."""
    arrays = {number: np.asarray(item) for number, item in enumerate(items) if item is not None}
    shapes = np.zeros((len(items), 2 + max((array.ndim for array in arrays.values()), default=0)), np.int64)
    shapes[:, 1], start = -1, 0
    for number, array in arrays.items():
        shapes[number, : 2 + array.ndim] = start, array.ndim, *array.shape
        start += array.size
    flat = [array.ravel() for array in arrays.values()]
    # An empty array, which is often float64 by default, has no say in the type.
    return {
        VALUES: np.concatenate([part for part in flat if part.size] or flat or [np.empty(0)]),
        SHAPES: shapes,
    }


def item(values: Array, row: np.ndarray) -> np.ndarray | None:
    """One frame's value, from its `row` of the shapes."""
    start, rank, *extents = row.tolist()
    return (
        None if rank < 0 else np.array(values[start : start + prod(extents[:rank])]).reshape(extents[:rank])
    )
