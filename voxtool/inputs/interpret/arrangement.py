"""How the coordinates lie in their file: which columns, which way round, and how frames are told apart."""

from math import gcd, prod
from typing import Any

import numpy as np

from voxtool.core.errors import DataError
from voxtool.core.geometry import Shape
from voxtool.inputs.interpret import columns, sources
from voxtool.inputs.interpret.arrays import is_whole
from voxtool.inputs.interpret.choose import POINT_WIDTH, check_array, orient, stored_orientation
from voxtool.inputs.options import ReadOptions, advice
from voxtool.inputs.tree import Entry, table_of

RAGGED_STEP = 256
"""How many variable-length rows are looked through at a time."""
_USUAL_WIDTH = 16
"""Few points have more values than this."""


class Column(Entry):
    """One column of the coordinates' array, or one field of their variable-length records."""

    key: int | str


class _Unflattened(Entry):
    """A flat array, as rows of the width that the user gave."""

    def __init__(self, flat: Entry, width: int) -> None:
        rows, rest = divmod((flat.shape or (0,))[0], width)
        if rest:
            raise DataError(f"{flat} is not whole rows of {width} values.", advice("Check {width}."))
        super().__init__(
            flat.name, flat.parent, (rows, width), flat.dtype, lambda: flat.read().reshape(-1, width)
        )
        self.root, self.by_column, self.note = flat.root, False, f"rows of width {width}"
        self._flat, self._rows, self._width = flat, range(rows), width

    def attribute(self, name: str) -> Any:
        return self._flat.attribute(name)

    def read_part(self, part: slice) -> np.ndarray:
        rows, width = self._rows[part], self._width
        return self._flat.read_part(slice(rows.start * width, rows.stop * width)).reshape(-1, width)


def not_numbers(entry: Entry) -> DataError:
    """The error for a column that cannot be a coordinate."""
    return DataError(f"{entry} is not a column of numbers.", advice("Name others with {columns}."))


def _ragged_width(entry: Entry) -> int:
    """The only width that fits every flattened frame. It is usually known after the first few."""
    divisor, fitting = 0, list(range(3, POINT_WIDTH + 1))
    for start in range(0, (entry.shape or (0,))[0], RAGGED_STEP):
        divisor = gcd(divisor, *map(len, entry.read_part(slice(start, start + RAGGED_STEP))))
        if len(fitting := [width for width in fitting if not divisor % width]) == 1:
            return fitting[0]
    cause = f"The frames of {entry.path} are flat lists, which do not say how many values make a row."
    raise DataError(cause, advice("Give a row's length with {width}."))


def _row_count(column: Entry) -> int:
    count = columns.length(column)
    return (column.shape or (1,))[0] if count is None else count


def _is_feature(entry: Entry, table: Entry, first: Entry) -> bool:
    if columns.is_row_index(entry):
        return False
    if entry.is_ragged:
        return first.is_ragged and entry.shape == first.shape and entry.frame_type.kind in "biuf"
    if not entry.is_numeric or entry.dtype.kind == "c" or first.is_ragged:
        return False
    return table.is_table or columns.length(entry) == _row_count(first)


class Arrangement:
    """The plan for reading the coordinates in `entry`. Making it reads next to nothing.

    Whole numbers may have `widest` columns, and floats as many as points if they `may_be_points`.
    Unless they are `batched`, a column called `batch` has no meaning of its own.
    If it `is_scene`, its colours are features.
    """

    stored: Shape
    """How the rows lie in the file: `(N,)`, or `(B, N)` for frames, or `(B,)` for `ragged` ones."""
    ragged: Entry | None = None
    """The variable-length rows whose lengths are the frames'."""
    stored_width = 0
    """The values to a row in `entry`, if it is an array or flattened frames."""
    by_column = False
    batch: Entry | None = None
    """The column that numbers or names the frames."""
    _most_parts: int | None = None

    def __init__(
        self,
        entry: Entry,
        options: ReadOptions,
        widest: int,
        may_be_points: bool,
        batched: bool = True,
        is_scene: bool = False,
    ) -> None:
        if entry.ambiguity:
            raise entry.ambiguity
        if options.width and entry.is_numeric and entry.rank == 1:
            entry = _Unflattened(entry, options.width)
        self.entry, self.options = entry, options
        self.parts: list[Entry] = []
        """The coordinate columns; none if they are all of an array's."""
        self.others: list[Entry] = []
        """The other numeric columns."""
        self.features = sources.usual_features(entry, is_scene) if options.features is None else []
        named = sources.split_sources(options.features)
        is_table = entry.is_table or entry.is_group
        table = entry if is_table else self._ragged_table() if entry.is_ragged else None
        if table is None:
            if named and not named[0].isdecimal():  # their length helps to orient the array
                self.features = [sources.find_source(entry, None, "features", named[0], options)]
            self._plan_array(widest, may_be_points)
        numbers = [name for name in (*named, options.labels) if name and name.isdecimal()]
        if table is None:
            # Of points whose features were chosen, only three more columns are used.
            self._most_parts = 3 if widest == POINT_WIDTH and options.features is not None else None
            faults = {} if self.by_column else entry.take_column_faults()
            if self._find_batch_beside() or options.columns or numbers or faults:
                table = self._column_table({str(i): (i, self.value_type) for i in range(self.stored_width)})
                for index, fault in faults.items():
                    table.member(str(index)).fault = fault
        self.features = [
            sources.find_source(entry, table, "features", n, options) for n in named
        ] or self.features
        self.labels = sources.stored_with(entry, "labels") if options.labels is None else None
        if options.labels:
            self.labels = sources.find_source(entry, table, "labels", options.labels, options)
            self.labels.missing = None  # The file's own number for "no label" stays.
        if table:
            self._plan_table(table, batched)
        if self.labels in self.features:
            if named:
                raise DataError(f"{self.labels} cannot be both labels and features.", "Name it as one only.")
            self.features = []

    @property
    def value_type(self) -> np.dtype:
        """The type of an array's or of flattened frames' values."""
        return self.entry.frame_type if self.entry.is_ragged else self.entry.dtype

    @property
    def is_stacked(self) -> bool:
        """Whether the first axis in the file runs over frames, and not over rows."""
        return len(self.stored) == 2 or self.ragged is not None

    @property
    def width(self) -> int:
        """The number of coordinate columns, a separate batch aside."""
        sizes = (
            1 if columns.length(part) else prod((part.shape or ())[len(self.stored) :]) for part in self.parts
        )
        return sum(sizes) if self.parts else self.stored_width

    def check_orientation(self) -> None:
        """Refuse three or four long rows that only a guess tells from points stored by column."""
        entry, options = self.entry, self.options
        is_open = not (self.by_column or self.parts or self.features or options.width or entry.is_ragged)
        looks_turned = is_open and self.stored[-1] in (3, 4) and self.stored_width > _USUAL_WIDTH
        if looks_turned and stored_orientation(entry) is None:
            count, width = self.stored[-1], self.stored_width
            raise DataError(
                f"{entry} could be {width} points stored by column, or {count} points of {width} values.",
                lambda option: f"Give {option('by_column', True)} or {option('width', width)}.",
            )

    def column(self, key: int | str, dtype: np.dtype, table: Entry | None = None) -> Column:
        """A column of the array, by number, or a field of the variable-length records."""
        column = Column(str(key), table or self.entry, (*self.stored, *dtype.shape), dtype.base)
        column.key = key
        return column

    def _column_table(self, keys: dict[str, tuple[int | str, np.dtype]]) -> Entry:
        table = table_of()
        table.file = self.entry.root.file
        for key, dtype in keys.values():
            table.adopt(self.column(key, dtype, table))
        return table

    def _ragged_table(self) -> Entry | None:
        """Variable-length rows are frames. Each holds records, or a flattened `[n, width]` array."""
        entry = self.ragged = self.entry
        self.stored, dtype = entry.shape or (), entry.frame_type
        if dtype.names and not dtype.hasobject:
            return self._column_table({name: (name, dtype[name]) for name in dtype.names})
        if dtype.kind not in "iuf":
            raise DataError(f"{entry} is not rows of numbers.", "Name another dataset.")
        return None

    def _plan_array(self, widest: int, may_be_points: bool) -> None:
        entry, options, shape = self.entry, self.options, self.entry.shape or ()
        if entry.is_ragged:
            known = options.width or entry.row_width
            self.stored_width = known or entry.remember("width", lambda: _ragged_width(entry))
            entry.note = f"rows of width {self.stored_width}"
            return
        check_array(entry)
        if options.columns:  # there may be any number to choose from
            widest = max(POINT_WIDTH, min(shape[-2:]))
        spare = [name for name in (*sources.split_sources(options.features), options.labels) if name]
        widest += sum(name.isdecimal() for name in spare)
        widest_floats = max(widest, POINT_WIDTH) if may_be_points and entry.dtype.kind == "f" else widest
        features = self.features[0] if self.features else None
        self.by_column = orient(entry, widest_floats, options, features)
        if entry.rank > 1 and shape[-1 - self.by_column] > widest and all(map(is_whole, entry.parts())):
            self.by_column = orient(entry, widest, options, features)
        turned = (
            (*shape, 1) if entry.rank == 1 else (*shape[:-2], *shape[:-3:-1]) if self.by_column else shape
        )
        self.stored, self.stored_width = turned[:-1], turned[-1]

    def _find_batch_beside(self) -> bool:
        """Take the batch from beside an array. Returns whether it must be one of its columns instead."""
        entry, named = self.entry, self.options.batch_column
        name = named or "batch"
        beside = (
            columns.optional_column(entry.parent, name) if entry.parent and not name.isdecimal() else None
        )
        if beside and beside.path != entry.path and (named or columns.length(beside) == prod(self.stored)):
            self.batch = beside
        return bool(named) and not beside

    def _plan_table(self, table: Entry, batched: bool) -> None:
        options, taken = self.options, (*self.features, self.labels)
        if options.batch_column and not self.batch:
            self.batch = columns.column(table, options.batch_column)
        elif batched and not self.batch and (found := columns.optional_column(table, "batch")):
            self.batch = found if found.shape != () else None
        parts = [columns.column(table, name) for name in options.columns]
        if not parts:
            spare = [column for column in table.members() if column not in (*taken, self.batch)]
            numbered = spare[: self._most_parts] if self.stored_width else []
            parts = numbered or columns.default_columns(table)
        self.parts = parts = [part for part in parts if part is not self.batch]
        if not parts:
            raise DataError("No column is left for the coordinates.", advice("Name them with {columns}."))
        for part in parts:
            if part.fault or not (part.dtype.kind in "biuf" or part.is_ragged) or part.shape is None:
                raise part.fault or not_numbers(part)
        if table is self.entry:
            self.stored = (_row_count(parts[0]),) if table.shape is None else table.shape
            self.ragged = parts[0] if parts[0].is_ragged else None
        if len(self.stored) not in (1, 2):
            cause = f"{table.label} is a table of rank {len(self.stored)}."
            raise DataError(cause, "Save it as rows, or frames of rows.")
        for part in parts:
            own = (part.shape or ())[len(self.stored) :]
            if sum(size > 1 for size in own) > 1 or (len(own) == 1 == len(parts) and own[0] > POINT_WIDTH):
                remedy = advice("If each row is a frame, name it as FILE::/path, with {width} if it is flat.")
                raise DataError(f"{part} has more than one point in a row.", remedy)
        rest = (entry for entry in table.members() if entry not in (self.batch, self.labels, *parts))
        self.others = [entry for entry in rest if _is_feature(entry, table, parts[0])]
