"""LAS and LAZ files, through laspy."""

import struct
from collections.abc import Callable, Iterator
from functools import cache, partial
from math import prod
from typing import IO, Any

import numpy as np

from voxtool.core.errors import LimitError
from voxtool.core.extras import require
from voxtool.core.geometry import Shape
from voxtool.core.limits import check_rows, format_bytes
from voxtool.core.progress import report
from voxtool.host.memory import address_space_left, check_host_memory
from voxtool.inputs.formats import laz
from voxtool.inputs.formats.counts import fewer_points, is_padding, settle_count
from voxtool.inputs.formats.files import check_length, parsing, size_of, warn_about_file
from voxtool.inputs.formats.forward import ForwardRows
from voxtool.inputs.formats.numpy_files import read_values
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry, counted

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


def _decode_runs(
    stream: IO[bytes], laspy: Any, prepared: Any, chunks: list[laz.Chunk], options: ReadOptions
) -> Iterator[np.ndarray]:
    """The records from the first on, a step at a time, with the count and the decoder of `prepared`."""
    header, done, step = prepared.header, 0, laz.STEP_POINTS
    laszip = laz.laszip_record(header)
    if (room := address_space_left()) is not None:
        step = max((1 << 20) // header.point_format.size, 1)
        if room < _DECODER_BYTES:
            needed, left = format_bytes(_DECODER_BYTES), format_bytes(max(room, 0))
            cause = f"Decoding LAZ needs {needed} of host memory, but {left} is available."
            raise LimitError(cause, "Raise the limit on memory (`ulimit -v`).")
    if chunks:
        laz.check_last_chunk(stream, header, chunks, options)
    stream.seek(0)
    reader = laspy.open(stream, closefd=False, read_evlrs=False, laz_backend=prepared.laz_backend)
    reader.header.point_count = header.point_count
    stream.seek(header.offset_to_point_data)
    with laz.decompressing(laszip):
        for part in reader.chunk_iterator(step):
            done += len(part)
            yield part.array
    if done != header.point_count:
        raise fewer_points(header.point_count, done)


@parsing()
def _decode_points(header: Any, runs: Callable[[], Iterator[np.ndarray]]) -> np.ndarray:
    check_host_memory(header.point_count * header.point_format.size, f"Reading {header.point_count:,} points")
    points, done = np.zeros(header.point_count, header.point_format.dtype()), 0
    for run in runs():
        points[done : (done := done + len(run))] = run
        report("Reading", done, len(points))
    return points


class _Points(Entry):
    """The table of points, whose fields are worked out from the records a few rows at a time."""

    is_table = is_streamed = True

    def __init__(self, header: Any, records: Callable[[range], np.ndarray], keep_withheld: bool) -> None:
        super().__init__()
        self._header, self._records, self._keep_withheld = header, records, keep_withheld
        self._last: tuple[range | None, Any] = None, None
        self._withheld, self._dropped = np.zeros(0, np.uint8), 0
        """A bit for each row, since a row may be read many times but must be counted once."""
        probe = self._scaled(np.zeros(1, header.point_format.dtype()))
        for name in ["x", "y", "z", *list(header.point_format.dimension_names)[3:]]:
            with np.errstate(over="ignore", invalid="ignore"):
                sample = np.asarray(probe[name])
            self.adopt(_Dimension(name, self, (header.point_count, *sample.shape[1:]), sample.dtype))

    def _scaled(self, records: np.ndarray) -> Any:
        from laspy import ScaleAwarePointRecord

        header = self._header
        return ScaleAwarePointRecord(records, header.point_format, header.scales, header.offsets)

    @parsing()
    def values(self, name: str, part: slice) -> np.ndarray:
        """One field of some rows."""
        rows = range(self._header.point_count)[part]
        if self._last[0] != rows:
            self._last = rows, self._scaled(self._records(rows))
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.array(self._last[1][name])
        if name in ("x", "y", "z") and not self._keep_withheld:
            self._drop_withheld(values, np.asarray(self._last[1]["withheld"], bool), rows)
        return values

    def _drop_withheld(self, axis: np.ndarray, withheld: np.ndarray, rows: range) -> None:
        """A withheld point is deleted. It keeps its row, as NaN, so that labels and results still line up."""
        if withheld.any():
            if not self._dropped:
                self._withheld = np.zeros(self._header.point_count // 8 + 1, np.uint8)
            bits = np.packbits(np.append(np.zeros(rows.start % 8, bool), withheld))
            known = self._withheld[rows.start // 8 :][: len(bits)]
            self._dropped += int(np.unpackbits(bits & ~known).sum())
            known |= bits
            axis[withheld] = np.nan
            self.note = f"{counted(self._dropped, 'withheld point')} dropped as not finite"


class _Dimension(Entry):
    """One field of the points."""

    parent: _Points
    shape: Shape

    def read_part(self, part: slice) -> np.ndarray:
        return self.parent.values(self.name, part)

    def read(self) -> np.ndarray:
        check_host_memory(prod(self.shape) * self.dtype.itemsize, f"Reading {self.shape[0]:,} points")
        values, done = np.empty(self.shape, self.dtype), 0
        for part in self.parts():
            values[done : (done := done + len(part))] = part
        return values


def _stored_records(stream: IO[bytes], header: Any, rows: range) -> np.ndarray:
    stream.seek(header.offset_to_point_data + rows.start * header.point_format.size)
    return read_values(stream, (len(rows),), header.point_format.dtype(), None)


@parsing()
def read_las(stream: IO[bytes], options: ReadOptions) -> Entry:
    """The points as a table, with x, y and z scaled, in float64."""
    laspy = require("laspy", "formats", "Reading LAS and LAZ")
    _check_header(stream)
    reader = laspy.open(stream, closefd=False, read_evlrs=False)
    header = reader.header
    if header.are_points_compressed:
        chunks = laz.prepare(stream, laspy, reader, options)
        runs = partial(_decode_runs, stream, laspy, reader, chunks, options)
        decoded, forward = cache(partial(_decode_points, header, runs)), ForwardRows(runs)
    else:
        _settle_count(stream, header, options)
    check_rows(header.point_count, "points")

    def records(rows: range) -> np.ndarray:
        if not header.are_points_compressed:
            return _stored_records(stream, header, rows)
        return forward.read(rows) if table.in_pieces and rows else decoded()[rows.start : rows.stop]

    table = _Points(header, records, options.keep_withheld)
    return table
