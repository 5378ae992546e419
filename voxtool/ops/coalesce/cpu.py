"""Coalesce in NumPy."""

import numpy as np

from voxtool.backends.cpu.groups import Groups
from voxtool.backends.cpu.keys import flatten, infer_extents
from voxtool.core.geometry import Shape
from voxtool.host.memory import check_host_memory

__all__ = ["group_rows", "infer_extents"]


def group_rows(coords: np.ndarray, extents: Shape, ordered: bool) -> Groups:
    """The equal rows, grouped. Rows outside the grid are in no group."""
    check_host_memory(64 * len(coords), f"Sorting {len(coords):,} rows")
    keys, outside = flatten(coords, extents), np.zeros(len(coords), bool)
    for column, extent in zip(coords.T, extents, strict=True):
        outside |= (column < 0) | (column >= extent)
    return Groups(keys[~outside], np.flatnonzero(~outside), len(keys)) if outside.any() else Groups(keys)
