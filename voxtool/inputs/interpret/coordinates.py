"""Reading coordinates from any file: points or voxels, with their features and grid."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import Shape, per_axis
from voxtool.inputs.address import Address
from voxtool.inputs.formats import open_node
from voxtool.inputs.formats.files import reading
from voxtool.inputs.interpret import assembly, grid
from voxtool.inputs.interpret.arrays import (
    find_features,
    fingerprint,
    read_numbers,
    source_of,
    stored_batch_ids,
)
from voxtool.inputs.interpret.choose import POINT_WIDTH, ROW_WIDTH, VOXEL_WIDTH, choose_coordinates
from voxtool.inputs.interpret.orientation import check_array, orient
from voxtool.inputs.interpret.rows import Rows, array_rows, is_whole, ragged_rows, spare_column, table_rows
from voxtool.inputs.options import NO_OPTIONS, PresetGrid, ReadOptions
from voxtool.inputs.tree import Node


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
    attrs: dict[str, Any] = field(default_factory=dict)
    """What a result made from this should store."""
    inputs: tuple[Address, ...] = ()
    """Every dataset that was read."""
    description: str = ""

    @property
    def source(self) -> str:
        """The file's base name and the dataset's path."""
        return self.attrs["source"]

    @property
    def source_checksum(self) -> str:
        """Equal for equal data on an equal grid."""
        return self.attrs["source_checksum"]


@dataclass
class _Input:
    """An open file, and the coordinates and features chosen in it."""

    file: Path
    node: Node
    features: tuple[Path, Node] | None
    options: ReadOptions

    def rows(self, widest: int, may_be_points: bool, batched: bool = True) -> Rows:
        """The rows. Floats that are not whole may be as wide as points, if `may_be_points`."""
        node, options = self.node, self.options
        if node.is_table or node.is_group:
            return table_rows(node, options, batched=batched)
        if options.columns:  # there may be any number to choose from
            widest = max(POINT_WIDTH, min((node.shape or (0,))[-2:]))
        widest_floats = max(widest, POINT_WIDTH) if may_be_points and node.dtype.kind == "f" else widest
        check_array(node, widest_floats, options)
        if node.is_ragged:
            return ragged_rows(node, options)
        values = read_numbers(node)
        values = values if values.dtype.kind in "iuf" else values.astype(np.float32)  # bfloat16
        if values.ndim == 1:
            return array_rows(node, values, False, options)
        features = self.features[1] if self.features else None
        by_column = orient(node, widest_floats, options, features)
        if values.shape[-1 - by_column] > widest and is_whole(values):
            by_column = orient(node, widest, options, features)
        rows = array_rows(node, values, by_column, options)
        if options.features and not self.features:
            self.features = self.file, spare_column(rows, options.features)
        return rows

    def recorded(self, rows: Rows) -> grid.Recorded:
        """What the file says about the grid of `rows`."""
        return grid.read_recorded(self.node, rows, self.features[1] if self.features else None)

    def read_features(self, rows: Rows) -> np.ndarray | None:
        """The features, one row for each of `rows`."""
        if not self.features or self.features[1] in (*rows.parts, rows.batch_node):
            return None
        with reading(self.features[0]):
            return assembly.align_features(self.features[1], rows)

    def finish(self, rows: Rows, result: Reading, recorded: grid.Recorded, notes: Sequence[str]) -> Reading:
        """`result` with its frames' names, its provenance and its description."""
        ids = stored_batch_ids(self.node) if rows.batch_ids is None else rows.batch_ids
        arrays = (result.coords, result.batch, result.features, ids)
        checksum = fingerprint(*arrays, result.precision, rows.frames, recorded, result.attrs)
        inputs = [Address(self.file, node.path) for node in (self.node, *rows.parts, *rows.others)]
        notes = [*notes, self.node.note, "stored by column" * rows.by_column]
        if rows.parts:
            notes.insert(1, "columns " + " ".join(node.name for node in rows.parts))
        if self.features:
            file, node = self.features
            inputs.append(Address(file, node.path))
            notes.append(f"features from {node.path if file == self.file else source_of(file, node)}")
        return replace(
            result,
            batch_ids=ids,
            attrs={"source": source_of(self.file, self.node), "source_checksum": checksum, **result.attrs},
            inputs=tuple(inputs),
            description=f"{self.node.path}: " * bool(self.node.parent) + ", ".join(filter(None, notes)),
        )


@contextmanager
def _opened(address: Any, options: ReadOptions, widths: range) -> Iterator[_Input]:
    address = Address.parse(address)
    with reading(address.file), ExitStack() as stack:
        node = choose_coordinates(open_node(address, options, stack), options, widths)
        yield _Input(address.file, node, find_features(node, address.file, options, stack), options)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _batch_note(rows: Rows, frames: int, is_first: bool = False) -> str:
    if rows.batch_node:
        return f"{_counted(frames, 'frame')} by column {rows.batch_node.name}"
    return _counted(frames, "frame") + " (batch column first)" * is_first


def _batch_size(rows: Rows, batch: np.ndarray, recorded: grid.Recorded, columns: int) -> int:
    if rows.frames is not None:
        return rows.frames
    if recorded.name == "shape" and len(recorded.sizes) == columns:
        return recorded.sizes[0]
    return grid.extent(batch) if recorded.batch_size is None else recorded.batch_size


def _kept(recorded: grid.Recorded, features: np.ndarray | None, options: ReadOptions) -> dict[str, Any]:
    """The recorded attributes that still hold."""
    own_features = features is not None and options.features is None
    return {name: value for name, value in recorded.attrs.items() if name != "feature_names" or own_features}


def _voxels(
    source: _Input,
    rows: Rows,
    recorded: grid.Recorded,
    stated: tuple[str, int] | None,
    preset: PresetGrid,
    features: np.ndarray | None,
) -> Reading:
    options, has_batch = source.options, rows.batch is not None
    if options.dims and options.shape:
        recorded = grid.Recorded(batch_size=recorded.batch_size, attrs=recorded.attrs)
    columns = rows.width + has_batch
    if not rows.width:  # MATLAB's [] has no columns either
        columns = recorded.dims(0) or (stated[1] if stated else 3)
    dims = grid.settle_dims(columns, has_batch, recorded, stated)
    if rows.width > dims and len(rows.parts) > 1 and not (options.columns or options.batch_column):
        raise DataError(
            f"It has {rows.width} named axes, but the grid is {dims}-D.\nChoose some with --columns."
        )
    coords = assembly.integer_rows(rows, 1 + dims)
    sizes, origin = grid.settle_grid(coords[:, 1:], recorded, options, preset, columns)
    frames = _batch_size(rows, coords[:, 0], recorded, columns) if columns > dims else 1
    result = Reading(
        coords=coords,
        features=features,
        spatial_shape=sizes,
        batch_size=frames,
        grid_source=origin,
        attrs=_kept(recorded, features, options),
    )
    batch_note = _batch_note(rows, frames, rows.width > dims) if columns > dims else "no batch column"
    return source.finish(
        rows, result, recorded, [_counted(rows.count, "voxel"), batch_note, grid.describe_grid(sizes, origin)]
    )


def _points(
    source: _Input, rows: Rows, stated: tuple[str, int] | None, preset: PresetGrid, with_features: bool
) -> Reading:
    options = source.options
    if rows.width < 3 and rows.width + rows.count:
        raise DataError(
            f"Points need x, y and z, but {source.node} has {_counted(rows.width, 'coordinate column')}.\n"
            "Choose three with --columns, or give --by-column if the points run along the last axis."
        )
    if stated and stated[1] != 3:
        raise OptionError(
            f"Points make a 3-D grid, but {stated[0]} is for {stated[1]} axes.\nMake them agree."
        )
    features = source.read_features(rows) if with_features else None
    extra = (source.features[1], features) if source.features and features is not None else None
    points, precision, names = assembly.point_rows(rows, extra, bool(options.columns), with_features)
    frames = 1 if rows.batch is None else _batch_size(rows, rows.batch, grid.Recorded(), 0)
    result = Reading(
        coords=points,
        is_points=True,
        batch=rows.batch,
        precision=precision,
        spatial_shape=per_axis("--shape", options.shape, 3, 0) if options.shape else preset.shape,
        batch_size=frames,
        grid_source="option" if options.shape else "preset" if preset.shape else None,
        attrs={"feature_names": names} if names else {},
    )
    notes = [_counted(rows.count, "point"), _batch_note(rows, frames)]
    return source.finish(rows, result, grid.Recorded(), notes)


def read_coordinates(
    address: "Address | str | Path",
    options: ReadOptions = NO_OPTIONS,
    *,
    as_points: bool = False,
    per_axis: Mapping[str, Sequence[int]] | None = None,
    preset: PresetGrid | None = None,
    with_features: bool = True,
) -> Reading:
    """Points or voxels, for rulebooks, networks and voxelizing.

    `as_points` says that the user gave a voxel size. `per_axis` holds the per-axis options by flag, as
    typed, since their lengths help to settle the number of axes.
    """
    preset = preset or PresetGrid()
    stated = grid.stated_dims(options, per_axis or {}, preset)
    with _opened(address, options, range(3 if as_points else 1, POINT_WIDTH + 1)) as source:
        rows = source.rows(POINT_WIDTH if as_points else VOXEL_WIDTH, may_be_points=True)
        recorded = source.recorded(rows)
        if as_points and recorded.covers(rows):
            raise DataError(
                f"{source.node} is already voxels: it has {recorded}.\n"
                "Leave out --voxel-size, or start from the points."
            )
        if not as_points and (recorded.is_own or all(map(is_whole, rows.blocks))):
            features = source.read_features(rows) if with_features else None
            return _voxels(source, rows, recorded, stated, preset, features)
        if not as_points and not preset.voxel_size:
            raise NeedsVoxelSizeError(
                f"{source.node.label} holds points, not voxels: {assembly.first_fraction(rows)}.\n"
                "Give the size of a voxel with --voxel-size."
            )
        return _points(source, rows, stated, preset, with_features)


def read_rows(address: "Address | str | Path", options: ReadOptions = NO_OPTIONS) -> Reading:
    """Integer rows for coalescing, in which no column is special."""
    with _opened(address, options, range(1, ROW_WIDTH + 1)) as source:
        rows = source.rows(ROW_WIDTH, may_be_points=False, batched=not options.columns)
        recorded = source.recorded(rows)
        columns = max(rows.width + (rows.batch is not None), 1)
        if columns > ROW_WIDTH:
            raise DataError(
                f"It has {columns} index columns; the limit is {ROW_WIDTH}.\nChoose fewer with --columns."
            )
        coords = assembly.integer_rows(rows, columns)
        batched = columns > 1 and (rows.batch is not None or recorded.dims(columns) == columns - 1)
        if batched and not options.shape:
            sizes, origin = grid.settle_grid(coords[:, 1:], recorded, options, PresetGrid(), columns)
            sizes = (_batch_size(rows, coords[:, 0], recorded, columns), *sizes)
        else:
            sizes, origin = grid.settle_grid(coords, recorded, options, PresetGrid(), columns)
        features = source.read_features(rows)
        attrs = _kept(recorded, features, options)
        if not batched and recorded.dims(columns) == columns:  # `shape` alone would not fix D
            attrs["spatial_shape"] = sizes
        result = Reading(
            coords=coords,
            features=features,
            shape=sizes,
            spatial_shape=sizes[1:] if batched else None,
            batch_size=sizes[0] if batched else None,
            grid_source=origin,
            attrs=attrs,
        )
        batch_note = _batch_note(rows, sizes[0], rows.batch is None) if batched else ""
        notes = [_counted(rows.count, "row"), batch_note, grid.describe_grid(sizes, origin)]
        return source.finish(rows, result, recorded, notes)
