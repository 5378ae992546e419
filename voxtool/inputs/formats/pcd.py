"""The Point Cloud Library's PCD files: `ascii`, `binary` and `binary_compressed`."""

import re
import struct
from typing import IO

import numpy as np

from voxtool.core.errors import FileError
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats import clouds
from voxtool.inputs.formats.clouds import Field, parse_count, row_bytes
from voxtool.inputs.formats.counts import count_to_end, is_padding, refuse_unexplained, settle_count
from voxtool.inputs.formats.files import CHECK_SUFFIX, check_length, damaged, parsing
from voxtool.inputs.formats.text import load_text
from voxtool.inputs.formats.text_rows import quote
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry, table_of

_TYPES = {"f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}
_KEYWORD = re.compile(rb"\b(VERSION|FIELDS|COLUMNS)\b", re.IGNORECASE)
_LZF_BEST_RATIO = 88


def _fields(header: dict[str, list[str]]) -> list[Field]:
    names = header.get("FIELDS") or header.get("COLUMNS")
    if not names:
        raise damaged("its header has no FIELDS line")
    usual = {"TYPE": "F", "SIZE": "4", "COUNT": "1"}
    lists = [header.get(key, [word] * len(names)) for key, word in usual.items()]
    if any(len(words) != len(names) for words in lists):
        raise damaged("FIELDS, SIZE, TYPE and COUNT differ in length")
    fields = []
    for name, kind, size, count in zip(names, *lists, strict=True):
        if (code := kind.lower() + size) not in _TYPES:
            raise damaged(f"the field {quote(name)} has TYPE {quote(kind)} and SIZE {quote(size)}")
        fields.append(Field(name, np.dtype("<" + code), parse_count(count, "a COUNT")))
    if any(
        field.name.lower() == "x" and not field.repeats for field in fields
    ):  # old converters' way to say 1
        fields = [field._replace(repeats=field.repeats or 1) for field in fields]
    if not (fields := [field for field in fields if field.repeats]):
        raise damaged("every COUNT is 0")
    if (values := sum(field.repeats for field in fields)) > clouds.MAX_ROW_VALUES:
        raise damaged(f"its header gives each point {values:,} values")
    return fields


def _count(header: dict[str, list[str]]) -> int:
    keys = ("POINTS", "WIDTH", "HEIGHT")
    given = {key: parse_count(" ".join(header[key]), key) for key in keys if key in header}
    area = given.get("WIDTH", 0) * given.get("HEIGHT", 1)
    if not given.keys() & {"POINTS", "WIDTH"}:
        raise damaged("its header has no POINTS line")
    if area and given.get("POINTS", area) != area:
        raise damaged(f"WIDTH x HEIGHT is {area:,}, but POINTS is {given['POINTS']:,}")
    return given.get("POINTS", area)


def _read_compressed(stream: IO[bytes], fields: list[Field], count: int, options: ReadOptions) -> Entry:
    """One LZF stream that holds each field in turn."""
    import lzf

    check_length(stream, stream.tell() + 8)
    stored, size = struct.unpack("<II", stream.read(8))
    check_length(stream, stream.tell() + stored)
    if not is_padding(stream, stream.tell() + stored):
        refuse_unexplained("More follows the compressed points that its header describes.", options)
    if size != count * row_bytes(fields):
        fields = [field for field in fields if field.name != "_"]
    found, rest = divmod(size, row_bytes(fields) or 1)
    if found < count or rest or size > _LZF_BEST_RATIO * stored:
        raise damaged(f"{stored:,} bytes are said to unpack to {size:,}, for {count:,} points")
    count = settle_count(count, found - count, options)
    check_host_memory(2 * size + 3 * stored, f"Reading {count:,} points")
    data, start, columns = parsing()(lzf.decompress)(stream.read(stored), size) or b"", 0, []
    if len(data) != size:
        raise damaged("its compressed points have the wrong length")
    for field in fields:
        columns.append(np.ndarray((count, field.repeats), field.dtype, data, start))
        start += found * row_bytes([field])
    return clouds.add_fields(table_of(), fields, columns)


def read_pcd(stream: IO[bytes], options: ReadOptions) -> Entry:
    """The points as a table."""
    if not _KEYWORD.search(head := stream.read(1 << 16)) and not head.startswith(b"#"):
        raise FileError("This is not a PCD file.", CHECK_SUFFIX)
    lines = list(clouds.header_lines(stream, "DATA"))
    header = {words[0].upper(): words[1:] for _, words in lines}
    fields, count = _fields(header), _count(header)
    encoding = " ".join(header["DATA"]).lower()
    if encoding == "ascii":
        text = load_text(stream, options)
        count = settle_count(count, len(clouds.rows_after(text, count)), options)
        return clouds.read_ascii(text, lines[-1][0] + 1, options, fields, range(count))
    if encoding == "binary_compressed" and (count or not is_padding(stream, stream.tell())):
        return _read_compressed(stream, fields, count, options)
    if encoding in ("binary", "binary_compressed"):
        return clouds.read_binary(stream, fields, count_to_end(stream, count, row_bytes(fields), options))
    raise damaged(f"its DATA line says {quote(encoding)}, not ascii, binary or binary_compressed")
