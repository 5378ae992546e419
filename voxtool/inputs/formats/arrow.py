"""Parquet, Feather and Arrow files, and data frames in memory, through pyarrow."""

from collections.abc import Iterator
from typing import IO, Any

from voxtool.core.errors import DataError, first_line
from voxtool.core.extras import require
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.counts import is_padding
from voxtool.inputs.formats.files import parsing, size_of, truncated
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry

PARQUET, FEATHER = (b"PAR1",), (b"ARROW1", b"FEA1")
"""How the files start, and end. An Arrow stream has no such mark."""


def _check_end(stream: IO[bytes], marks: tuple[bytes, ...]) -> bool:
    """Whether the file starts with one of `marks`. If so, it must end with one."""
    starts = stream.read(8).startswith(marks)
    stream.seek(max(size_of(stream) - 8, 0))
    if starts and not stream.read().endswith(marks):
        raise truncated("the table's closing directory is missing")
    stream.seek(0)
    return starts


def _in_memory(table: Any, options: ReadOptions) -> Entry:
    from voxtool.inputs.formats.arrow_columns import arrow_table

    table.validate(full=True)  # Arrow's functions trust a list's offsets and a dictionary's indices.
    return arrow_table(table.schema, table.num_rows, table.column, options)


@parsing()
def read_parquet(stream: IO[bytes], options: ReadOptions) -> Entry:
    """A table whose columns are read only if they are used."""
    _, parquet = (require(name, "formats", "Reading Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    from voxtool.inputs.formats.arrow_columns import arrow_table

    _check_end(stream, PARQUET)
    file = parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True)
    schema = file.schema_arrow

    def load(index: int) -> Any:
        return file.read([name := schema.names[index]], use_threads=False)[name]

    def runs(name: str) -> Iterator[Any]:
        for group in range(file.num_row_groups):  # Arrow keeps what it has read of all that it is asked for.
            for batch in file.iter_batches(row_groups=[group], columns=[name], use_threads=False):
                yield batch[name]

    return arrow_table(schema, file.metadata.num_rows, load, options, runs)


@parsing()
def read_feather(stream: IO[bytes], options: ReadOptions) -> Entry:
    """A table in either version of Feather, the second of which is Arrow's file format, or in a stream."""
    arrow, feather = (require(name, "formats", "Reading Feather") for name in ("pyarrow", "pyarrow.feather"))
    check_host_memory(2 * size_of(stream), "Reading this table")
    if _check_end(stream, FEATHER):
        return _in_memory(feather.read_table(stream, use_threads=False), options)
    source = arrow.BufferReader(stream.read())
    tables = [arrow.ipc.open_stream(source).read_all()]
    while not is_padding(stream, source.tell()):  # A stream that was appended to starts again.
        tables.append(arrow.ipc.open_stream(source).read_all())
    return _in_memory(arrow.concat_tables(tables), options)


def is_data_frame(value: object) -> bool:
    """Whether `value` is a table in memory, such as pandas', Polars' or pyarrow's."""
    return hasattr(value, "__arrow_c_stream__")


def read_data_frame(frame: Any, options: ReadOptions) -> Entry:
    """A table in memory, as it would be read from a Parquet file."""
    arrow = require("pyarrow", "formats", "Reading a data frame")
    try:
        table = arrow.table(frame)
    except (arrow.ArrowException, ValueError, TypeError) as error:
        cause = f"It cannot be made an Arrow table: {first_line(error)}."
        raise DataError(cause, "Leave out the columns that hold mixed values or share a name.") from None
    return _in_memory(table, options)
