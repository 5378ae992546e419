"""From an array or a table to rows: frames, named columns and the batch."""

from dataclasses import dataclass, field
from math import gcd, prod

import numpy as np

from voxtool.core.errors import DataError, FileError
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_ROWS, check_rows, format_shape
from voxtool.host.memory import check_host_memory
from voxtool.inputs.interpret import columns
from voxtool.inputs.interpret.choose import POINT_WIDTH
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Node, listing, table_of


@dataclass
class Rows:
    """Coordinates, one point or voxel to a row, before it is known which."""

    blocks: list[np.ndarray]
    """The coordinate columns, in `[N, k]` blocks of their stored types."""
    stored: Shape
    """How the rows lie in the file: `(N,)`, or `(B, N)` for frames."""
    parts: list[Node] = field(default_factory=list)
    """The named column behind each block."""
    others: list[Node] = field(default_factory=list)
    """The other numeric columns."""
    batch: np.ndarray | None = None
    frames: int | None = None
    """How many there are, where the file's shape or `batch_ids` says so."""
    lengths: np.ndarray | None = None
    """Each frame's rows, where they are of variable length."""
    batch_ids: np.ndarray | None = None
    batch_node: Node | None = None
    by_column: bool = False
    picked: list[int] = field(default_factory=list)
    """The columns that were taken, where an array's were chosen by number."""
    stored_width: int = 0
    """How many columns they were chosen from."""

    def split(self, lengths: np.ndarray) -> None:
        """Number the frames that have these lengths."""
        check_rows(int(lengths.sum()))
        self.lengths, self.frames = lengths, len(lengths)
        self.batch = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)

    @property
    def count(self) -> int:
        """The number of rows."""
        return len(self.blocks[0])

    @property
    def width(self) -> int:
        """The number of coordinate columns, a separate batch aside."""
        return sum(block.shape[1] for block in self.blocks)


def is_whole(values: np.ndarray) -> bool:
    """Whether every value is a whole number. Points show what they are in their first few."""
    if values.dtype.kind != "f":
        return True
    step = max((1 << 16) // max(prod(values.shape[1:]), 1), 1)
    parts = (values[start : start + step] for start in range(0, len(values), step))
    with np.errstate(invalid="ignore"):
        return all((part - np.floor(part) == 0).all() for part in parts)


def join_frames(node: Node, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Variable-length rows end to end, and their lengths."""
    dtype = node.frame_type
    if dtype.hasobject:
        raise DataError(f"{node} is not rows of numbers.\nName another dataset.")
    if not dtype.isnative:
        raise FileError(
            f"{node.path} has big-endian variable-length rows, which h5py reads wrongly.\n"
            "Save it in little-endian order."
        )
    parts = [np.empty(0, dtype), *(frame for frame in frames if len(frame))]
    return np.concatenate(parts), np.fromiter(map(len, frames), np.int64, len(frames))


def _ragged_width(node: Node, lengths: np.ndarray, options: ReadOptions) -> int:
    divisor = gcd(*lengths.tolist())
    fitting = [width for width in range(3, POINT_WIDTH + 1) if not divisor % width]
    if options.width and divisor % options.width:
        raise DataError(
            f"The frames of {node.path} are not whole rows of {options.width} values.\nCheck --width."
        )
    if not options.width and len(fitting) != 1:
        raise DataError(
            f"The frames of {node.path} are flat lists, which do not say how many values make a row.\n"
            "Give --width N."
        )
    return options.width or fitting[0]


def ragged_rows(node: Node, options: ReadOptions) -> Rows:
    """Variable-length rows as frames. Each holds records, or a flattened `[n, width]` array."""
    values, lengths = join_frames(node, node.read())
    if values.dtype.names:
        rows = table_rows(table_of((name, values[name]) for name in values.dtype.names), options)
    elif values.dtype.kind in "iuf":
        width = _ragged_width(node, lengths, options)
        rows, lengths = array_rows(node, values.reshape(-1, width), False, options), lengths // width
        node.note = f"rows of width {width}"
    else:
        raise DataError(f"{node} is not rows of numbers.\nName another dataset.")
    if rows.batch is None:
        rows.split(lengths)
    return rows


def array_rows(node: Node, values: np.ndarray, by_column: bool, options: ReadOptions) -> Rows:
    """An array's rows. Its columns have only numbers for names."""
    values = values[:, None] if values.ndim == 1 else values.swapaxes(-1, -2) if by_column else values
    stored, width = values.shape[:-1], values.shape[-1]
    flat = values.reshape(prod(stored), width)
    name = options.batch_column or "batch"
    beside = columns.optional_column(node.parent, name) if node.parent and not name.isdecimal() else None
    if options.columns or (options.batch_column and not beside):
        table = table_of((str(index), flat[:, index]) for index in range(width))
        rest = tuple(index for index in table.names() if index != options.batch_column)
        named = [columns.column(table, name) for name in options.columns or rest]
        rows = table_rows(table, ReadOptions(batch_column=None if beside else options.batch_column), named)
        rows.picked, rows.stored_width = [int(part.name) for part in rows.parts], width
    else:
        rows = Rows([flat], stored)
    rows.stored, rows.by_column = stored, by_column
    if beside and beside is not node and (options.batch_column or columns.length(beside) == len(flat)):
        _set_batch(rows, beside, options)
        is_copy = width > 3 and np.all(rows.batch == flat[:, 0]) and is_whole(flat)
        if is_copy and not (options.columns or options.batch_column):
            rows.batch = rows.batch_node = None  # the first column is the batch already
    _set_frames(rows)
    return rows


def spare_column(rows: Rows, number: str) -> Node:
    """One of an array's columns that was not picked."""
    for node in rows.others:
        if node.name == number:
            return node
    raise DataError(
        f"--features {number} is not among the other columns: {listing(node.name for node in rows.others)}.\n"
        "Columns are numbered from 0."
    )


def _set_frames(rows: Rows) -> None:
    if len(rows.stored) == 2 and rows.batch is None:
        check_rows(rows.stored[0], "frames")
        rows.frames = rows.stored[0]
        rows.batch = (np.arange(rows.count) // max(rows.stored[1], 1)).astype(np.int32)


def read_column(node: Node, rows: Rows) -> np.ndarray:
    """A column's values as `[N, k]`."""
    if node.is_ragged:
        values, lengths = join_frames(node, node.read())
        if not rows.blocks:
            rows.split(lengths)
            rows.stored = values.shape
        elif rows.lengths is None or not np.array_equal(lengths, rows.lengths):
            raise DataError(
                f"The frames of {node.path} differ in length from the other columns'.\nCheck the file."
            )
    else:
        values = node.read()
        if rows.lengths is not None and values.shape == rows.lengths.shape:
            values = np.repeat(values, rows.lengths)  # one value for each frame
    if values.shape[: len(rows.stored)] == rows.stored:
        return values.reshape(prod(rows.stored), prod(values.shape[len(rows.stored) :]))
    if values.size == prod(rows.stored) == columns.length(node):
        return values.reshape(-1, 1)
    raise DataError(
        f"{node} does not have the {format_shape(rows.stored)} rows of the other columns.\n"
        "Choose columns of one length with --columns."
    )


def _are_frame_numbers(values: np.ndarray) -> bool:
    return is_whole(values) and values.min(initial=0) >= 0 and int(values.max(initial=0)) < MAX_ROWS


def _set_batch(rows: Rows, node: Node, options: ReadOptions) -> None:
    is_text = node.dtype.kind in "SUT"
    if node.fault and not (is_text and options.batch_column):
        raise DataError(node.fault)
    values = read_column(node, rows) if node.is_numeric or node.is_ragged or is_text else None
    if values is None or values.shape[1] != 1 or values.dtype.kind == "c":
        raise DataError(
            f"{node} cannot number frames.\nName a column of numbers or text with --batch-column."
        )
    values = values[:, 0]
    if options.batch_column:
        if is_text:
            values = (np.strings.encode(values) if values.dtype.kind in "UT" else values).astype("S")
        elif np.isnan(values).any():
            raise DataError(
                f"{node.path} is NaN in row {np.isnan(values).argmax():,}.\nGive every row a frame."
            )
        rows.batch_ids, values = np.unique(values, return_inverse=True)
    elif is_text or not _are_frame_numbers(values):
        raise DataError(
            f"{node.path} must hold frame numbers from 0.\nTo number it, add --batch-column {node.name}."
        )
    rows.batch, rows.batch_node = values.astype(np.int32), node
    rows.frames = None if rows.batch_ids is None else len(rows.batch_ids)


def table_rows(
    table: Node, options: ReadOptions, parts: list[Node] | None = None, batched: bool = True
) -> Rows:
    """A table's rows. Unless `batched`, a column called `batch` has no meaning of its own."""
    parts = (
        parts or [columns.column(table, name) for name in options.columns] or columns.default_columns(table)
    )
    if options.batch_column:
        batch: Node | None = columns.column(table, options.batch_column)
    else:
        batch = columns.optional_column(table, "batch") if batched else None
    parts = [node for node in parts if node is not batch]
    if not parts:
        raise DataError("No column is left for the coordinates.\nName them with --columns.")
    for node in parts:
        if node.fault or not (node.dtype.kind in "biuf" or node.is_ragged) or node.shape is None:
            raise DataError(node.fault or f"{node} is not a column of numbers.\nName others with --columns.")
    stored = (_row_count(parts[0]),) if table.shape is None else table.shape
    if len(stored) not in (1, 2):
        raise DataError(
            f"{table.label} is a table of rank {len(stored)}.\nSave it as rows, or frames of rows."
        )
    check_rows(prod(stored))
    check_host_memory(
        sum(prod(n.shape or ()) * n.dtype.itemsize for n in parts), f"Reading {prod(stored):,} rows"
    )
    rows = Rows([], stored, parts)
    for node in parts:
        rows.blocks.append(block := read_column(node, rows))
        if block.dtype.kind not in "biuf" or (block.shape[1] != 1 and node.name.lower() in ("x", "y", "z")):
            raise DataError(f"{node} is not a column of numbers.\nName others with --columns.")
    if batch and not (batch.shape == () and not options.batch_column):
        _set_batch(rows, batch, options)
    _set_frames(rows)
    rest = (node for node in table.members() if node is not batch and node not in parts)
    rows.others = [node for node in rest if _is_feature(node, table, parts[0])]
    return rows


def _row_count(column: Node) -> int:
    count = columns.length(column)
    return (column.shape or (1,))[0] if count is None else count


def _is_feature(node: Node, table: Node, first: Node) -> bool:
    if node.is_ragged:
        return first.is_ragged and node.shape == first.shape and node.frame_type.kind in "biuf"
    if not node.is_numeric or node.dtype.kind == "c" or first.is_ragged:
        return False
    return table.is_table or columns.length(node) == _row_count(first)
