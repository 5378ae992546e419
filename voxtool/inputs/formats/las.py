"""LAS and LAZ files, through laspy."""

import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import IO, Any

import numpy as np

from voxtool.core.extras import require
from voxtool.core.limits import check_rows
from voxtool.core.progress import report
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.files import check_length, damaged, parsing, size_of, truncated
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry, table_of

_STEP_POINTS = 1 << 20
_RECORD_HEADER_BYTES = 54


def _check_header(stream: IO[bytes]) -> None:
    """laspy trusts these two counts, and would allocate or loop for as long as they say."""
    check_length(stream, 227)
    stream.seek(96)
    offset, records = struct.unpack("<II", stream.read(8))
    check_length(stream, max(offset, records * _RECORD_HEADER_BYTES))
    stream.seek(0)


@contextmanager
def _decompressing() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if type(error).__name__ not in ("PanicException", "LazrsError"):  # the first is no Exception
            raise
        raise damaged(f"its compressed points are truncated or corrupt ({error})") from None


def _largest_chunk(stream: IO[bytes], header: Any) -> int:
    """The most points in a compressed chunk. lazrs trusts their table, and aborts if it cannot allocate."""
    lazrs = require("lazrs", "formats", "Reading LAZ")
    start, size = header.offset_to_point_data, size_of(stream)
    check_length(stream, start + 8)
    for place in (start, size - 8):  # a writer that cannot seek leaves -1, and the table's place at the end
        stream.seek(place)
        if (table := int.from_bytes(stream.read(8), "little", signed=True)) != -1:
            break
    if table <= start:  # no table, which only reading in order can do without
        return sys.maxsize
    check_length(stream, table + 8)
    stream.seek(table + 4)
    if int.from_bytes(stream.read(4), "little") > size or not (records := header.vlrs.get("LasZipVlr")):
        raise damaged("the description of its compressed chunks is corrupt")
    stream.seek(start)
    with _decompressing():
        chunks = lazrs.read_chunk_table(stream, lazrs.LazVlr(records[0].record_data))
    if sum(nbytes for _, nbytes in chunks) > size:
        raise damaged("its compressed chunks are said to be larger than the file")
    return max((points for points, _ in chunks), default=0)


@parsing()
def _read_points(laspy: Any, reader: Any) -> Any:
    header, done = reader.header, 0
    check_host_memory(header.point_count * header.point_format.size, f"Reading {header.point_count:,} points")
    points = laspy.ScaleAwarePointRecord.zeros(header.point_count, header=header)
    with _decompressing():
        for part in reader.chunk_iterator(_STEP_POINTS):
            points.array[done : done + len(part)] = part.array
            done += len(part)
            report("Reading", done, len(points))
    if done != len(points):
        raise truncated(f"its header says {len(points):,} points, but it has {done:,}")
    return points


def _read_field(points: Callable[[], Any], name: str) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(points()[name])


@parsing()
def read_las(stream: IO[bytes], _options: ReadOptions) -> Entry:
    """The points as a table, with x, y and z scaled, in float64."""
    laspy = require("laspy", "formats", "Reading LAS and LAZ")
    _check_header(stream)
    reader = laspy.open(stream, closefd=False, read_evlrs=False)
    header = reader.header
    check_rows(header.point_count, "points")
    if header.are_points_compressed and header.point_count:
        in_parallel = _largest_chunk(stream, header) <= _STEP_POINTS
        reader.laz_backend = laspy.LazBackend.LazrsParallel if in_parallel else laspy.LazBackend.Lazrs
        stream.seek(header.offset_to_point_data)
    else:
        check_length(stream, header.offset_to_point_data + header.point_count * header.point_format.size)
    points = cache(partial(_read_points, laspy, reader))
    probe = laspy.ScaleAwarePointRecord.zeros(1, header=header)
    table = table_of()
    for name in ["x", "y", "z", *list(header.point_format.dimension_names)[3:]]:
        sample, load = _read_field(lambda: probe, name), partial(_read_field, points, name)
        table.add(name, (header.point_count, *sample.shape[1:]), sample.dtype, load)
    return table
