"""A copy of a LAS or LAZ file with other classes.

The header and the records are copied as bytes. laspy's writer would change some of them, lose the waveforms,
and refuse LAS 1.0 and any text that is not ASCII.
"""

import shutil
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from voxtool.core.errors import DataError
from voxtool.core.extras import require
from voxtool.core.progress import report
from voxtool.inputs.formats.files import size_of
from voxtool.jobs.scenes.classes import KEEP_CLASS, PointClasses

TO_HDF5 = "End the output's name in .h5."
_PURPOSE = "Writing LAS and LAZ"
_RECORD, _EXTENDED_RECORD = struct.Struct("<2x16sHH32x"), struct.Struct("<2x16sHQ32x")
"""The heads of the records before and after the points: a user's name, a number, and the data's length."""
_LASZIP, _LASZIP_NUMBER, _COPC, _COMPRESSED = b"laszip encoded", 22204, b"copc", 0x80
_WAVE_PACKETS = struct.pack("<HHH", 9, 29, 2), struct.pack("<HHH", 9, 29, 1)
"""The type, size and version of this item of point formats 4 and 5, as lazrs states them and as they are.
LASzip, and so LAStools, refuses a file with the first."""
# Where the header has the fields that a copy may change.
_HEADER_SIZE, _POINTS_START, _POINT_FORMAT, _WAVEFORMS_START, _EXTENDED_START = 94, 96, 104, 227, 235


def largest_class(source: IO[bytes]) -> int:
    """The largest that a file's points can hold. Before point format 6, three of the bits are flags."""
    source.seek(_POINT_FORMAT)
    return 31 if source.read(1)[0] & 0x3F < 6 else 255


def _reader(source: IO[bytes]) -> Any:
    source.seek(0)
    return require("laspy", "formats", _PURPOSE).open(source, closefd=False, read_evlrs=False)


def check_compressible(source: IO[bytes]) -> None:
    """Before version 0.9, lazrs garbles the wave packets of points from several scanner channels."""
    from importlib.metadata import version  # It is slow to import.

    reader = _reader(source)
    require("lazrs", "formats", _PURPOSE)
    found = version("lazrs")
    if reader.header.point_format.id not in (9, 10) or tuple(map(int, found.split(".")[:2])) >= (0, 9):
        return
    steps = reader.chunk_iterator(PointClasses.STEP)
    if len({channel for points in steps for channel in np.unique(np.array(points.scanner_channel))}) > 1:
        raise DataError(
            f"It has waveforms from several scanner channels, which lazrs {found} would write wrongly.",
            "Run `pip install 'lazrs>=0.9'`, or end the output's name in .las.",
        )


def copy_with_classes(source: IO[bytes], target: IO[bytes], classes: PointClasses, compress: bool) -> None:
    """Everything but the classes stays as it is, except a COPC's index, which would not fit the copy."""
    reader = _reader(source)
    header, layout = reader.header, reader.header.point_format
    _check(source, header, classes)
    is_copc, laszip = bool(header.vlrs.get_by_id("copc")), None
    if compress:
        lazrs = require("lazrs", "formats", _PURPOSE)
        laszip = lazrs.LazVlr.new_for_compression(layout.id, layout.num_extra_bytes)
    target.write(front := _before_points(source, header, laszip))

    source.seek(header.offset_to_point_data)
    compressor = lazrs.ParLasZipCompressor(target, laszip) if compress else None
    write = compressor.compress_many if compressor else target.write
    for step, points in enumerate(reader.chunk_iterator(classes.STEP)):
        part = classes.of_step(step)
        points.classification = np.where(part == KEEP_CLASS, np.asarray(points.classification), part)
        write(points.array.view(np.uint8))
        report("Writing", step * classes.STEP + len(points), classes.count)
    if compressor:
        compressor.done()

    _copy_after_points(source, target, header, front, is_copc)
    target.seek(0)
    target.write(front)


def _check(source: IO[bytes], header: Any, classes: PointClasses) -> None:
    if header.point_count != classes.count:
        raise DataError(
            f"The input's header counts {header.point_count:,} points, not {classes.count:,}.", TO_HDF5
        )
    most, size = largest_class(source), size_of(source)
    if (largest := classes.largest) > most:
        raise DataError(
            f"The model gives class {largest}, but point format {header.point_format.id} ends at {most}.",
            "Convert the input to point format 6 or later, or end the output's name in .h5.",
        )
    if header.number_of_evlrs and not header.offset_to_point_data <= header.start_of_first_evlr < size:
        raise DataError("The input lacks the records that its header places after the points.", TO_HDF5)


def _records(source: IO[bytes], head: struct.Struct, count: int) -> Iterator[tuple[bytes, bytes]]:
    """The user's name and all the bytes of each of the next records."""
    size = size_of(source)
    for _ in range(count):
        start = source.read(head.size)
        user, _, length = head.unpack(start.ljust(head.size, b"\xff"))
        if source.tell() + length > size:
            raise DataError("The input ends within one of its records.", TO_HDF5)
        yield user.partition(b"\0")[0], start + source.read(length)


def _before_points(source: IO[bytes], header: Any, laszip: Any) -> bytearray:
    """The copy's header and records. `laszip` describes its compression, if it has any."""
    source.seek(_HEADER_SIZE)
    header_size, points_start, count = struct.unpack("<HII", source.read(10))
    source.seek(0)
    front = bytearray(source.read(header_size))
    records = [each for user, each in _records(source, _RECORD, count) if user not in (_LASZIP, _COPC)]
    point_format = header.point_format.id
    if laszip is not None:
        data, point_format = laszip.record_data().replace(*_WAVE_PACKETS), point_format | _COMPRESSED
        records.append(_RECORD.pack(_LASZIP, _LASZIP_NUMBER, len(data)) + data)
    front += b"".join(records) + source.read(max(points_start - source.tell(), 0))
    struct.pack_into("<IIB", front, _POINTS_START, len(front), len(records), point_format)
    return front


def _copy_after_points(
    source: IO[bytes], target: IO[bytes], header: Any, front: bytearray, is_copc: bool
) -> None:
    """Append the waveforms and the extended records, and put their new places into `front`."""
    places = {
        _WAVEFORMS_START: header.start_of_waveform_data_packet_record,
        _EXTENDED_START: header.start_of_first_evlr * bool(header.number_of_evlrs),
    }
    within = range(header.offset_to_point_data, size_of(source))
    if not (places := {field: place for field, place in places.items() if place in within}):
        return
    source.seek(first := min(places.values()))
    for field, place in places.items():
        struct.pack_into("<Q", front, field, target.tell() + place - first)
    if is_copc and _EXTENDED_START in places:
        source.seek(places[_EXTENDED_START])
        records = _records(source, _EXTENDED_RECORD, header.number_of_evlrs)
        kept = [each for user, each in records if user != _COPC]
        struct.pack_into("<QI", front, _EXTENDED_START, target.tell() * bool(kept), len(kept))
        target.writelines(kept)
    else:
        shutil.copyfileobj(source, target)
