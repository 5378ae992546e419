"""The Point Cloud Library's PCD files: `ascii`, `binary` and `binary_compressed`."""

import os
import struct
from io import BytesIO
from pathlib import Path
from typing import IO

import h5py
import numpy as np

from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.clouds import (
    MAX_ROW_VALUES,
    Field,
    field_table,
    header_lines,
    parse_count,
    read_ascii,
    read_binary,
    row_bytes,
)
from voxtool.inputs.formats.files import check_length, damaged
from voxtool.inputs.formats.text_rows import quote
from voxtool.inputs.tree import Node

_TYPES = {"f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}
_LZF_BEST_RATIO = 88


def _fields(header: dict[str, list[str]]) -> list[Field]:
    names = header.get("FIELDS") or header.get("COLUMNS")
    if not names:
        raise damaged("its header has no FIELDS line")
    lists = [
        header.get(key, [usual] * len(names)) for key, usual in (("TYPE", "F"), ("SIZE", "4"), ("COUNT", "1"))
    ]
    if any(len(words) != len(names) for words in lists):
        raise damaged("FIELDS, SIZE, TYPE and COUNT differ in length")
    fields = []
    for name, kind, size, count in zip(names, *lists, strict=True):
        if (code := kind.lower() + size) not in _TYPES:
            raise damaged(f"the field {quote(name)} has TYPE {quote(kind)} and SIZE {quote(size)}")
        fields.append(Field(name, np.dtype("<" + code), parse_count(count, "a COUNT") or 1))
    if (values := sum(field.repeats for field in fields)) > MAX_ROW_VALUES:
        raise damaged(f"its header gives each point {values:,} values")
    return fields


def _count(header: dict[str, list[str]]) -> int:
    given = {
        key: parse_count(" ".join(header[key]), key) for key in ("POINTS", "WIDTH", "HEIGHT") if key in header
    }
    area = given.get("WIDTH", 0) * given.get("HEIGHT", 1)
    if not given.keys() & {"POINTS", "WIDTH"}:
        raise damaged("its header has no POINTS line")
    if area and given.get("POINTS", area) != area:
        raise damaged(f"WIDTH x HEIGHT is {area:,}, but POINTS is {given['POINTS']:,}")
    return given.get("POINTS", area)


def _inflate(data: bytes, size: int) -> np.ndarray:
    """Undo LZF with the decoder that h5py ships, by handing it the data as a chunk.

    It does not say how much it decoded, so a random literal is appended and must land at the very end.
    """
    marker = os.urandom(16)
    with h5py.File(BytesIO(), "w") as file:
        shape = (size + len(marker),)
        dataset = file.create_dataset("data", shape, np.uint8, chunks=shape, compression="lzf")
        dataset.id.write_direct_chunk((0,), data + bytes([len(marker) - 1]) + marker)
        values = dataset[...]
    if values[size:].tobytes() != marker:
        raise damaged("its compressed points have the wrong length")
    return values[:size]


def _read_compressed(stream: IO[bytes], path: Path, fields: list[Field], count: int) -> Node:
    """One LZF stream that holds each field in turn."""
    check_length(path, stream.tell() + 8)
    stored, size = struct.unpack("<II", stream.read(8))
    check_length(path, stream.tell() + stored)
    if size != count * row_bytes(fields):
        fields = [field for field in fields if field.name != "_"]
    if size != count * row_bytes(fields) or size > _LZF_BEST_RATIO * stored:
        raise damaged(f"{stored:,} bytes are said to unpack to {size:,}, for {count:,} points")
    check_host_memory(2 * size + 3 * stored, f"Reading {count:,} points")
    data, start, columns = _inflate(stream.read(stored), size), 0, []
    for field in fields:
        columns.append(np.ndarray((count, field.repeats), field.dtype, data, start))
        start += columns[-1].nbytes
    return field_table(fields, columns)


def read_pcd(stream: IO[bytes], path: Path) -> Node:
    """The points as a table."""
    lines = list(header_lines(stream, "DATA"))
    header = {words[0].upper(): words[1:] for _, words in lines}
    fields, count = _fields(header), _count(header)
    encoding = " ".join(header["DATA"]).lower()
    if encoding == "ascii":
        return read_ascii(stream, path, fields, lines[-1][0] + 1, range(count), is_last=True)
    if encoding == "binary" or (encoding == "binary_compressed" and not count):
        return read_binary(stream, path, fields, count)
    if encoding == "binary_compressed":
        return _read_compressed(stream, path, fields, count)
    raise damaged(f"its DATA line says {quote(encoding)}, not ascii, binary or binary_compressed")
