"""Reading coordinates from one array or table: points or voxels, with their features, labels and grid."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from voxtool.core.errors import DataError, OptionError, Wording
from voxtool.inputs.address import Address, AddressLike
from voxtool.inputs.formats import opened
from voxtool.inputs.interpret import assembly, grid
from voxtool.inputs.interpret.arrangement import Arrangement
from voxtool.inputs.interpret.arrays import is_whole, stored_batch_ids
from voxtool.inputs.interpret.choose import (
    POINT_WIDTH,
    ROW_WIDTH,
    VOXEL_WIDTH,
    ManyFramesError,
    choose_coordinates,
)
from voxtool.inputs.interpret.columns import SCENE_COORDINATES
from voxtool.inputs.interpret.frame_index import FrameIndex, read_batch
from voxtool.inputs.interpret.frame_values import stacked_values
from voxtool.inputs.interpret.grid import Recorded
from voxtool.inputs.interpret.reading import Reading
from voxtool.inputs.interpret.rows import Rows, has_packed_colour, read_blocks
from voxtool.inputs.interpret.sources import stored_with
from voxtool.inputs.interpret.window import Window
from voxtool.inputs.options import NO_OPTIONS, NO_PRESET, PresetGrid, ReadOptions, advice
from voxtool.inputs.tree import ALL, Entry, counted, listing

_POINT_OPTIONS = ("as_points and voxel_size", "--voxel-size")
PIECE_ROWS = 1 << 17
_FEWEST_PIECES = 4
"""A smaller input, such as a vehicle's scan, is quicker to read whole."""


class Piece(NamedTuple):
    """Some adjacent rows of an input. A grid that was inferred is only theirs."""

    first: int
    total: int
    """The rows of all the pieces."""
    reading: Reading


class NeedsVoxelSizeError(DataError):
    """The input is points, and nothing says how large a voxel is."""


@dataclass(frozen=True)
class Purpose:
    """What the caller is about to do with the coordinates."""

    as_points: bool = False
    """Whether any numbers are points, as when the user gave a voxel size."""
    per_axis: Mapping[str, Sequence[int]] | None = None
    """The per-axis options by name, as typed, since their lengths help to settle the number of axes."""
    preset: PresetGrid | None = None
    with_features: bool = True
    needs_voxel_size: bool = True
    """Whether points are an error unless the user or the preset gave one."""
    floats_are_points: bool = False
    """Whether floats with no recorded grid are points even if they are whole, or if there are none."""


def _plan(start: Entry, options: ReadOptions, widths: range, widest: int, **how: bool) -> Arrangement:
    entry = choose_coordinates(start, options, widths)
    is_scene = entry.name == SCENE_COORDINATES and entry is not start  # `FILE::/coord` is that array alone
    plan = Arrangement(entry, options, widest, is_scene=is_scene, **how)
    if (beside := plan.batch) and not (plan.parts or options.batch_column) and plan.stored_width > 3:
        steps = Window.steps(plan)
        copies = (np.all(read_batch(at, beside) == at.array[:, 0]) and is_whole(at.array) for at in steps)
        if plan.entry.remember("has batch", lambda: all(copies)):
            plan.batch = None  # the first column is the batch already
    return plan


def _finished(result: Reading, rows: Rows, recorded: Recorded, noun: str, frames_note: str) -> Reading:
    """`result` with its labels, its frames' names, its provenance and its description."""
    plan, entry, file = rows.plan, rows.plan.entry, rows.plan.entry.root.file
    ids = rows.batch_ids
    if ids is None and (ids := stored_batch_ids(entry)) is not None:
        ids = ids[rows.part]
    labels = assembly.read_labels(rows)
    columns = "columns " + " ".join(part.name for part in plan.parts) if plan.parts else ""
    count = rows.count if rows.piece is ALL else rows.window.total
    notes = [counted(count, noun), columns, frames_note, result.grid_note()]
    notes += [entry.note, "stored by column" * plan.by_column]
    if entry.is_table and not plan.ragged and plan.options.features is None:
        lists = [column.name for column in entry.members() if column.dtype.kind == "O"]
        notes.append(f"{listing(lists)} left out, as no fixed number of values" * bool(lists))
    inputs, found = [Address(file, read.path) for read in (entry, *plan.parts, *plan.others)], {}
    for option, entries in (("features", plan.features), ("labels", [plan.labels] if plan.labels else [])):
        if entries:
            inputs += [each.address for each in entries]
            found[option] = ",".join(each.path if each.root.file == file else each.source for each in entries)
            notes.append(f"{option} from {found[option]}")
    return result.signed(
        entry.source,
        rows.frames,
        recorded,
        labels=labels,
        batch_ids=ids,
        first_frame=rows.part.start or 0,
        inputs=tuple(inputs),
        found=found,
        description=f"{entry.path}: " * bool(entry.parent) + ", ".join(filter(None, notes)),
    )


def _frames_note(rows: Rows, frames: int, is_first: bool = False) -> str:
    column = f" by column {rows.plan.batch.name}" if rows.plan.batch else " (batch column first)" * is_first
    return counted(frames, "frame") + (f" from frame {rows.part.start:,}" if rows.part.start else "") + column


def _batch_size(batch: np.ndarray, recorded: Recorded, columns: int) -> int:
    if recorded.name == "shape" and len(recorded.sizes) == columns:
        return recorded.sizes[0]
    return grid.extent(batch) if recorded.batch_size is None else recorded.batch_size


def _on_grid(rows: Rows, recorded: Recorded, with_features: bool, **fields: Any) -> Reading:
    """Voxels or rows, with their features, a tile's core, and the recorded attributes that still hold."""
    features, stored = assembly.read_features(rows) if with_features else (None, ())
    own_features = features is not None and rows.plan.options.features is None
    stale = () if own_features else ("feature_names", "xyz")
    attrs = {name: value for name, value in recorded.attrs.items() if name not in stale}
    if features is not None and (names := attrs.get("feature_names")):
        stored = tuple((name, features.dtype) for name in names)
    core = stored_with(rows.plan.entry, "core")
    return Reading(
        features=features,
        core=rows.window.read(core) if core else None,
        halo=_stored_halo(core),
        ignore_label=_stored_ignore_label(rows.plan),
        attrs=attrs,
        stored_columns=stored,
        **fields,
    )


class Coordinates:
    """The points or voxels at or below `start`, ready to be read whole or a few frames at a time."""

    def __init__(self, start: Entry, options: ReadOptions, purpose: Purpose) -> None:
        self._options, self._purpose, self._preset = options, purpose, purpose.preset or NO_PRESET
        self._stated = grid.stated_dims(options, purpose.per_axis or {}, self._preset)
        fewest, widest = (3, POINT_WIDTH) if purpose.as_points else (1, VOXEL_WIDTH)
        self.plan = _plan(start, options, range(fewest, POINT_WIDTH + 1), widest, may_be_points=True)
        self._recorded = grid.read_recorded(self.plan)

    def _are_voxels(self, rows: Rows | None = None) -> bool:
        """The answer is the whole file's, so that an empty frame is what the others are."""
        if self.plan.entry.holds_points:
            return False
        if self._purpose.as_points or self._recorded.is_own:
            return not self._purpose.as_points
        if self._purpose.floats_are_points and self._are_bare_floats():
            return False
        if rows and rows.wanted is None and rows.piece is ALL:
            return rows.are_whole
        if all(part.dtype.kind in "biu" for part in self.plan.parts or [self.plan.entry]):
            return True
        blocks = (block for window in Window.steps(self.plan) for block in read_blocks(window))
        return self.plan.entry.remember("is whole", lambda: all(map(is_whole, blocks)))

    def _are_bare_floats(self) -> bool:
        """Whether the file stores the coordinates as floats, and records no grid for them."""
        plan = self.plan
        parts = plan.parts[:3] or [plan.entry]
        are_floats = all((part.frame_type if part.is_ragged else part.dtype).kind == "f" for part in parts)
        return are_floats and plan.entry.root.has_types and not self._recorded.sizes

    @property
    def _voxel_grid(self) -> Recorded:
        if self._options.dims and self._options.shape:  # these two overrule the file
            return Recorded(batch_size=self._recorded.batch_size, attrs=self._recorded.attrs)
        return self._recorded

    @cached_property
    def _index(self) -> FrameIndex | None:
        plan, column = self.plan, self.plan.batch
        is_plain = not (column or plan.is_stacked) and plan.width > 1 and self._are_voxels()
        if is_plain and plan.width > grid.settle_dims(plan.width, False, self._voxel_grid, self._stated):
            column = plan.parts[0] if plan.parts else plan.column(0, plan.value_type)
        if column is None:
            return None
        return plan.entry.remember(("frames", column.path), lambda: FrameIndex.scan(plan, column))

    @cached_property
    def frame_count(self) -> int:
        """How many frames there are. Only a batch column has to be read for it."""
        if not (index := self._index):
            return self.plan.stored[0] if self.plan.is_stacked else 1
        if index.ids is not None:
            return len(index.ids)
        recorded = self._voxel_grid if self._are_voxels() else Recorded()
        stated = _batch_size(index.frames[-1:], recorded, self.plan.width + bool(self.plan.batch))
        return max(stated, grid.extent(index.frames[-1:]))

    def check_frames_are_numbered(self) -> None:
        """Refuse a batch column that leaves nearly all frames empty, as time stamps or one stray value do."""
        used = len(np.unique(self._index.frames)) if self._index else self.frame_count
        if self.frame_count > 1000 + 100 * used:
            raise DataError(
                f"Its batch numbers make {self.frame_count:,} frames, of which only {used:,} have any rows.",
                advice("Make each distinct value a frame with {batch_column}, or choose some with {frames}."),
            )

    def read(self, wanted: range | None = None) -> Reading:
        """The `wanted` frames, or all."""
        has_frames = wanted is not None and (self._index or self.plan.is_stacked)
        return self._interpret(Rows(self.plan, wanted, self._index) if has_frames else Rows(self.plan))

    def pieces(self, only_a_cloud: bool = False) -> Iterator[Piece]:
        """All the rows, in order. They are one piece if they are few, or if only the whole explains them.

        With `only_a_cloud`, voxels and points with frames are one piece too.
        """
        plan, total = self.plan, self.plan.stored[0]
        needs_all = plan.is_stacked or self._options.batch_column or has_packed_colour(plan)
        at_once = needs_all or total <= _FEWEST_PIECES * PIECE_ROWS or (only_a_cloud and plan.batch)
        if not at_once:
            for root in (plan.entry.root, *plan.entry.root.beside.values()):
                root.in_pieces = True
        if at_once or (only_a_cloud and self._are_voxels()):
            yield Piece(0, len((whole := self.read()).coords), whole)
            return
        frames = self.frame_count
        for first in range(0, total, PIECE_ROWS):
            rows = Rows(plan, piece=slice(first, min(first + PIECE_ROWS, total)))
            rows.frames = frames
            yield Piece(first, total, self._interpret(rows))

    def _interpret(self, rows: Rows) -> Reading:
        plan, purpose = self.plan, self._purpose
        if purpose.as_points and not rows.piece.start and self._recorded.covers(rows):
            remedy = Wording(*(f"Leave out {o}, or start from the points." for o in _POINT_OPTIONS))
            raise DataError(f"{plan.entry} is already voxels: it has {self._recorded}.", remedy)
        if self._are_voxels(rows):
            return self._voxels(rows)
        if purpose.needs_voxel_size and not (purpose.as_points or self._preset.voxel_size):
            cause = f"{plan.entry.label} holds points, not voxels{assembly.first_fraction(rows, ': ')}."
            raise NeedsVoxelSizeError(cause, advice("Give the size of a voxel with {voxel_size}."))
        return self._points(rows)

    def _frame_values(self, rows: Rows, frames: int) -> dict[str, np.ndarray]:
        return stacked_values(rows, frames if rows.wanted is None else self.frame_count)

    def _voxels(self, rows: Rows) -> Reading:
        options, recorded, stated = self._options, self._voxel_grid, self._stated
        columns = rows.width + (has_batch := rows.batch is not None)
        if not rows.width:  # MATLAB's [] has no columns either
            columns = recorded.dims(0) or (stated[1] if stated else 3)
        dims = grid.settle_dims(columns, has_batch, recorded, stated)
        is_named = len(self.plan.parts) > 1 and not self.plan.stored_width
        if rows.width > dims and is_named and not (options.columns or options.batch_column):
            cause = f"It has {rows.width} named axes, but the grid is {dims}-D."
            raise DataError(cause, advice("Choose some with {columns}."))
        coords = assembly.integer_rows(rows, 1 + dims)
        if rows.part.start and not has_batch:
            coords[:, 0] -= rows.part.start
        shape, origin = grid.settle_grid(coords[:, 1:], recorded, options, columns, self._preset)
        frames = _batch_size(coords[:, 0], recorded, columns) if rows.frames is None else rows.frames
        frames = frames if columns > dims else 1
        result = _on_grid(
            rows,
            recorded,
            self._purpose.with_features,
            coords=coords,
            spatial_shape=shape,
            batch_size=frames,
            grid_source=origin,
            frame_values=self._frame_values(rows, frames),
        )
        note = _frames_note(rows, frames, rows.width > dims) if columns > dims else "no batch column"
        return _finished(result, rows, recorded, "voxel", note)

    def _points(self, rows: Rows) -> Reading:
        if rows.width < 3 and rows.width + rows.count:
            is_flat = self.plan.entry.is_numeric and self.plan.entry.rank == 1
            found = f"{self.plan.entry} has {counted(rows.width, 'coordinate column')}"
            remedy = "Choose three with {columns}, or give {by_column} if the points run along the last axis."
            remedy = "Give the length of a row with {width}." if is_flat else remedy
            raise DataError(f"Points need x, y and z, but {found}.", advice(remedy))
        if (stated := self._stated) and stated[1] != 3:
            cause = advice(f"Points make a 3-D grid, but {stated[0]} is for {stated[1]} axes.")
            raise OptionError(cause, "Make them agree.")
        points, precision, names, stored = assembly.point_rows(rows, self._purpose.with_features)
        frames = 1 if rows.batch is None else grid.extent(rows.batch) if rows.frames is None else rows.frames
        shape, origin = grid.given_grid(self._options, self._preset, 3) or (None, None)
        result = Reading(
            coords=points,
            is_points=True,
            batch=rows.batch,
            precision=precision,
            spatial_shape=shape,
            batch_size=frames,
            grid_source=origin,
            frame_values=self._frame_values(rows, frames),
            attrs={"feature_names": names} if names else {},
            stored_columns=stored,
        )
        return _finished(result, rows, Recorded(), "point", _frames_note(rows, frames))


def read_rows(address: AddressLike, options: ReadOptions = NO_OPTIONS) -> Reading:
    """Integer rows for coalescing, in which no column is special. Only a stored result has labels."""
    options = replace(options, labels="")
    with opened(address, options) as start:
        widths, batched = range(1, ROW_WIDTH + 1), not options.columns
        try:
            plan = _plan(start, options, widths, ROW_WIDTH, may_be_points=False, batched=batched)
            plan.labels = stored_with(plan.entry, "labels")
            rows = Rows(plan)
        except ManyFramesError as error:  # coalescing takes no pattern
            raise error.with_remedy("Name one, as FILE::/path.") from None
        recorded = grid.read_recorded(rows.plan)
        if (columns := max(rows.width + (rows.batch is not None), 1)) > ROW_WIDTH:
            cause = f"It has {columns} index columns; the limit is {ROW_WIDTH}."
            raise DataError(cause, advice("Choose fewer with {columns}."))
        coords = assembly.integer_rows(rows, columns)
        batched = columns > 1 and (rows.batch is not None or recorded.dims(columns) == columns - 1)
        has_own_size = batched and not options.shape  # the frames are counted, whatever the grid
        shape, origin = grid.settle_grid(coords[:, has_own_size:], recorded, options, columns)
        if has_own_size:
            shape = (
                _batch_size(coords[:, 0], recorded, columns) if rows.frames is None else rows.frames,
                *shape,
            )
        result = _on_grid(rows, recorded, True, coords=coords, shape=shape, grid_source=origin)
        if batched:
            values = stacked_values(rows, shape[0]) if rows.wanted is None else {}
            result = replace(result, spatial_shape=shape[1:], batch_size=shape[0], frame_values=values)
        elif recorded.dims(columns) == columns:  # `shape` alone would not fix D
            result.attrs["spatial_shape"] = shape
        note = _frames_note(rows, shape[0], rows.batch is None) if batched else ""
        return _finished(result, rows, recorded, "row", note)


def _stored_halo(core: Entry | None) -> tuple[int, ...] | None:
    halo = core.parent.attribute("halo") if core and core.parent else None
    return None if halo is None else tuple(map(int, halo))


def _stored_ignore_label(plan: Arrangement) -> int | None:
    own = stored_with(plan.entry, "labels")
    if own and own.parent and plan.labels and own.address == plan.labels.address:
        return own.parent.attribute("ignore_label")
    return None
