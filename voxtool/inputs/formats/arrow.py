"""Feather and Parquet tables, through pyarrow."""

from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np

from voxtool.core.errors import DataError
from voxtool.core.extras import require
from voxtool.core.limits import check_rows
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.files import parsing, size_of, truncated
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry, table_of

PARQUET, FEATHER = (b"PAR1",), (b"ARROW1", b"FEA1")
"""How the files start, and end."""


def _check_end(stream: IO[bytes], marks: tuple[bytes, ...]) -> None:
    starts = stream.read(8).startswith(marks)
    stream.seek(max(size_of(stream) - 8, 0))
    if starts and not stream.read().endswith(marks):
        raise truncated("the table's closing directory is missing")
    stream.seek(0)


def _numpy_type(arrow: Any, kind: Any) -> np.dtype | None:
    """None for what cannot be a coordinate, a feature, a label or a frame's name."""
    types = arrow.types
    if types.is_dictionary(kind):
        return _numpy_type(arrow, kind.value_type)
    if types.is_fixed_size_list(kind):
        inner = _numpy_type(arrow, kind.value_type)
        return np.dtype((inner, (kind.list_size,))) if inner is not None and inner.kind in "biuf" else None
    if types.is_temporal(kind) and kind.bit_width in (32, 64):
        return np.dtype(f"i{kind.bit_width // 8}")
    if types.is_string(kind) or types.is_large_string(kind):
        return np.dtype("T")
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.bit_width // 8}")
    return np.dtype(bool) if types.is_boolean(kind) else np.dtype(float) if types.is_decimal(kind) else None


@parsing()
def _values(arrow: Any, load: Callable[[], Any], name: str, dtype: np.dtype) -> np.ndarray:
    """A missing number is NaN, which makes a column of integers one of floats."""
    column = load().combine_chunks()
    column = column.dictionary_decode() if arrow.types.is_dictionary(column.type) else column
    if column.null_count and (dtype.shape or dtype.kind == "T"):
        row = column.is_null().index(True).as_py()
        raise DataError(f"The column {name} has no value in row {row:,}.", "Fill it in, or remove that row.")
    if dtype.kind == "T":
        return np.array(column.to_pylist(), dtype)
    flat = column.flatten() if dtype.shape else column
    if not arrow.types.is_floating(flat.type):
        flat = flat.cast(arrow.from_numpy_dtype(dtype.base), safe=False)
        flat = flat.cast(arrow.float64(), safe=False) if flat.null_count else flat
    return flat.to_numpy(zero_copy_only=False, writable=True).reshape(len(column), *dtype.shape)


def _table(arrow: Any, schema: Any, count: int, load: Callable[[str], Any]) -> Entry:
    check_rows(count)
    table = table_of()
    for field in schema:
        dtype = _numpy_type(arrow, field.type)
        if dtype is not None and not field.name.startswith("__index_level_"):  # pandas' row index
            values = partial(_values, arrow, partial(load, field.name), field.name, dtype)
            table.add(field.name, (count, *dtype.shape), dtype.base, values)
    return table


@parsing()
def read_parquet(stream: IO[bytes], _options: ReadOptions) -> Entry:
    """A table whose columns are read only if they are used."""
    arrow, parquet = (require(name, "formats", "Reading Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    _check_end(stream, PARQUET)
    file = parquet.ParquetFile(stream, pre_buffer=False)
    count = file.metadata.num_rows
    return _table(arrow, file.schema_arrow, count, lambda name: file.read([name], use_threads=False)[name])


@parsing()
def read_feather(stream: IO[bytes], _options: ReadOptions) -> Entry:
    """A table in either version of Feather; the second is Arrow's own file format."""
    arrow, feather = (require(name, "formats", "Reading Feather") for name in ("pyarrow", "pyarrow.feather"))
    _check_end(stream, FEATHER)
    check_host_memory(2 * size_of(stream), "Reading this table")
    table = feather.read_table(stream, use_threads=False)
    return _table(arrow, table.schema, table.num_rows, table.column)
