"""Coalesce in NumPy."""

from operator import lt

import numpy as np

from voxtool.backends.cpu.groups import Groups
from voxtool.backends.cpu.keys import flatten, infer_extents
from voxtool.core.geometry import Shape
from voxtool.host.memory import check_host_memory

__all__ = ["group_rows", "infer_extents"]


def _keys_inside(coords: np.ndarray, extents: Shape) -> tuple[np.ndarray, np.ndarray | None]:
    """The keys of the rows in the grid, and which rows those are if they are not all."""
    columns = np.ascontiguousarray(coords.T)  # NumPy is several times as fast on adjacent values.
    keys = flatten(columns.T, extents)
    if not len(keys) or (columns.min() >= 0 and all(map(lt, columns.max(axis=1).tolist(), extents))):
        return keys, None
    inside = np.ones(len(keys), bool)
    for column, extent in zip(columns, extents, strict=True):
        inside &= (column >= 0) & (column < extent)
    return keys[inside], np.flatnonzero(inside)


def group_rows(coords: np.ndarray, extents: Shape, ordered: bool) -> Groups:
    """The equal rows, grouped. Rows outside the grid are in no group."""
    check_host_memory(
        max(64 * len(coords), coords.nbytes + 32 * len(coords)), f"Sorting {len(coords):,} rows"
    )
    return Groups(*_keys_inside(coords, extents), len(coords))
