"""Putting columns together as the arrays that the operations take, without changing a value."""

from itertools import chain
from math import prod

import numpy as np

from voxtool.core.categories import StoredColumns
from voxtool.core.errors import DataError, LimitError
from voxtool.core.limits import MAX_EXTENT
from voxtool.core.progress import report
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.raw import RawLabels
from voxtool.inputs.interpret import columns
from voxtool.inputs.interpret.arrangement import Arrangement
from voxtool.inputs.interpret.arrays import is_whole
from voxtool.inputs.interpret.rows import Rows, read_column
from voxtool.inputs.interpret.window import Window
from voxtool.inputs.options import advice
from voxtool.inputs.tree import Entry


def first_fraction(rows: Rows, lead: str) -> str:
    """`lead` and the first value that is not a whole number, in words; nothing if there is none."""
    for block in (block for block in rows.blocks if not is_whole(block)):
        with np.errstate(invalid="ignore"):
            row, column = divmod(int((block - np.floor(block) != 0).argmax()), block.shape[1])
        return f"{lead}row {row + (rows.piece.start or 0):,} has {block[row, column]!s}"
    return ""


def _index_type(block: np.ndarray) -> type[np.signedinteger]:
    """int32, unless the file has int64 or the values need it."""
    if block.dtype == np.int64:
        return np.int64
    if np.can_cast(block.dtype, np.int32):
        return np.int32
    largest = max(int(block.max(initial=0)), -int(block.min(initial=0)))
    if largest >= 2**63:
        cause = (
            f"It has a coordinate of {largest:.4g}; the limit is {MAX_EXTENT:,} (2**31 - 1) cells per axis."
        )
        raise LimitError(cause, advice("If these are points, give {voxel_size}."))
    return np.int32 if largest <= MAX_EXTENT else np.int64


def integer_rows(rows: Rows, width: int) -> np.ndarray:
    """`[N, width]` indices. A first column that the file lacks is the batch, or zeros."""
    if not rows.are_whole:
        cause = f"Coordinates on a grid must be whole numbers{first_fraction(rows, ', but ')}."
        raise DataError(cause, "If these are points, turn them into voxels with `voxtool voxelize`.")
    dtype = np.result_type(*map(_index_type, rows.blocks))
    first = rows.blocks[0]
    if first.shape[1] == width and first.dtype == dtype and first.flags.c_contiguous and first.flags.aligned:
        return first
    check_host_memory(rows.count * width * dtype.itemsize, f"Arranging {rows.count:,} rows")
    coords = np.zeros((rows.count, width), dtype)
    if rows.batch is not None:
        coords[:, 0] = rows.batch
    start = width - rows.width
    for block in rows.blocks:
        coords[:, start : start + block.shape[1]] = block
        start += block.shape[1]
    return coords


def _read_feature(window: Window, entry: Entry) -> np.ndarray:
    if not (entry.is_numeric or (entry.is_ragged and entry.frame_type.kind in "biufc")):
        raise entry.fault or DataError(f"{entry} is not numbers.", "Name another array.")
    return window.read(entry)


def _features(plan: Arrangement) -> list[Entry]:
    return [entry for entry in plan.features if entry not in (*plan.parts, plan.batch)]


def read_features(rows: Rows) -> tuple[np.ndarray | None, StoredColumns]:
    """Voxels' features as `[N, ...]`, and their columns. Several are put side by side."""
    entries = _features(rows.plan)
    arrays = [_read_feature(rows.window, entry) for entry in entries]
    tables = [values.reshape(rows.count, prod(values.shape[1:])) for values in arrays]
    stored: StoredColumns = ()
    for entry, table in zip(entries, tables, strict=True):
        stored += ((entry.name, table.dtype),) * table.shape[1]
    if len(arrays) > 1:
        return np.hstack(tables), stored
    return np.ascontiguousarray(arrays[0]) if arrays else None, stored


def read_labels(rows: Rows) -> np.ndarray | None:
    """Integers `[N]`. Those that were stored as floats or as bools become int32, or int64 if they must."""
    if not (entry := rows.plan.labels):
        return None
    if entry.fault:
        raise entry.fault if entry.root is rows.plan.entry.root else entry.fault.at(entry.root.file)
    if isinstance(entry, RawLabels):
        entry.fit(rows.window.total)
    values = rows.window.read(entry) if entry.is_numeric or entry.is_ragged else np.empty(0, "S")
    remedy = advice("Name one whole number for each point with {labels}.")
    if values.dtype.kind not in "biuf" or values.size != rows.count:
        raise DataError(f"The labels, {entry.address} ({entry.size_text}), are not one number a row.", remedy)
    values = np.ascontiguousarray(values.reshape(-1))
    if values.dtype.kind in "iu":
        return values
    with np.errstate(invalid="ignore"):
        labels = values.astype(np.int64)
    if (wrong := labels != values).any():
        row = wrong.argmax() + (rows.piece.start or 0)
        cause = f"The labels, {entry.address}, have {values[wrong.argmax()]!s} in row {row:,}."
        raise DataError(cause, remedy)
    return labels.astype(np.int32) if np.abs(values).max(initial=0).item() < 2**31 else labels


def _point_columns(
    window: Window, coordinates: list[np.ndarray], with_features: bool
) -> list[tuple[str, np.ndarray]]:
    """x, y, z and the features, with their names. Unless they were named, the other columns are features."""
    plan, is_chosen = window.plan, window.plan.options.features is not None
    blocks = list(zip([part.name for part in plan.parts] or [""], coordinates, strict=True))
    if not plan.options.columns and sorted(name.lower() for name, _ in blocks) == ["x", "y", "z"]:
        blocks.sort(key=lambda named: named[0].lower())
    named = [column for name, block in blocks for column in columns.expand(name, block)]
    if not with_features:
        return named[:3]
    if is_chosen:
        named, entries = named[:3], [entry for entry in plan.features if entry not in plan.parts[:3]]
    else:
        entries = [*plan.others, *(entry for entry in _features(plan) if entry not in plan.others)]
    for entry in entries:
        values = read_column(window, entry) if entry in plan.others else _read_feature(window, entry)
        if values.dtype.kind == "c":
            cause = f"{entry} is complex, and points' features are real."
            raise DataError(cause, lambda option: f"Leave it out with {option('features', '')}.")
        values = values if values.dtype.kind in "biuf" else values.astype(np.float32)  # bfloat16
        block = values.reshape(window.count, prod(values.shape[1:]))
        named += columns.expand(entry.name.strip() or "features", block)
    return named


def _column_names(rows: Rows, names: list[str]) -> list[str]:
    """No names where the file has only numbers for them, unless all the features were named."""
    plan = rows.plan
    if not columns.are_numbers([part.name for part in plan.parts]):
        return names
    is_chosen = plan.options.features or (plan.entry.name == columns.SCENE_COORDINATES and rows.width == 3)
    return ["x", "y", "z", *names[3:]] if is_chosen and not columns.are_numbers(names[3:]) else []


def point_rows(rows: Rows, with_features: bool) -> tuple[np.ndarray, str, list[str], StoredColumns]:
    """`[N, C]` floats that hold every column, x, y and z's precision, and the columns' names and types."""
    if not rows.width:
        return np.empty((0, 3)), "float64", [], ()
    pieces = (_point_columns(*piece, with_features) for piece in rows.pieces())
    named = next(pieces)
    kinds = [values.dtype for _, values in named]
    is_single = all(kind in (np.float16, np.float32) for kind in kinds[:3])
    dtype = np.result_type(*set(kinds)) if is_single else np.dtype(np.float64)
    dtype = dtype if dtype.itemsize <= 8 else np.dtype(np.float64)
    precision = "float32" if is_single else "float64"
    names = _column_names(rows, [name for name, _ in named])
    stored = tuple((name, values.dtype) for name, values in named)
    if not (rows.is_streamed or (rows.plan.features and len(named) > 3)):
        first = rows.blocks[0]
        if first.shape[1] == len(named) and first.dtype == dtype:
            return np.require(first, requirements=["C", "A"]), precision, names, stored
    check_host_memory(rows.count * len(named) * dtype.itemsize, f"Arranging {rows.count:,} points")
    points, done = np.empty((rows.count, len(named)), dtype), 0
    for piece in chain([named], pieces):
        _fill(points[done : (done := done + len(piece[0][1]))], [values for _, values in piece])
        if rows.is_streamed:
            report("Reading", done, rows.count)
    return points, precision, names, stored


def _fill(points: np.ndarray, values: list[np.ndarray]) -> None:
    """Copy each column of `values` into `points`."""
    step = max((1 << 15) // len(values), 256)  # rows that stay in the cache while each column is filled
    with np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, len(points), step):
            for index, column in enumerate(values):
                points[start : start + step, index] = column[start : start + step]
