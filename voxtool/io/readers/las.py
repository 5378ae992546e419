"""LAS and LAZ files, through laspy."""

import struct
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from voxtool.backends.memory import check_host_memory
from voxtool.core.extras import require
from voxtool.core.limits import check_rows
from voxtool.core.progress import report
from voxtool.io.readers.files import check_length, damaged, truncated
from voxtool.io.readers.tree import Node, new_table

_STEP_POINTS = 1 << 20
_RECORD_HEADER_BYTES = 54


def _check_header(stream: IO[bytes], path: Path) -> None:
    """laspy trusts these two counts, and would allocate or loop for as long as they say."""
    check_length(path, 227)
    stream.seek(96)
    offset, records = struct.unpack("<II", stream.read(8))
    check_length(path, max(offset, records * _RECORD_HEADER_BYTES))
    stream.seek(0)


def _read_points(laspy: Any, reader: Any) -> Any:
    header, done = reader.header, 0
    check_host_memory(header.point_count * header.point_format.size, f"Reading {header.point_count:,} points")
    points = laspy.ScaleAwarePointRecord.zeros(header.point_count, header=header)
    try:
        for part in reader.chunk_iterator(_STEP_POINTS):
            points.array[done : done + len(part)] = part.array
            done += len(part)
            report("Reading", done, len(points))
    except BaseException as error:
        if type(error).__name__ not in ("PanicException", "LazrsError"):  # the first is no Exception
            raise
        raise damaged(f"its compressed points are truncated or corrupt ({error})") from None
    if done != len(points):
        raise truncated(f"its header says {len(points):,} points, but it has {done:,}")
    return points


def read_las(stream: IO[bytes], path: Path) -> Node:
    """The points as a table, with x, y and z scaled, in float64."""
    laspy = require("laspy", "formats", "Reading LAS and LAZ")
    _check_header(stream, path)
    reader = laspy.open(stream, closefd=False, read_evlrs=False)
    header = reader.header
    check_rows(header.point_count, "points")
    if header.are_points_compressed:
        require("lazrs", "formats", "Reading LAZ")
    else:
        check_length(path, header.offset_to_point_data + header.point_count * header.point_format.size)
    points = cache(partial(_read_points, laspy, reader))
    probe = laspy.ScaleAwarePointRecord.zeros(1, header=header)
    table = new_table()
    for name in ["x", "y", "z", *list(header.point_format.dimension_names)[3:]]:
        sample = np.asarray(probe[name])
        load = partial(lambda name: np.asarray(points()[name]), name)
        table.add(name, (header.point_count, *sample.shape[1:]), sample.dtype, load)
    return table
