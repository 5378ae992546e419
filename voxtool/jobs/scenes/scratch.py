"""A scene's rows, sorted by tile into a scratch file, so that each tile is read without the rest.

Each row is there once, in its group, and the rows of a group keep their order. A tile is its own two groups,
and the part of its neighbours' rims that lies in its halo.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, product
from math import prod
from typing import IO, Any

import numpy as np

from voxtool.core.geometry import Shape
from voxtool.core.warnings import collecting
from voxtool.host.memory import check_host_memory
from voxtool.inputs import Excerpt, Reading
from voxtool.inputs.formats.numpy_files import read_values
from voxtool.jobs.scenes.pieces import arrays_of
from voxtool.jobs.scenes.survey import Survey, changed
from voxtool.store.safe import Temporary

_STEP_ROWS = 1 << 18
_SMALLER_TILES = "Give a smaller --tile or --halo, or use more memory."


def _record_type(outline: Reading, dims: int) -> np.dtype:
    """A point's columns keep their file's types, which for LAS take a third of the room of float64."""
    arrays = arrays_of(outline)
    fields: list[tuple[Any, ...]] = [("row", np.int32), ("cell", np.int32, (dims,))]
    if outline.is_points:
        wide = arrays.pop("coords").dtype
        kinds = [kind for _, kind in outline.stored_columns] or [wide] * 3
        fields += [
            (str(at), kind if kind.itemsize < wide.itemsize else wide) for at, kind in enumerate(kinds)
        ]
    return np.dtype(fields + [(name, array.dtype, array.shape[1:]) for name, array in arrays.items()])


def _columns(reading: Reading) -> dict[str, np.ndarray]:
    """Views of a reading's arrays, by their fields in a record."""
    arrays = arrays_of(reading)
    points = arrays.pop("coords").T if reading.is_points else ()
    return {str(at): column for at, column in enumerate(points)} | arrays


@dataclass(frozen=True, eq=False)
class Tile:
    """Where a tile's rows lie in the scratch file, and what they need to be a reading."""

    outline: Reading
    excerpt: Excerpt
    record: np.dtype
    runs: tuple[tuple[int, int], ...]
    """The first record and the length of each group that may have some of its rows."""

    @property
    def _row_bytes(self) -> int:
        return sum(prod(model.shape[1:]) * model.itemsize for model in arrays_of(self.outline).values())

    @property
    def nbytes(self) -> int:
        """The most that its reading can take."""
        return self._row_bytes * sum(length for _, length in self.runs)

    def _records(self, scratch: IO[bytes]) -> Iterator[np.ndarray]:
        size, halo = self.outline.attrs["tile"], self.outline.attrs["halo"]
        for first, length in self.runs:
            scratch.seek(first * self.record.itemsize)
            for done in range(0, length, _STEP_ROWS):
                records = read_values(scratch, (min(length - done, _STEP_ROWS),), self.record, None)
                inside = np.ones(len(records), bool)
                for axis, index, more in zip(records["cell"].T, self.excerpt.tile or (), halo, strict=True):
                    inside &= (axis >= index * size - more) & (axis < (index + 1) * size + more)
                yield records if inside.all() else records[inside]

    def read(self, scratch: IO[bytes]) -> Reading:
        """The tile's rows and its halo's, in the order of the input."""
        parts, count, models = [np.empty(0, self.record)], 0, arrays_of(self.outline)
        for part in self._records(scratch):
            parts.append(part)
            count += len(part)
            check_host_memory(count * self._row_bytes, f"Reading {count:,} rows of a tile", _SMALLER_TILES)
        rows = np.concatenate([part["row"] for part in parts])
        order, places = np.argsort(rows, kind="stable"), np.empty(count, np.intp)
        places[order] = np.arange(count)
        arrays: Any = {name: np.empty((count, *each.shape[1:]), each.dtype) for name, each in models.items()}
        tile = replace(self.outline, excerpt=replace(self.excerpt, rows=(rows := rows[order])), **arrays)
        while parts:
            part = parts.pop()
            own = places[(count := count - len(part)) :][: len(part)]
            for name, column in _columns(tile).items():
                column[own] = part[name]
        grid = tile.spatial_shape, self.excerpt.point_bounds, self.excerpt.cell_bounds
        attrs = tile.attrs | {"tile_index": self.excerpt.tile}
        return tile.signed(tile.source, rows, *grid, tile.categories, tile.batch_size, attrs=attrs)


class Scratch:
    """The layout of a scratch file that serves the `wanted` tiles of a scene."""

    def __init__(self, survey: Survey, wanted: Iterable[Shape]) -> None:
        self._survey, self._record = survey, _record_type(survey.outline, len(survey.halo))
        self._groups = {index: self._groups_of(index) for index in wanted}
        needed = sorted({group for groups in self._groups.values() for group in groups})
        *starts, rows = accumulate((survey.counts[group] for group in needed), initial=0)
        self._starts = dict(zip(needed, starts, strict=True))
        self.nbytes = rows * self._record.itemsize

    def _groups_of(self, index: Shape) -> list[int]:
        survey, near = self._survey, []
        for at, halo, across in zip(index, survey.halo, survey.tile_grid, strict=True):
            tiles = -(-halo // survey.size)
            near.append(range(max(at - tiles, 0), min(at + tiles + 1, across)))
        if prod(map(len, near)) <= len(survey.tiles):
            others = [other for other in product(*near) if other in survey.tiles]
        else:
            others = [other for other in survey.tiles if all(map(range.__contains__, near, other))]
        groups = [2 * survey.tiles[index], *(2 * survey.tiles[other] + 1 for other in others)]
        return [group for group in groups if survey.counts[group]]

    def tile(self, index: Shape) -> Tile:
        """One of the wanted tiles."""
        survey = self._survey
        runs = tuple((self._starts[group], survey.counts[group]) for group in self._groups[index])
        bounds = survey.point_bounds, survey.cell_bounds
        excerpt = Excerpt(np.empty(0, np.int32), survey.total, {}, index, *bounds)
        return Tile(survey.outline, excerpt, self._record, runs)

    def fill(self, out: Temporary, tick: Callable[[], None] = lambda: None) -> None:
        """Write the file, in one pass over the input. `tick` is called for each piece."""
        out.check_room(self.nbytes)
        survey, written = self._survey, dict.fromkeys(self._starts, 0)
        needed = np.array(list(self._starts), np.uint64)
        with collecting():  # The survey has given the input's warnings.
            for first, _, reading in survey.pieces("Sorting into tiles"):
                rows, cells, groups = survey.locate(reading)
                order = np.flatnonzero(np.isin(groups, needed))
                order = order[np.argsort(groups[order], kind="stable")]
                records = np.empty(len(reading.coords), self._record)
                records["row"], records["cell"][rows] = np.arange(first, first + len(records)), cells
                for name, column in _columns(reading).items():
                    records[name] = column
                data = records.view(np.uint8).reshape(-1, records.itemsize).take(rows[order], axis=0)
                runs = np.unique(groups[order], return_index=True, return_counts=True)
                for group, start, count in zip(*(each.tolist() for each in runs), strict=True):
                    place = (self._starts[group] + written[group]) * records.itemsize
                    out.write_at(place, data[start : start + count])
                    written[group] += count
                tick()
        if any(count != survey.counts[group] for group, count in written.items()):
            raise changed()
