"""The compressed points of a LAZ file, checked against its header before laspy decodes them with lazrs."""

import io
import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import IO, Any, NamedTuple

from voxtool.core.errors import FileError
from voxtool.core.extras import require
from voxtool.host.memory import address_space_left, check_host_memory
from voxtool.inputs.formats.counts import fewer_points, refuse_unexplained, settle_count
from voxtool.inputs.formats.files import check_length, damaged, size_of
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import counted

STEP_POINTS = 1 << 20
_may_have_lost_its_pool = False
_REPAIR = "Repair the header, as `lasinfo -repair_counters` does, or export it again."
_LAYERED = b"\3"
"""The compressor of point formats 6 to 10, which records how many points each chunk has."""


class Chunk(NamedTuple):
    """A run of points that were compressed together."""

    points: int
    """The most that it holds."""
    start: int
    nbytes: int


def laszip_record(header: Any) -> bytes:
    """The record that says how the points are compressed."""
    if not (records := header.vlrs.get("LasZipVlr")):
        raise damaged("the description of its compressed points is missing")
    return records[0].record_data


@contextmanager
def decompressing(laszip: bytes) -> Iterator[None]:
    """Turn lazrs' failures into ours."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ not in ("PanicException", "LazrsError"):  # the first is no Exception
            raise
        if laszip[:1] == b"\1" or laszip[4:5] == b"\1":  # not in chunks, or by LASzip 1
            cause = f"This is an early kind of LAZ, which lazrs could not decode ({error})."
            raise FileError(cause, "Convert it with `laszip` or PDAL.") from None
        raise damaged(f"its compressed points cannot be decoded ({error})") from None


def _chunks(stream: IO[bytes], header: Any) -> list[Chunk] | None:
    """The chunks that hold points. lazrs trusts their table, and aborts if it cannot allocate."""
    lazrs, laszip = require("lazrs", "formats", "Reading LAZ"), laszip_record(header)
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
    with decompressing(laszip):
        listed = lazrs.read_chunk_table(stream, lazrs.LazVlr(laszip))
    if sum(nbytes for _, nbytes in listed) > size:
        raise damaged("its compressed chunks are said to be larger than the file")
    starts = accumulate((nbytes for _, nbytes in listed), initial=start + 8)
    chunks = (Chunk(points, at, nbytes) for (points, nbytes), at in zip(listed, starts, strict=False))
    return [chunk for chunk in chunks if chunk.nbytes >= header.point_format.size]


def _note_fork() -> None:
    global _may_have_lost_its_pool
    _may_have_lost_its_pool = "lazrs" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _may_use_threads() -> bool:
    """lazrs aborts if a thread cannot start or allocate, and its pool does not survive a fork."""
    is_worker = multiprocessing.parent_process() is not None or _may_have_lost_its_pool
    return not is_worker and address_space_left() is None


def _recorded_count(stream: IO[bytes], header: Any, chunks: list[Chunk]) -> int | None:
    """How many points the chunks say that they hold. Those of one size in formats 0 to 5 do not say."""
    lazrs, laszip = require("lazrs", "formats", "Reading LAZ"), laszip_record(header)
    before, last = sum(chunk.points for chunk in chunks[:-1]), chunks[-1]
    if lazrs.LazVlr(laszip).uses_variable_size_chunks():
        return before + last.points
    if laszip[:1] != _LAYERED:
        return None
    stream.seek(last.start + header.point_format.size)
    return before + int.from_bytes(stream.read(4), "little")


def prepare(stream: IO[bytes], laspy: Any, reader: Any, options: ReadOptions) -> list[Chunk]:
    """Settle the count and choose a decoder. Returns the chunks if `check_last_chunk` has to follow."""
    header, count = reader.header, reader.header.point_count
    chunks = _chunks(stream, header)
    sizes = None if chunks is None else [chunk.points for chunk in chunks]
    has_data = size_of(stream) > header.offset_to_point_data + 16 + header.point_format.size
    if sizes is None and has_data and not count and not header.number_of_evlrs:
        sizes = [0]
    if sizes is not None and count > sum(sizes):
        raise damaged(f"its header's point count is {count:,}, but its chunks hold at most {sum(sizes):,}")
    if chunks and (found := _recorded_count(stream, header, chunks)) is not None:
        if found < count:
            raise fewer_points(count, found)
        header.point_count, chunks = settle_count(count, found - count, options), []
    elif sizes and count <= sum(sizes[:-1]):
        cause = f"Its header's point count, {count:,}, is too low for its {counted(len(sizes), 'chunk')}."
        refuse_unexplained(cause, options)
        chunks = []
    in_parallel = sizes and len(sizes) > 1 and max(sizes) <= STEP_POINTS and _may_use_threads()
    reader.laz_backend = laspy.LazBackend.LazrsParallel if in_parallel else laspy.LazBackend.Lazrs
    return chunks or []


def _unused_bytes(lazrs: Any, laszip: bytes, data: bytes, points: memoryview) -> int:
    """-1, 0 or 1, as filling `points` takes more of a chunk's `data` than there is, all of it, or less."""
    no_chunks = bytes(16)  # lazrs wants a table after the data, and version 0.6 reads past an empty one
    source = io.BytesIO((8 + len(data)).to_bytes(8, "little") + data + no_chunks)
    decoder, sign = lazrs.LasZipDecompressor(source, laszip), -1
    with suppress(lazrs.LazrsError):
        decoder.decompress_many(points)
        for left in (len(no_chunks), 1):
            decoder.read_raw_bytes_into(bytearray(left))
            sign += 1
    return sign


def check_last_chunk(stream: IO[bytes], header: Any, chunks: list[Chunk], options: ReadOptions) -> None:
    """Check the header's count by the rule that a chunk's last point ends with its last byte."""
    lazrs, laszip = require("lazrs", "formats", "Reading LAZ"), laszip_record(header)
    before, last = sum(chunk.points for chunk in chunks[:-1]), chunks[-1]
    nbytes = max(header.point_count - before, 0) * header.point_format.size
    check_host_memory(nbytes, "Decoding the last chunk")
    stream.seek(last.start)
    with decompressing(laszip):
        rest = memoryview(bytearray(nbytes))
        unused = _unused_bytes(lazrs, laszip, stream.read(last.nbytes), rest)
    stated = f"Its header says {counted(header.point_count, 'point')}"
    if unused < 0:
        raise FileError(f"{stated}, but its last chunk ends sooner.", _REPAIR)
    if unused:
        refuse_unexplained(f"{stated}, but its last chunk holds more.", options)
