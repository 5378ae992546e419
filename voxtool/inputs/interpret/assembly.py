"""Putting columns together as the arrays that the operations take, without changing a value."""

from itertools import product
from math import prod

import numpy as np

from voxtool.core.errors import DataError, LimitError
from voxtool.core.limits import MAX_EXTENT, format_shape
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.files import reading
from voxtool.inputs.interpret import columns
from voxtool.inputs.interpret.arrays import read_numbers
from voxtool.inputs.interpret.rows import Rows, is_whole, join_frames
from voxtool.inputs.options import advice


def first_fraction(rows: Rows) -> str:
    """The first value that is not a whole number, in words."""
    block = next(block for block in rows.blocks if not is_whole(block))
    with np.errstate(invalid="ignore"):
        row, column = divmod(int((block - np.floor(block) != 0).argmax()), block.shape[1])
    return f"row {row:,} has {block[row, column]!s}"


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
        cause = f"Coordinates on a grid must be whole numbers, but {first_fraction(rows)}."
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


def read_features(rows: Rows) -> np.ndarray | None:
    """The features as `[N, ...]`. Those of `[columns, N]` coordinates may be turned the same way."""
    if not (entry := rows.features) or entry in (*rows.parts, rows.batch_entry):
        return None
    with reading(entry.root.file):
        candidates = [values := join_frames(entry)[0] if entry.is_ragged else read_numbers(entry)]
        if entry.is_ragged:
            width = len(values) // rows.count if rows.count else 1
            candidates = [values.reshape(rows.count, width) if len(values) == rows.count * width else values]
        elif entry.is_from_matlab and values.ndim > 1:
            frames = range(len(rows.stored) - 1)
            candidates.insert(0, values.transpose([*frames, *range(values.ndim - 1, len(frames) - 1, -1)]))
        elif values.ndim == len(rows.stored) + 1 and (rows.by_column or values.shape[0] == 1):
            candidates.append(values.swapaxes(-1, -2))
        for values, stored in product(candidates, (rows.stored, (rows.count,))):
            if (
                values.shape[: len(stored)] == stored
                and values.dtype.kind not in "OS"
                and not values.dtype.names
            ):
                return np.ascontiguousarray(values.reshape(rows.count, *values.shape[len(stored) :]))
        raise DataError(
            f"The features, {entry}, do not have the coordinates' {format_shape(rows.stored)} rows.",
            lambda option: f"Name others with {option('features')}, or none with {option('features', '')}.",
        )


def _point_columns(rows: Rows, with_features: bool) -> list[tuple[str, np.ndarray]]:
    """x, y, z, the other columns and the features, with their names."""
    blocks = list(zip([part.name for part in rows.parts] or [""], rows.blocks, strict=True))
    if not rows.options.columns and sorted(name.lower() for name, _ in blocks) == ["x", "y", "z"]:
        blocks.sort(key=lambda named: named[0].lower())
    if with_features:
        blocks += [(entry.name.strip(), rows.read_column(entry)) for entry in rows.others]
        if (
            (entry := rows.features)
            and entry not in rows.others
            and (values := read_features(rows)) is not None
        ):
            if values.dtype.kind == "c":
                cause = f"{entry} is complex, and points' features are real."
                raise DataError(cause, lambda option: f"Leave it out with {option('features', '')}.")
            values = values if values.dtype.kind in "biuf" else values.astype(np.float32)  # bfloat16
            blocks.append((entry.name or "features", values.reshape(rows.count, prod(values.shape[1:]))))
    named = [column for name, block in blocks for column in columns.expand(name, block)]
    return named if with_features else named[:3]


def point_rows(rows: Rows, with_features: bool) -> tuple[np.ndarray, str, list[str]]:
    """`[N, C]` floats that hold every column, the precision that x, y, z call for, and the columns' names."""
    if not rows.width:
        return np.empty((0, 3)), "float64", []
    named = _point_columns(rows, with_features)
    kinds = [values.dtype for _, values in named]
    is_single = all(kind in (np.float16, np.float32) for kind in kinds[:3])
    dtype = np.result_type(*set(kinds)) if is_single else np.dtype(np.float64)
    dtype = dtype if dtype.itemsize <= 8 else np.dtype(np.float64)
    precision = "float32" if is_single else "float64"
    names = [] if columns.are_numbers([part.name for part in rows.parts]) else [name for name, _ in named]
    first = rows.blocks[0]
    if first.shape[1] == len(named) and first.dtype == dtype:
        return np.require(first, requirements=["C", "A"]), precision, names
    check_host_memory(rows.count * len(named) * dtype.itemsize, f"Arranging {rows.count:,} points")
    points = np.empty((rows.count, len(named)), dtype)
    step = max((1 << 15) // len(named), 256)  # rows that stay in the cache while each column is filled
    with np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, rows.count, step):
            for index, (_, values) in enumerate(named):
                points[start : start + step, index] = values[start : start + step]
    return points, precision, names
