"""Going through a scene to find its grid and its tiles, with little of it in memory."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from voxtool.core.errors import DataError, FileError, LimitError, OptionError
from voxtool.core.geometry import Shape, Tiling
from voxtool.core.limits import check_grid
from voxtool.core.progress import report
from voxtool.core.warnings import collecting, warn
from voxtool.inputs import Piece, Reading, read_pieces
from voxtool.inputs.address import Address
from voxtool.inputs.interpret.arrays import fingerprint
from voxtool.jobs.coordinates import voxel_options_for
from voxtool.jobs.scenes.job import SceneJob
from voxtool.jobs.scenes.pieces import finite_rows, outline_of
from voxtool.ops.rulebook.preparing import rounded_down
from voxtool.ops.voxelize import cpu
from voxtool.ops.voxelize.lattice import Lattice, fitted_lattice, ranged_lattice

_MOST_TILES = 2**20


def changed() -> FileError:
    """The error for an input whose passes disagree."""
    return FileError("It changed while it was cut into tiles.", "Run the command again.")


class Survey:
    """A scene's tiles and how many rows each has. Making it reads the scene at most twice.

    A tile's rows fall into two groups: its rim, which lies in another tile's halo, and the rest.
    The group's number is twice that of the tile, plus one for the rim.
    """

    outline: Reading
    """The scene without its rows."""
    total: int
    """The rows of the input, with those that are in no voxel."""
    point_bounds: np.ndarray | None = None
    """The finite points' `[2, 3]` minima and maxima, where the grid is fitted to them."""
    cell_bounds: np.ndarray | None = None
    """The voxels' `[2, D]` minima and maxima before any shift, where they matter. With a shift, the minima
    are what it subtracts."""
    _lattice: Lattice | None = None

    def __init__(self, job: SceneJob, address: Address, tiling: Tiling) -> None:
        self.job, self.address, self.size = job, address, tiling.size
        with collecting():  # The next pass gives the same warnings.
            span = self._find_grid()
        self.halo = job.halo(len(span)) if tiling.halo is None else (tiling.halo,) * len(span)
        self.tile_grid = tuple(max(-(-cells // self.size), 1) for cells in span)
        self.counts: Counter[int] = Counter()
        """The rows of each group that has any."""
        self._count_rows()
        numbers = sorted({group // 2 for group in self.counts}) or [0]
        indices = np.column_stack(np.unravel_index(numbers, self.tile_grid)).tolist()
        self.tiles: dict[Shape, int] = dict(zip(map(tuple, indices), numbers, strict=True))
        """Each tile's number, by its index on each axis. An empty scene has one empty tile."""

    def pieces(self, task: str, **purpose: Any) -> Generator[Piece, None, None]:
        """One pass over the input."""
        with closing(
            read_pieces(self.address, self.job.read_options, **self.job.purpose, **purpose)
        ) as found:
            for piece in found:
                report(task, piece.first, piece.total)
                yield piece

    def _positions(self, points: np.ndarray) -> np.ndarray:
        return cpu.cylindrical(points) if self.job.voxel_settings.get("cylindrical") else points

    def _find_grid(self) -> Shape:
        """Returns how many cells the tiles must cover."""
        with closing(self.pieces("Measuring", with_features=False)) as pieces:
            first = next(pieces).reading
            if first.is_points:
                options = voxel_options_for(first, self.job.voxel_settings)
                precision = options.precision_for(self._positions(first.coords[:0]).dtype)
                if options.range:
                    self._lattice = ranged_lattice(options, precision)
                    if not self.job.shifts:
                        return self._lattice.shape
                else:
                    self.point_bounds = _bounds(first, pieces, self._finite_positions)
                    self._lattice = fitted_lattice(options, precision, self.point_bounds)
                    check_grid(shape := self._lattice.shape)
                    self.cell_bounds = np.array([(0, 0, 0), shape]) - [[0], [1]] if all(shape) else None
                    return shape
            self.cell_bounds = _bounds(first, pieces, lambda reading: self._cells(reading)[1])
        if self.cell_bounds is None:
            return (0,) * (3 if first.is_points else first.coords.shape[1] - 1)
        lows, highs = self.cell_bounds.tolist()
        if min(lows) < 0 and not self.job.shifts:
            raise DataError(
                f"It has negative coordinates, down to {lows}.",
                lambda option: f"Move the coordinates to zero with {option('shift', True)}.",
            )
        if self.job.shifts:
            self.cell_bounds[0] = lows = rounded_down(lows, self.job.period(len(lows)))
        span = tuple(high + 1 - low * self.job.shifts for low, high in zip(lows, highs, strict=True))
        check_grid(span)
        return span

    def _finite_positions(self, reading: Reading) -> np.ndarray:
        positions = self._positions(reading.coords)
        return positions[finite_rows(positions), :3].astype(np.float64, copy=False)

    def _cells(self, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
        """The rows that are in a voxel, and their cells, by the arithmetic that voxelizes them."""
        if self._lattice is None:
            return np.arange(len(reading.coords)), reading.coords[:, 1:].astype(np.int64)
        positions = self._positions(reading.coords)
        with np.errstate(all="ignore"):
            rows, keys = cpu.point_keys(positions, self._lattice, finite_rows(positions))
        shape = np.maximum(self._lattice.shape, 1)
        return rows, np.array(np.unravel_index(keys, shape)).T

    def locate(self, reading: Reading) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of a piece that are in a voxel, their cells after any shift, and their groups."""
        rows, cells = self._cells(reading)
        if self.job.shifts and self.cell_bounds is not None:
            cells -= self.cell_bounds[0]
        number, in_rim = np.zeros(len(rows), np.uint64), np.zeros(len(rows), bool)
        for axis, halo, across in zip(cells.T, self.halo, self.tile_grid, strict=True):
            index = axis // self.size
            if len(index) and not 0 <= index.min() <= index.max() < across:
                raise changed()
            within = axis - index * self.size
            in_rim |= (within < halo) & (index > 0) | (within >= self.size - halo) & (index < across - 1)
            number = number * np.uint64(across) + index.astype(np.uint64)
        return rows, cells, number * np.uint64(2) + in_rim

    def _count_rows(self) -> None:
        outline, tiles, checksum, not_finite = None, set(), "", 0
        for _, self.total, reading in self.pieces("Counting tiles"):  # noqa: B020
            outline, checksum = outline_of(reading, outline), fingerprint(checksum, reading.source_checksum)
            not_finite += int(np.count_nonzero(~finite_rows(reading.coords))) if reading.is_points else 0
            groups, counts = np.unique(self.locate(reading)[2], return_counts=True)
            self.counts.update(dict(zip(groups.tolist(), counts.tolist(), strict=True)))
            tiles.update((groups // 2).tolist())
            if len(tiles) > _MOST_TILES:
                raise LimitError(f"It would make over {_MOST_TILES:,} tiles.", "Give a larger --tile.")
        assert outline
        if outline.grid_source == "inferred" and self.cell_bounds is not None:
            whole = replace(outline, spatial_shape=tuple((self.cell_bounds[1].clip(0) + 1).tolist()))
            outline = replace(
                whole, description=outline.description.replace(outline.grid_note(), whole.grid_note())
            )
        attrs = {"tile": self.size, "halo": self.halo} | ({} if outline.core is None else {"of_tile": True})
        self.outline = replace(outline, attrs=outline.attrs | attrs, source_checksum=checksum)
        kept = self.counts.total()
        self.dropped = {"not_finite": not_finite, "out_of_range": self.total - not_finite - kept}
        if self.total and not self.counts:
            warn("Every point was dropped, so its one tile is empty.", "Check --range.", self.address.file)
        cap = self.job.voxel_settings.get("max_voxels")
        if outline.is_points and cap and cap < kept:
            raise OptionError(
                f"No tile can tell which are the first {cap:,} voxels of the whole scene.",
                f"Leave out max_voxels, or lift it with --max-voxels {kept}.",
            )


def _bounds(
    first: Reading, others: Iterator[Piece], rows_of: Callable[[Reading], np.ndarray]
) -> np.ndarray | None:
    """The minima and the maxima of every piece's `rows_of`, or None if there are none."""
    ends = []
    for reading in chain([first], (piece.reading for piece in others)):
        if len(rows := rows_of(reading)):
            ends += [[axis.min() for axis in rows.T], [axis.max() for axis in rows.T]]
    return np.array([np.min(ends, axis=0), np.max(ends, axis=0)]) if ends else None
