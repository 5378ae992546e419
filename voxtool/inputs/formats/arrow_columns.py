"""Arrow's column types as arrays: numbers, text, lists, tensors and structs, however they are encoded."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from voxtool.core.errors import DataError
from voxtool.core.geometry import Shape
from voxtool.core.limits import check_rows
from voxtool.inputs.formats.files import damaged, parsing
from voxtool.inputs.formats.forward import ForwardRows
from voxtool.inputs.options import ReadOptions, advice
from voxtool.inputs.tree import Entry, table_of

_Load = Callable[[], Any]
_Runs = Callable[[], Iterator[Any]]
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType, pa.FixedSizeListType)
_WIDEST_ROW = 64
"""Lists that nearly all have one length, up to this, are meant to be rows, and so the others are faulty."""


def _plain_type(kind: Any) -> Any:
    """The type of the values, whatever encodes or wraps them."""
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return _plain_type(kind.value_type)
    return _plain_type(kind.storage_type) if isinstance(kind, pa.BaseExtensionType) else kind


def _plain(column: Any) -> Any:
    """`column` as one array of its `_plain_type`."""
    if isinstance(column, pa.ChunkedArray):
        chunks = [_plain(chunk) for chunk in column.chunks] or [pa.array([], _plain_type(column.type))]
        return pa.concat_arrays(chunks) if len(chunks) > 1 else chunks[0]
    if isinstance(column.type, pa.DictionaryType):
        return _plain(column.dictionary).take(column.indices)
    if isinstance(column.type, pa.RunEndEncodedType):
        return _plain(pc.run_end_decode(column))
    if column.type in (pa.string_view(), pa.binary_view()):  # few of Arrow's functions take these
        return pa.array(column.to_pylist(), pa.large_string() if column.type in _TEXT else pa.large_binary())
    return _plain(column.storage) if isinstance(column.type, pa.BaseExtensionType) else column


def _number_type(kind: Any) -> np.dtype | None:
    """The type of the numbers in a column, or in its lists. None if it holds anything else."""
    kind, types = _plain_type(kind), pa.types
    if isinstance(kind, _LISTS):
        return _number_type(kind.value_type)
    if types.is_temporal(kind) and kind.bit_width in (32, 64):
        return np.dtype(f"i{kind.bit_width // 8}")
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.bit_width // 8}")
    return np.dtype(bool) if types.is_boolean(kind) else np.dtype(float) if types.is_decimal(kind) else None


def _lengths(lists: Any) -> np.ndarray:
    """Each list's length, or -1 where it is null."""
    return lists.value_lengths().fill_null(-1).to_numpy(zero_copy_only=False)


def _row_shape(column: Any) -> Shape | None:
    """The shape of each row's value. None if its lists differ in length."""
    if not isinstance(column.type, _LISTS):
        return ()
    lengths = _lengths(column)
    length = getattr(column.type, "list_size", int(lengths.max(initial=0)))
    inner = _row_shape(_plain(column.flatten()))
    return None if inner is None or (lengths[lengths >= 0] != length).any() else (length, *inner)


def _numbers(column: Any, dtype: np.dtype, shape: Shape) -> np.ndarray:
    """`[rows, *shape]`. A missing number is NaN, which makes a column of integers one of floats."""
    if shape:
        present = _numbers(_plain(column.flatten()), dtype, shape[1:])
        present = present.reshape(len(column) - column.null_count, *shape)
        if not column.null_count:
            return present
        values = np.full((len(column), *shape), np.nan, present.dtype if present.dtype.kind == "f" else float)
        values[_lengths(column) >= 0] = present
        return values
    if not pa.types.is_floating(column.type):
        column = column.cast(pa.from_numpy_dtype(dtype), safe=False)
        column = column.cast(pa.float64(), safe=False) if column.null_count else column
    return column.to_numpy(zero_copy_only=False, writable=True)


def _text(column: Any, name: str, dtype: str) -> np.ndarray:
    if column.null_count:
        row = column.is_null().index(True).as_py()
        raise DataError(f"The column {name} has no value in row {row:,}.", "Fill it in, or remove that row.")
    return np.array(column.to_pylist(), dtype)


def _frames(lists: Any, dtype: np.dtype, inner: Shape) -> np.ndarray:
    """Each list as a flat array, as h5py gives variable-length rows."""
    flat = _numbers(_plain(lists.flatten()), dtype, inner).reshape(-1)
    ends = np.cumsum(_lengths(lists).clip(0)) * prod(inner)
    return np.fromiter(np.split(flat, ends), object, len(lists))


class _Numbers(Entry):
    """A column of single numbers that its file can also give in `runs` of rows."""

    def __init__(self, runs: _Runs, *entry: Any) -> None:
        super().__init__(*entry)
        self._forward = ForwardRows(lambda: (_numbers(_plain(run), self.dtype, ()) for run in runs()))

    @parsing()
    def read_part(self, part: slice) -> np.ndarray:
        rows = range((self.shape or (0,))[0])[part]
        return self._forward.read(rows) if self.root.in_pieces and rows else super().read_part(part)


class _Table:
    """Makes the entries of one table of `count` rows. If `lists_are_frames`, each row is a frame."""

    def __init__(self, count: int, lists_are_frames: bool) -> None:
        self.root, self._count, self._lists_are_frames = table_of(), count, lists_are_frames

    def _add(self, name: str, shape: Shape, dtype: Any, read: Callable[[], np.ndarray]) -> Entry:
        return self.root.add(name, (self._count, *shape), dtype, parsing()(read))

    def add(self, name: str, declared: Any, load: _Load, runs: _Runs | None = None) -> None:
        """Add a column. Only lists, whose shape no schema gives, are read for it."""
        kind, dtype = _plain_type(declared), _number_type(declared)
        if isinstance(kind, pa.StructType):
            fields = cache(lambda: load().flatten())
            for index, field in enumerate(kind):
                self.add(f"{name}.{field.name}", field.type, partial(lambda at: _plain(fields()[at]), index))
        elif kind in _TEXT or kind in _BYTES or isinstance(kind, pa.FixedSizeBinaryType):
            text_type = "T" if kind in _TEXT else "S"
            self._add(name, (), text_type, lambda: _text(load(), name, text_type))
        elif dtype is None:
            self.root.adopt(Entry(name, self.root, (self._count,))).note = f"Arrow's {kind}"
        elif isinstance(declared, pa.FixedShapeTensorType):
            self._add_tensor(name, declared, dtype, load)
        elif isinstance(kind, _LISTS):
            self._add_lists(name, load(), dtype)
        else:
            entry = name, self.root, (self._count,), dtype, parsing()(lambda: _numbers(load(), dtype, ()))
            self.root.adopt(_Numbers(runs, *entry) if runs else Entry(*entry))

    def _add_tensor(self, name: str, kind: Any, dtype: np.dtype, load: _Load) -> None:
        stored = tuple(kind.shape)
        order = kind.permutation or range(len(stored))

        def read() -> np.ndarray:
            values = _numbers(load(), dtype, (prod(stored),)).reshape(self._count, *stored)
            return values.transpose(0, *(1 + axis for axis in order))

        self._add(name, tuple(stored[axis] for axis in order), dtype, read)

    def _add_lists(self, name: str, lists: Any, dtype: np.dtype) -> None:
        shape, inner, lengths = _row_shape(lists), _row_shape(_plain(lists.flatten())), _lengths(lists)
        if shape is not None and not self._lists_are_frames:
            self._add(name, shape, dtype, partial(_numbers, lists, dtype, shape))
            return
        usual = int(np.median(lengths)) if len(lengths) else 0
        odd = np.flatnonzero((lengths != usual) & (lengths >= 0))
        are_rows = inner == () and 1 < usual <= _WIDEST_ROW and len(odd) <= len(lengths) // 10
        if are_rows and not self._lists_are_frames:
            self.root.adopt(entry := Entry(name, self.root, (self._count, usual), dtype))
            cause = f"The column {name} has {lengths[odd[0]]} values in row {odd[0]:,}, and {usual} in most."
            entry.fault = DataError(cause, advice("Correct that row, or name other columns with {features}."))
        elif inner is None or len(inner) > 1:
            self.root.adopt(Entry(name, self.root, (self._count,))).note = "lists of lists"
        else:
            ragged = np.dtype(object, metadata={"vlen": dtype})
            self._add(name, (), ragged, partial(_frames, lists, dtype, inner)).row_width = sum(inner)


def _index_names(schema: Any) -> list[str]:
    """The columns that hold a pandas data frame's index."""
    with suppress(ValueError, KeyError, TypeError):
        return list(json.loads((schema.metadata or {})[b"pandas"])["index_columns"])
    return []


def arrow_table(
    schema: Any,
    count: int,
    load: Callable[[int], Any],
    options: ReadOptions,
    runs: Callable[[str], Iterator[Any]] | None = None,
) -> Entry:
    """A table of `count` rows. `load` gives a column by number, and `runs` gives it in parts, by name."""

    def column(index: int) -> Any:
        if len(values := _plain(load(index))) != count:
            raise damaged(f"the column {schema.names[index]} has {len(values):,} of the {count:,} rows")
        return values

    check_rows(count)
    lists = {field.name.lower() for field in schema if isinstance(_plain_type(field.type), _LISTS)}
    axes = {name.lower() for name in options.columns} if len(options.columns) > 1 else {"x", "y"}
    table = _Table(count, axes <= lists or bool(options.width))
    for index, field in enumerate(schema):
        table.add(field.name, field.type, partial(column, index), runs and partial(runs, field.name))
    index_names = _index_names(schema)
    for entry in table.root.members():
        entry.is_index = entry.name in index_names
    return table.root
