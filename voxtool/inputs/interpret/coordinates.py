"""Reading coordinates from any file: points or voxels, with their features and grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import Shape
from voxtool.core.limits import format_shape
from voxtool.inputs.address import Address, AddressLike
from voxtool.inputs.formats import opened
from voxtool.inputs.interpret import assembly, grid
from voxtool.inputs.interpret.arrays import fingerprint, stored_batch_ids
from voxtool.inputs.interpret.choose import POINT_WIDTH, ROW_WIDTH, VOXEL_WIDTH, choose_coordinates
from voxtool.inputs.interpret.grid import Recorded, Stated
from voxtool.inputs.interpret.rows import Rows
from voxtool.inputs.options import NO_OPTIONS, NO_PRESET, PresetGrid, ReadOptions, advice
from voxtool.inputs.tree import Entry, counted

_GRID_SOURCES = {"option": "from --shape", "preset": "the network's", "attribute": "from the file"}


class NeedsVoxelSizeError(DataError):
    """The input is points, and nothing says how large a voxel is."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Reading:
    """An input, with every question about its meaning settled. Values are not checked against the grid."""

    coords: np.ndarray
    """Voxels: int32 or int64 `[N, 1+D]`, batch first. Points: floats `[N, C]`, x, y, z and then the features.
    From `read_rows`: the integer columns as stored."""
    is_points: bool = False
    batch: np.ndarray | None = None
    """Each point's frame; None for one frame."""
    precision: str | None = None
    """The arithmetic that the points' x, y and z call for, whatever their features do."""
    features: np.ndarray | None = None
    spatial_shape: Shape | None = None
    batch_size: int | None = None
    shape: Shape | None = None
    """From `read_rows`: one extent per column."""
    grid_source: grid.GridSource | None = None
    batch_ids: np.ndarray | None = None
    source: str = ""
    """The file's base name and the dataset's path."""
    source_checksum: str = ""
    """Equal for equal data on an equal grid."""
    attrs: dict[str, Any] = field(default_factory=dict)
    """What a result made from this should store."""
    inputs: tuple[Address, ...] = ()
    """Every dataset that was read."""
    description: str = ""


def _finished(result: Reading, rows: Rows, recorded: Recorded, noun: str, frames_note: str) -> Reading:
    """`result` with its frames' names, its provenance and its description."""
    entry, features, file = rows.entry, rows.features, rows.entry.root.file
    ids = stored_batch_ids(entry) if rows.batch_ids is None else rows.batch_ids
    arrays = (result.coords, result.batch, result.features, ids)
    checksum = fingerprint(*arrays, result.precision, rows.frames, recorded, result.attrs)
    inputs = [Address(file, read.path) for read in (entry, *rows.parts, *rows.others)]
    columns = "columns " + " ".join(part.name for part in rows.parts) if rows.parts else ""
    notes = [counted(rows.count, noun), columns, frames_note]
    if not result.is_points:
        origin = _GRID_SOURCES.get(result.grid_source or "", "inferred")
        notes.append(f"grid {format_shape(result.shape or result.spatial_shape or ())} ({origin})")
    notes += [entry.note, "stored by column" * rows.by_column]
    if features:
        inputs.append(features.address)
        notes.append(f"features from {features.path if features.root.file == file else features.source}")
    source: dict[str, Any] = {"source": entry.source, "source_checksum": checksum}
    description = f"{entry.path}: " * bool(entry.parent) + ", ".join(filter(None, notes))
    attrs = source | result.attrs
    return replace(
        result, batch_ids=ids, attrs=attrs, inputs=tuple(inputs), description=description, **source
    )


def _frames_note(rows: Rows, frames: int, is_first: bool = False) -> str:
    column = f" by column {rows.batch_entry.name}" if rows.batch_entry else " (batch column first)" * is_first
    return counted(frames, "frame") + column


def _batch_size(rows: Rows, batch: np.ndarray, recorded: Recorded, columns: int) -> int:
    if rows.frames is not None:
        return rows.frames
    if recorded.name == "shape" and len(recorded.sizes) == columns:
        return recorded.sizes[0]
    return grid.extent(batch) if recorded.batch_size is None else recorded.batch_size


def _on_grid(rows: Rows, recorded: Recorded, with_features: bool, **fields: Any) -> Reading:
    """Voxels or rows, with their features and the recorded attributes that still hold."""
    features = assembly.read_features(rows) if with_features else None
    own_features = features is not None and rows.options.features is None
    attrs = {name: value for name, value in recorded.attrs.items() if name != "feature_names" or own_features}
    return Reading(features=features, attrs=attrs, **fields)


def _voxels(
    rows: Rows, recorded: Recorded, stated: Stated, preset: PresetGrid, with_features: bool
) -> Reading:
    options, has_batch = rows.options, rows.batch is not None
    if options.dims and options.shape:
        recorded = Recorded(batch_size=recorded.batch_size, attrs=recorded.attrs)
    columns = rows.width + has_batch
    if not rows.width:  # MATLAB's [] has no columns either
        columns = recorded.dims(0) or (stated[1] if stated else 3)
    dims = grid.settle_dims(columns, has_batch, recorded, stated)
    if rows.width > dims and len(rows.parts) > 1 and not (options.columns or options.batch_column):
        cause = f"It has {rows.width} named axes, but the grid is {dims}-D."
        raise DataError(cause, advice("Choose some with {columns}."))
    coords = assembly.integer_rows(rows, 1 + dims)
    shape, origin = grid.settle_grid(coords[:, 1:], recorded, options, columns, preset)
    frames = _batch_size(rows, coords[:, 0], recorded, columns) if columns > dims else 1
    result = _on_grid(
        rows,
        recorded,
        with_features,
        coords=coords,
        spatial_shape=shape,
        batch_size=frames,
        grid_source=origin,
    )
    note = _frames_note(rows, frames, rows.width > dims) if columns > dims else "no batch column"
    return _finished(result, rows, recorded, "voxel", note)


def _points(rows: Rows, stated: Stated, preset: PresetGrid, with_features: bool) -> Reading:
    if rows.width < 3 and rows.width + rows.count:
        raise DataError(
            f"Points need x, y and z, but {rows.entry} has {counted(rows.width, 'coordinate column')}.",
            advice("Choose three with {columns}, or give {by_column} if the points run along the last axis."),
        )
    if stated and stated[1] != 3:
        cause = advice(f"Points make a 3-D grid, but {stated[0]} is for {stated[1]} axes.")
        raise OptionError(cause, "Make them agree.")
    points, precision, names = assembly.point_rows(rows, with_features)
    frames = 1 if rows.batch is None else _batch_size(rows, rows.batch, Recorded(), 0)
    shape, origin = grid.given_grid(rows.options, preset, 3) or (None, None)
    result = Reading(
        coords=points,
        is_points=True,
        batch=rows.batch,
        precision=precision,
        spatial_shape=shape,
        batch_size=frames,
        grid_source=origin,
        attrs={"feature_names": names} if names else {},
    )
    return _finished(result, rows, Recorded(), "point", _frames_note(rows, frames))


def coordinates_in(
    start: Entry,
    options: ReadOptions,
    as_points: bool = False,
    per_axis: Mapping[str, Sequence[int]] | None = None,
    preset: PresetGrid | None = None,
    with_features: bool = True,
) -> Reading:
    """The points or voxels at or below `start`, for rulebooks, networks and voxelizing.

    `as_points` says that the user gave a voxel size. `per_axis` holds the per-axis options by name, as
    typed, since their lengths help to settle the number of axes.
    """
    preset = preset or NO_PRESET
    stated = grid.stated_dims(options, per_axis or {}, preset)
    entry = choose_coordinates(start, options, range(3 if as_points else 1, POINT_WIDTH + 1))
    rows = Rows(entry, options, POINT_WIDTH if as_points else VOXEL_WIDTH, may_be_points=True)
    recorded = grid.read_recorded(rows)
    if as_points and recorded.covers(rows):
        remedy = advice("Leave out {voxel_size}, or start from the points.")
        raise DataError(f"{entry} is already voxels: it has {recorded}.", remedy)
    if not as_points and (recorded.is_own or rows.are_whole):
        return _voxels(rows, recorded, stated, preset, with_features)
    if not as_points and not preset.voxel_size:
        cause = f"{entry.label} holds points, not voxels: {assembly.first_fraction(rows)}."
        raise NeedsVoxelSizeError(cause, advice("Give the size of a voxel with {voxel_size}."))
    return _points(rows, stated, preset, with_features)


def read_coordinates(address: AddressLike, options: ReadOptions = NO_OPTIONS, **purpose: Any) -> Reading:
    """A file's points or voxels. `purpose` holds the keywords of `coordinates_in`."""
    with opened(address, options) as start:
        return coordinates_in(start, options, **purpose)


def read_rows(address: AddressLike, options: ReadOptions = NO_OPTIONS) -> Reading:
    """Integer rows for coalescing, in which no column is special."""
    with opened(address, options) as start:
        entry = choose_coordinates(start, options, range(1, ROW_WIDTH + 1))
        rows = Rows(entry, options, ROW_WIDTH, may_be_points=False, batched=not options.columns)
        recorded = grid.read_recorded(rows)
        if (columns := max(rows.width + (rows.batch is not None), 1)) > ROW_WIDTH:
            cause = f"It has {columns} index columns; the limit is {ROW_WIDTH}."
            raise DataError(cause, advice("Choose fewer with {columns}."))
        coords = assembly.integer_rows(rows, columns)
        batched = columns > 1 and (rows.batch is not None or recorded.dims(columns) == columns - 1)
        has_own_size = batched and not options.shape  # the frames are counted, whatever the grid
        shape, origin = grid.settle_grid(coords[:, has_own_size:], recorded, options, columns)
        if has_own_size:
            shape = (_batch_size(rows, coords[:, 0], recorded, columns), *shape)
        result = _on_grid(rows, recorded, True, coords=coords, shape=shape, grid_source=origin)
        if batched:
            result = replace(result, spatial_shape=shape[1:], batch_size=shape[0])
        elif recorded.dims(columns) == columns:  # `shape` alone would not fix D
            result.attrs["spatial_shape"] = shape
        note = _frames_note(rows, shape[0], rows.batch is None) if batched else ""
        return _finished(result, rows, recorded, "row", note)
