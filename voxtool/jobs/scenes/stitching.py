"""Joining what a model gave for each tile into what it gives for the whole scene."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from voxtool.core.results import PER_POINT, Inferred
from voxtool.host.memory import check_host_memory
from voxtool.inputs import Reading
from voxtool.networks.reach import Reach
from voxtool.store.scattered import scattered

_PER_VOXEL = ("coords", "features", "labels", "core")
_TOO_LARGE = "Write a file for each tile with `voxtool batch infer --tile`, or the classes to a LAS or LAZ."


def own_rows(part: Inferred, tile: Reading, level: Sequence[Reach]) -> np.ndarray:
    """Whether each voxel is one to which the tile's own cells can lead. `level` has each axis's reach."""
    assert tile.excerpt
    own, size = np.ones(len(part.coords), bool), tile.attrs["tile"]
    for cells, index, reach in zip(part.coords.T[1:], tile.excerpt.tile or (), level, strict=True):
        first, last = reach.touching(index * size, (index + 1) * size - 1)
        own &= (cells >= first) & (cells <= last)
    return own


class Stitched:
    """One of a model's outputs. On a coarser level, two tiles may both give a voxel, and the first counts."""

    def __init__(self, level: Sequence[Reach], is_input_level: bool) -> None:
        self._level, self._is_input_level = level, is_input_level
        self._parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self._rows = self._nbytes = 0

    def add(self, part: Inferred, tile: Reading) -> None:
        """Keep what a tile owns of its result."""
        assert tile.excerpt
        own, arrays = own_rows(part, tile, self._level), vars(part)
        kept = {name: arrays[name][own] for name in _PER_VOXEL if arrays[name] is not None}
        if part.inverse is not None:
            points, numbers = part.to_points(own, False), np.append(np.cumsum(own) - 1 + self._rows, -1)
            names = (name for name in PER_POINT if arrays.get(name) is not None)
            kept |= {name: numbers[arrays[name][points]].astype(np.int32) for name in names}
            kept["source_rows"] = tile.excerpt.rows[points]
        elif self._is_input_level:
            kept["source_rows"] = tile.excerpt.rows[own]
        for name, array in kept.items():
            self._parts[name].append(array)
            self._nbytes += array.nbytes
        self._rows += len(kept["coords"])
        emptied: dict[str, Any] = dict.fromkeys([*kept, "point_batch"])
        self._outline = replace(part, **emptied)
        check_host_memory(self._nbytes, f"Joining {self._rows:,} voxels", _TOO_LARGE)

    def _joined(self, name: str) -> np.ndarray:
        return np.concatenate(self._parts.pop(name))

    def result(self, total: int) -> Inferred:
        """In the order that the whole scene of `total` rows gives. It can be asked for once."""
        coords, has_points = self._joined("coords"), "inverse" in self._parts
        if self._is_input_level and not has_points:
            order = np.argsort(self._joined("source_rows"))
        else:
            order = np.lexsort(coords.T[::-1])
            order = order[np.diff(coords[order], axis=0, prepend=-1).any(axis=1)]
        arrays: dict[str, Any] = {"coords": coords[order]}
        arrays |= {name: self._joined(name)[order] for name in _PER_VOXEL if name in self._parts}
        if has_points:
            numbers = np.full(len(order) + 1, -1, np.int32)
            numbers[order] = np.arange(len(order))
            points = np.argsort(rows := self._joined("source_rows"))
            for name in list(self._parts):
                arrays[name] = scattered(numbers[self._joined(name)[points]], rows[points], total)
        return replace(self._outline, **arrays)
