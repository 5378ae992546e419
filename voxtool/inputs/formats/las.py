"""LAS and LAZ files, through laspy."""

import struct
from collections.abc import Callable
from functools import cache, partial
from typing import IO, Any

import numpy as np

from voxtool.core.errors import LimitError
from voxtool.core.extras import require
from voxtool.core.limits import check_rows, format_bytes
from voxtool.core.progress import report
from voxtool.host.memory import address_space_left, check_host_memory
from voxtool.inputs.formats import laz
from voxtool.inputs.formats.counts import fewer_points, is_padding, settle_count
from voxtool.inputs.formats.files import check_length, parsing, size_of, warn_about_file
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry, counted, table_of

_RECORD_HEADER_BYTES = 54
_DECODER_BYTES = 48 << 20
"""What lazrs and one step's points may allocate."""


def _check_header(stream: IO[bytes]) -> None:
    """laspy trusts these two counts, and would allocate or loop for as long as they say."""
    check_length(stream, 227)
    stream.seek(96)
    offset, records = struct.unpack("<II", stream.read(8))
    check_length(stream, max(offset, records * _RECORD_HEADER_BYTES))
    stream.seek(0)


def _settle_count(stream: IO[bytes], header: Any, options: ReadOptions) -> None:
    """Compare an uncompressed file's header with the room that its points have."""
    start, size, count = header.offset_to_point_data, size_of(stream), header.point_count
    after = [
        header.start_of_first_evlr * bool(header.number_of_evlrs),
        header.start_of_waveform_data_packet_record,
    ]
    end = min([size, *(place for place in after if place >= start)])
    found, rest = divmod(end - start, header.point_format.size)
    if found < count and not rest:
        raise fewer_points(count, found)
    check_length(stream, start + count * header.point_format.size)
    if found == count or is_padding(stream, start + count * header.point_format.size):
        return
    if count or options.extra_points:
        header.point_count = settle_count(count, found - count, options)
    else:  # The writer never came back to fill it in.
        header.point_count = found
        cause = f"Its header's point count is 0, so the {found:,} in the file were read."
        warn_about_file(cause, "Export it again.")


@parsing()
def _read_points(
    stream: IO[bytes], laspy: Any, reader: Any, chunks: list[laz.Chunk], options: ReadOptions
) -> Any:
    header, done, step = reader.header, 0, laz.STEP_POINTS
    laszip = laz.laszip_record(header) if header.are_points_compressed else b""
    check_host_memory(header.point_count * header.point_format.size, f"Reading {header.point_count:,} points")
    points = laspy.ScaleAwarePointRecord.zeros(header.point_count, header=header)
    if laszip and (room := address_space_left()) is not None:
        step = max((1 << 20) // header.point_format.size, 1)
        if room < _DECODER_BYTES:
            needed, left = format_bytes(_DECODER_BYTES), format_bytes(max(room, 0))
            cause = f"Decoding LAZ needs {needed} of host memory, but {left} is available."
            raise LimitError(cause, "Raise the limit on memory (`ulimit -v`).")
    if chunks:
        laz.check_last_chunk(stream, header, chunks, points.array.view(np.uint8).data, options)
    stream.seek(header.offset_to_point_data)
    with laz.decompressing(laszip):
        for part in reader.chunk_iterator(step):
            points.array[done : done + len(part)] = part.array
            done += len(part)
            report("Reading", done, len(points))
    if done != len(points):
        raise fewer_points(len(points), done)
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
    chunks = []
    if header.are_points_compressed:
        chunks = laz.prepare(stream, laspy, reader, options)
    else:
        _settle_count(stream, header, options)
    check_rows(header.point_count, "points")
    points = cache(partial(_read_points, stream, laspy, reader, chunks, options))
    probe = laspy.ScaleAwarePointRecord.zeros(1, header=header)
    table = table_of()
    for name in ["x", "y", "z", *list(header.point_format.dimension_names)[3:]]:
        sample, load = _read_field(lambda: probe, name), partial(_read_field, points, name)
        if name in ("x", "y", "z") and not options.keep_withheld:
            load = partial(_read_axis, points, name, table)
        table.add(name, (header.point_count, *sample.shape[1:]), sample.dtype, load)
    return table
