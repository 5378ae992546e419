"""LAS and LAZ files, through laspy."""

import multiprocessing
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import IO, Any

import numpy as np

from voxtool.core.errors import FileError, LimitError
from voxtool.core.extras import require
from voxtool.core.limits import check_rows, format_bytes
from voxtool.core.progress import report
from voxtool.host.memory import address_space_left, check_host_memory
from voxtool.inputs.formats import files
from voxtool.inputs.formats.files import check_length, damaged, parsing, size_of
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry, counted, table_of

_STEP_POINTS = 1 << 20
_RECORD_HEADER_BYTES = 54
_DECODER_BYTES = 48 << 20
"""What lazrs and one step's points may allocate."""
_FIRST_PROCESS = os.getpid()


def _check_header(stream: IO[bytes]) -> None:
    """laspy trusts these two counts, and would allocate or loop for as long as they say."""
    check_length(stream, 227)
    stream.seek(96)
    offset, records = struct.unpack("<II", stream.read(8))
    check_length(stream, max(offset, records * _RECORD_HEADER_BYTES))
    stream.seek(0)


def _laszip(header: Any) -> bytes:
    """The record that says how the points are compressed."""
    if not (records := header.vlrs.get("LasZipVlr")):
        raise damaged("the description of its compressed points is missing")
    return records[0].record_data


@contextmanager
def _decompressing(laszip: bytes) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if type(error).__name__ not in ("PanicException", "LazrsError"):  # the first is no Exception
            raise
        if laszip[:1] == b"\1" or laszip[4:5] == b"\1":  # not in chunks, or by LASzip 1
            cause = f"This is an early kind of LAZ, which lazrs could not decode ({error})."
            raise FileError(cause, "Convert it with `laszip` or PDAL.") from None
        raise damaged(f"its compressed points cannot be decoded ({error})") from None


def _chunks(stream: IO[bytes], header: Any) -> list[int] | None:
    """The most points in each chunk. lazrs trusts their table, and aborts if it cannot allocate."""
    lazrs, laszip = require("lazrs", "formats", "Reading LAZ"), _laszip(header)
    start, size = header.offset_to_point_data, size_of(stream)
    if laszip[:1] == b"\1" or (size == start and not header.point_count):  # early LAZ has no chunks
        return None
    check_length(stream, start + 8)
    for place in (start, size - 8):  # a writer that cannot seek leaves -1, and the table's place at the end
        stream.seek(place)
        if (table := int.from_bytes(stream.read(8), "little", signed=True)) != -1:
            break
    if table <= start:  # no table, which only reading in order can do without
        return None
    check_length(stream, table + 8)
    stream.seek(table + 4)
    if int.from_bytes(stream.read(4), "little") > size:
        raise damaged("the description of its compressed chunks is corrupt")
    stream.seek(start)
    with _decompressing(laszip):
        chunks = lazrs.read_chunk_table(stream, lazrs.LazVlr(laszip))
    if sum(nbytes for _, nbytes in chunks) > size:
        raise damaged("its compressed chunks are said to be larger than the file")
    return [points for points, nbytes in chunks if nbytes >= header.point_format.size]


def _may_use_threads() -> bool:
    """lazrs aborts if a thread cannot start or allocate, and its pool does not survive a fork."""
    is_worker = multiprocessing.parent_process() is not None or os.getpid() != _FIRST_PROCESS
    return not is_worker and address_space_left() is None


def _prepare_laz(stream: IO[bytes], laspy: Any, reader: Any) -> None:
    header, count = reader.header, reader.header.point_count
    chunks = _chunks(stream, header)
    has_data = size_of(stream) > header.offset_to_point_data + 16 + header.point_format.size
    if chunks is None and has_data and not count and not header.number_of_evlrs:
        chunks = [0]
    if chunks and count <= sum(chunks[:-1]):
        cause = f"Its header's point count, {count:,}, is too low for its {counted(len(chunks), 'chunk')}."
        raise FileError(cause, "Repair the header, as `lasinfo -repair_counters` does, or export it again.")
    if chunks is not None and count > sum(chunks):
        raise damaged(f"its header's point count is {count:,}, but its chunks hold at most {sum(chunks):,}")
    in_parallel = chunks and len(chunks) > 1 and max(chunks) <= _STEP_POINTS and _may_use_threads()
    reader.laz_backend = laspy.LazBackend.LazrsParallel if in_parallel else laspy.LazBackend.Lazrs
    stream.seek(header.offset_to_point_data)


def _settle_count(stream: IO[bytes], header: Any) -> None:
    """Compare an uncompressed file's header with the room that its points have."""
    start, size, count = header.offset_to_point_data, size_of(stream), header.point_count
    after = [
        header.start_of_first_evlr * bool(header.number_of_evlrs),
        header.start_of_waveform_data_packet_record,
    ]
    end = min([size, *(place for place in after if place >= start)])
    found, rest = divmod(end - start, header.point_format.size)
    if found < count and not rest:
        raise files.fewer_points(count, found)
    check_length(stream, start + count * header.point_format.size)
    if found > count > 0:
        files.warn_of_more_points(count, found - count)
    elif found > count:  # the writer never came back to fill it in
        header.point_count = found
        files.doubt(
            f"Its header's point count is 0, so the {found:,} in the file were read.", "Export it again."
        )


@parsing()
def _read_points(laspy: Any, reader: Any) -> Any:
    header, done, step = reader.header, 0, _STEP_POINTS
    laszip = _laszip(header) if header.are_points_compressed else b""
    check_host_memory(header.point_count * header.point_format.size, f"Reading {header.point_count:,} points")
    points = laspy.ScaleAwarePointRecord.zeros(header.point_count, header=header)
    if laszip and (room := address_space_left()) is not None:
        step = max((1 << 20) // header.point_format.size, 1)
        if room < _DECODER_BYTES:
            needed, left = format_bytes(_DECODER_BYTES), format_bytes(max(room, 0))
            cause = f"Decoding LAZ needs {needed} of host memory, but {left} is available."
            raise LimitError(cause, "Raise the limit on memory (`ulimit -v`).")
    with _decompressing(laszip):
        for part in reader.chunk_iterator(step):
            points.array[done : done + len(part)] = part.array
            done += len(part)
            report("Reading", done, len(points))
    if done != len(points):
        raise files.fewer_points(len(points), done)
    return points


def _read_field(points: Callable[[], Any], name: str) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(points()[name])


def _read_axis(points: Callable[[], Any], name: str, table: Entry) -> np.ndarray:
    """A withheld point is deleted. It keeps its row, as NaN, so that labels and results still line up."""
    values, withheld = _read_field(points, name), _read_field(points, "withheld").astype(bool)
    if count := int(withheld.sum()):
        values[withheld], table.note = np.nan, f"{counted(count, 'withheld point')} dropped as not finite"
    return values


@parsing()
def read_las(stream: IO[bytes], options: ReadOptions) -> Entry:
    """The points as a table, with x, y and z scaled, in float64."""
    laspy = require("laspy", "formats", "Reading LAS and LAZ")
    _check_header(stream)
    reader = laspy.open(stream, closefd=False, read_evlrs=False)
    header = reader.header
    check_rows(header.point_count, "points")
    if header.are_points_compressed:
        _prepare_laz(stream, laspy, reader)
    else:
        _settle_count(stream, header)
    points = cache(partial(_read_points, laspy, reader))
    probe = laspy.ScaleAwarePointRecord.zeros(1, header=header)
    table = table_of()
    for name in ["x", "y", "z", *list(header.point_format.dimension_names)[3:]]:
        sample, load = _read_field(lambda: probe, name), partial(_read_field, points, name)
        if name in ("x", "y", "z") and not options.keep_withheld:
            load = partial(_read_axis, points, name, table)
        table.add(name, (header.point_count, *sample.shape[1:]), sample.dtype, load)
    return table
