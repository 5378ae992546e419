"""From an array or a table to rows: frames, named columns and the batch."""

from math import gcd, prod

import numpy as np

from voxtool.core.errors import DataError, FileError
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_ROWS, check_rows, format_shape
from voxtool.host.memory import check_host_memory
from voxtool.inputs.interpret import columns
from voxtool.inputs.interpret.arrays import find_features, read_numbers
from voxtool.inputs.interpret.choose import POINT_WIDTH, check_array, orient
from voxtool.inputs.options import ReadOptions, advice
from voxtool.inputs.tree import Entry, listing, table_of


def is_whole(values: np.ndarray) -> bool:
    """Whether every value is a whole number. Points show what they are in their first few."""
    if values.dtype.kind != "f":
        return True
    step = max((1 << 16) // max(prod(values.shape[1:]), 1), 1)
    parts = (values[start : start + step] for start in range(0, len(values), step))
    with np.errstate(invalid="ignore"):
        return all((part - np.floor(part) == 0).all() for part in parts)


def join_frames(entry: Entry) -> tuple[np.ndarray, np.ndarray]:
    """Variable-length rows end to end, and their lengths."""
    dtype, frames = entry.frame_type, entry.read()
    if dtype.hasobject:
        raise DataError(f"{entry} is not rows of numbers.", "Name another dataset.")
    if not dtype.isnative:
        cause = f"{entry.path} has big-endian variable-length rows, which h5py reads wrongly."
        raise FileError(cause, "Save it in little-endian order.")
    parts = [np.empty(0, dtype), *(frame for frame in frames if len(frame))]
    return np.concatenate(parts), np.fromiter(map(len, frames), np.int64, len(frames))


def _ragged_width(entry: Entry, lengths: np.ndarray, width: int | None) -> int:
    divisor = gcd(*lengths.tolist())
    fitting = [other for other in ([width] if width else range(3, POINT_WIDTH + 1)) if not divisor % other]
    if len(fitting) == 1:
        return fitting[0]
    flat = "flat lists, which do not say how many values make a row"
    cause = f"The frames of {entry.path} are {f'not whole rows of {width} values' if width else flat}."
    raise DataError(cause, advice("Give a row's length with {width}."))


def _row_count(column: Entry) -> int:
    count = columns.length(column)
    return (column.shape or (1,))[0] if count is None else count


def _is_feature(entry: Entry, table: Entry, first: Entry) -> bool:
    if entry.is_ragged:
        return first.is_ragged and entry.shape == first.shape and entry.frame_type.kind in "biuf"
    if not entry.is_numeric or entry.dtype.kind == "c" or first.is_ragged:
        return False
    return table.is_table or columns.length(entry) == _row_count(first)


def _not_numbers(entry: Entry) -> DataError:
    return DataError(f"{entry} is not a column of numbers.", advice("Name others with {columns}."))


class Rows:
    """The coordinates in `entry`, one point or voxel to a row, before it is known which.

    Whole numbers may have `widest` columns, and floats as many as points if they `may_be_points`.
    Unless they are `batched`, a column called `batch` has no meaning of its own.
    """

    stored: Shape
    """How the rows lie in the file: `(N,)`, or `(B, N)` for frames."""
    batch: np.ndarray | None = None
    batch_ids: np.ndarray | None = None
    batch_entry: Entry | None = None
    frames: int | None = None
    """How many there are, where the file's shape or `batch_ids` says so."""
    lengths: np.ndarray | None = None
    """Each frame's rows, where they are of variable length."""
    by_column = False
    stored_width = 0
    """How many columns an array has, where `parts` were picked from it by number."""

    def __init__(
        self, entry: Entry, options: ReadOptions, widest: int, may_be_points: bool, batched: bool = True
    ) -> None:
        self.entry, self.options, self.features = entry, options, find_features(entry, options)
        self.blocks: list[np.ndarray] = []
        """The coordinate columns, in `[N, k]` blocks of their stored types."""
        self.parts: list[Entry] = []
        """The named column behind each block."""
        self.others: list[Entry] = []
        """The other numeric columns."""
        if entry.is_table or entry.is_group:
            self._read_table(entry, options.batch_column, batched=batched)
        elif entry.is_ragged:
            self._read_ragged()
        else:
            self._read_array(widest, may_be_points)
        if self.batch is None and len(self.stored) == 2:
            check_rows(self.stored[0], "frames")
            self.frames = self.stored[0]
            self.batch = (np.arange(self.count) // max(self.stored[1], 1)).astype(np.int32)

    @property
    def count(self) -> int:
        """The number of rows."""
        return len(self.blocks[0])

    @property
    def width(self) -> int:
        """The number of coordinate columns, a separate batch aside."""
        return sum(block.shape[1] for block in self.blocks)

    @property
    def are_whole(self) -> bool:
        """Whether every coordinate is a whole number."""
        return all(map(is_whole, self.blocks))

    def _split(self, lengths: np.ndarray) -> None:
        check_rows(int(lengths.sum()))
        self.lengths, self.frames = lengths, len(lengths)
        self.batch = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)

    def _read_ragged(self) -> None:
        """Variable-length rows are frames. Each holds records, or a flattened `[n, width]` array."""
        values, lengths = join_frames(entry := self.entry)
        if names := values.dtype.names:
            self._read_table(table_of((name, values[name]) for name in names), self.options.batch_column)
        elif values.dtype.kind in "iuf":
            width = _ragged_width(entry, lengths, self.options.width)
            self._take_array(values.reshape(-1, width))
            lengths, entry.note = lengths // width, f"rows of width {width}"
        else:
            raise DataError(f"{entry} is not rows of numbers.", "Name another dataset.")
        if self.batch is None:
            self._split(lengths)

    def _read_array(self, widest: int, may_be_points: bool) -> None:
        entry, options = self.entry, self.options
        if options.columns:  # there may be any number to choose from
            widest = max(POINT_WIDTH, min((entry.shape or (0,))[-2:]))
        widest_floats = max(widest, POINT_WIDTH) if may_be_points and entry.dtype.kind == "f" else widest
        check_array(entry)
        self.by_column = orient(entry, widest_floats, options, self.features)
        check_rows(prod((shape := entry.shape or ())[:-2]) * max(shape[-2:]))
        values = read_numbers(entry)
        values = values if values.dtype.kind in "iuf" else values.astype(np.float32)  # bfloat16
        values = values[:, None] if values.ndim == 1 else values
        if values.shape[-1 - self.by_column] > widest and is_whole(values):
            self.by_column = orient(entry, widest, options, self.features)
        self._take_array(values.swapaxes(-1, -2) if self.by_column else values)
        if options.features and not self.features:
            spare = {column.name: column for column in self.others}
            if options.features not in spare:
                cause = (
                    f"The features, {options.features}, are not among the other columns: {listing(spare)}."
                )
                raise DataError(cause, "Columns are numbered from 0.")
            self.features = spare[options.features]

    def _take_array(self, values: np.ndarray) -> None:
        """An array's columns have only numbers for names."""
        entry, named, batch = self.entry, self.options.columns, self.options.batch_column
        flat = values.reshape(prod(values.shape[:-1]), width := values.shape[-1])
        name = batch or "batch"
        beside = (
            columns.optional_column(entry.parent, name) if entry.parent and not name.isdecimal() else None
        )
        if named or (batch and not beside):
            table = table_of((str(index), flat[:, index]) for index in range(width))
            table.file, self.stored_width = entry.root.file, width
            self._read_table(table, None if beside else batch, named or tuple(table.names()))
        else:
            self.blocks = [flat]
        self.stored = values.shape[:-1]
        if beside and beside is not entry and (batch or columns.length(beside) == len(flat)):
            self._read_batch(beside)
            if not (named or batch) and width > 3 and np.all(self.batch == flat[:, 0]) and is_whole(flat):
                self.batch = self.batch_entry = None  # the first column is the batch already

    def _read_table(
        self, table: Entry, batch_column: str | None, names: tuple[str, ...] = (), batched: bool = True
    ) -> None:
        parts = [columns.column(table, name) for name in names or self.options.columns]
        parts = parts or columns.default_columns(table)
        batch = columns.optional_column(table, "batch") if batched and not batch_column else None
        batch = columns.column(table, batch_column) if batch_column else batch
        self.parts = parts = [part for part in parts if part is not batch]
        if not parts:
            raise DataError("No column is left for the coordinates.", advice("Name them with {columns}."))
        for part in parts:
            if part.fault or not (part.dtype.kind in "biuf" or part.is_ragged) or part.shape is None:
                raise part.fault or _not_numbers(part)
        self.stored = (_row_count(parts[0]),) if table.shape is None else table.shape
        if len(self.stored) not in (1, 2):
            cause = f"{table.label} is a table of rank {len(self.stored)}."
            raise DataError(cause, "Save it as rows, or frames of rows.")
        check_rows(count := prod(self.stored))
        check_host_memory(
            sum(prod(n.shape or ()) * n.dtype.itemsize for n in parts), f"Reading {count:,} rows"
        )
        for part in parts:
            self.blocks.append(block := self.read_column(part))
            if block.dtype.kind not in "biuf" or (
                block.shape[1] != 1 and part.name.lower() in ("x", "y", "z")
            ):
                raise _not_numbers(part)
        if batch and (batch_column or batch.shape != ()):
            self._read_batch(batch)
        rest = (entry for entry in table.members() if entry is not batch and entry not in parts)
        self.others = [entry for entry in rest if _is_feature(entry, table, parts[0])]

    def read_column(self, entry: Entry) -> np.ndarray:
        """A column's values as `[N, k]`."""
        if entry.is_ragged:
            values, lengths = join_frames(entry)
            if not self.blocks:
                self._split(lengths)
                self.stored = values.shape
            elif self.lengths is None or not np.array_equal(lengths, self.lengths):
                cause = f"The frames of {entry.path} differ in length from the other columns'."
                raise DataError(cause, "Check the file.")
        else:
            values = entry.read()
            if self.lengths is not None and values.shape == self.lengths.shape:
                values = np.repeat(values, self.lengths)  # one value for each frame
        if values.shape[: len(self.stored)] == self.stored:
            return values.reshape(prod(self.stored), prod(values.shape[len(self.stored) :]))
        if values.size == prod(self.stored) == columns.length(entry):
            return values.reshape(-1, 1)
        cause = f"{entry} does not have the {format_shape(self.stored)} rows of the other columns."
        raise DataError(cause, advice("Choose columns of one length with {columns}."))

    def _read_batch(self, entry: Entry) -> None:
        is_text, is_named = entry.dtype.kind in "SUT", self.options.batch_column
        if entry.fault and not (is_text and is_named):
            raise entry.fault
        values = self.read_column(entry) if entry.is_numeric or entry.is_ragged or is_text else None
        if values is None or values.shape[1] != 1 or values.dtype.kind == "c":
            remedy = advice("Name a column of numbers or text with {batch_column}.")
            raise DataError(f"{entry} cannot number frames.", remedy)
        values = values[:, 0]
        if is_named:
            if is_text:
                values = (np.strings.encode(values) if values.dtype.kind in "UT" else values).astype("S")
            elif (gaps := np.isnan(values)).any():
                raise DataError(f"{entry.path} is NaN in row {gaps.argmax():,}.", "Give every row a frame.")
            self.batch_ids, values = np.unique(values, return_inverse=True)
        elif (
            is_text
            or not is_whole(values)
            or values.min(initial=0) < 0
            or int(values.max(initial=0)) >= MAX_ROWS
        ):
            cause = f"{entry.path} must hold frame numbers from 0."
            raise DataError(cause, lambda option: f"To number it, add {option('batch_column', entry.name)}.")
        self.batch, self.batch_entry = values.astype(np.int32), entry
        self.frames = None if self.batch_ids is None else len(self.batch_ids)
