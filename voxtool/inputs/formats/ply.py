"""The vertices of a PLY file: ASCII, or binary in either byte order."""

import re
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from voxtool.core.errors import FileError
from voxtool.core.limits import check_rows
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats import clouds
from voxtool.inputs.formats.clouds import Field, parse_count, row_bytes
from voxtool.inputs.formats.counts import count_to_end, is_padding, refuse_unexplained, settle_count
from voxtool.inputs.formats.files import CHECK_SUFFIX, damaged, size_of, truncated
from voxtool.inputs.formats.numpy_files import read_values
from voxtool.inputs.formats.text import load_text
from voxtool.inputs.formats.text_rows import NO_DATA, quote
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry, counted, listing

_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_CLASSIC = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES = _CLASSIC | {"float": "f4", "double": "f8", "half": "f2", "bool": "u1"}
_TYPES |= {np.dtype(code).name: code for code in (*_TYPES.values(), "i8", "u8")}
_VERTEX_NAMES = ("vertex", "vertices", "point", "points")
_BOOLEAN = re.compile(r"\b(?:([Tt]rue)|[Ff]alse)\b")
_LEFT_OUT = "lists left out, as no fixed number of values"
_STEP_BYTES = 1 << 22


@dataclass
class _Element:
    name: str
    count: int
    fields: list[Field] = field(default_factory=list)
    lists: dict[int, np.dtype] = field(default_factory=dict)
    """The type of the length, for each field that is a list."""

    @property
    def scalars(self) -> list[Field]:
        """The fields that are no lists."""
        return [item for index, item in enumerate(self.fields) if index not in self.lists]

    def with_lengths(self, lengths: list[int]) -> list[Field]:
        """The fields of a row whose lists have these `lengths`. The lengths themselves are padding."""
        fields, left = [], iter(lengths)
        for index, item in enumerate(self.fields):
            if index in self.lists:
                fields += [Field("_", self.lists[index]), item._replace(repeats=next(left))]
            else:
                fields.append(item)
        return [item for item in fields if item.repeats]


def _read_header(stream: IO[bytes]) -> tuple[str, list[_Element], int]:
    """The elements' byte order (`=` for ASCII), the elements, and the number of the line after the header."""
    order, elements = "", list[_Element]()
    if not b"ply".startswith(stream.read(256).removeprefix(b"\xef\xbb\xbf").lstrip()[:3].lower()):
        raise FileError("This is not a PLY file.", CHECK_SUFFIX)
    for number, words in clouds.header_lines(stream, "end_header"):
        match [word.lower() for word in words]:
            case ["format", encoding, *_] if encoding in _ORDERS:
                order = _ORDERS[encoding]
            case ["element", name, count]:
                elements.append(_Element(name, parse_count(count, f"the number of {name} elements")))
            case ["property", kind, _, *_] if elements and order and kind in _TYPES:
                elements[-1].fields.append(Field(" ".join(words[2:]), np.dtype(order + _TYPES[kind])))
            case ["property", "list", size, kind, name] if elements and order and {size, kind} <= set(_TYPES):
                elements[-1].lists[len(elements[-1].fields)] = np.dtype(order + _TYPES[size])
                elements[-1].fields.append(Field(name, np.dtype(order + _TYPES[kind])))
            case ["comment" | "obj_info" | "end_header", *_]:
                pass
            # Exporters leave `comment` off their credits. Further down, a stray line could be a property.
            case [keyword, *_] if elements or keyword in ("format", "element", "property"):
                raise damaged(f"line {number} of its header is {quote(' '.join(words))}")
    return order, [element for element in elements if element.fields], number + 1


def _walk_row(stream: IO[bytes], element: _Element, size: int) -> tuple[bytes, list[int]] | None:
    """The next row without its lists, and their lengths. None if it runs past `size`, the file's end."""
    at, kept, lengths = stream.tell(), b"", []
    for index, item in enumerate(element.fields):
        stored = element.lists.get(index, item.dtype)
        data, at = stream.read(stored.itemsize), at + stored.itemsize
        if index in element.lists:
            lengths.append(int.from_bytes(data, "big" if stored.str[0] == ">" else "little"))
            at += lengths[-1] * item.dtype.itemsize
            stream.seek(min(at, size))
        else:
            kept += data
    return None if at > size else (kept, lengths)


def _even_fields(stream: IO[bytes], element: _Element) -> list[Field] | None:
    """The fields of the rows from here on, if each list keeps one length. The stream stays where it was."""
    if not (element.lists and element.count):
        return element.scalars
    start, size = stream.tell(), size_of(stream)
    row = _walk_row(stream, element, size)
    stream.seek(start)
    if not row or sum(row[1]) > clouds.MAX_ROW_VALUES:
        return None
    fields = element.with_lengths(row[1])
    if start + element.count * row_bytes(fields) > size:
        return None
    dtype, is_even = clouds.record_type(fields), True
    names = [f"f{index}" for index, item in enumerate(fields) if item.name == "_"]
    step = max(_STEP_BYTES // dtype.itemsize, 1)
    for done in range(0, element.count, step):
        records = read_values(stream, (min(step, element.count - done),), dtype, None)
        is_even &= all((records[name] == n).all() for name, n in zip(names, row[1], strict=False))
    stream.seek(start)
    return fields if is_even else None


def _uneven_scalars(stream: IO[bytes], element: _Element) -> bytearray | None:
    """An element's rows without their lists, walked one by one. None if the file ends among them."""
    size, kept = size_of(stream), bytearray()
    if stream.tell() + element.count > size:
        return None
    check_host_memory(element.count * row_bytes(element.scalars), f"Reading {element.count:,} points")
    for _ in range(element.count):
        if not (row := _walk_row(stream, element, size)):
            return None
        kept += row[0]
    return kept


def _skip(stream: IO[bytes], element: _Element) -> bool:
    """Go past an element. Returns whether the file holds all of it."""
    if (fields := _even_fields(stream, element)) is None:
        return _uneven_scalars(stream, element) is not None
    end, size = stream.tell() + element.count * row_bytes(fields), size_of(stream)
    stream.seek(min(end, size))
    return end <= size


def _read_binary(stream: IO[bytes], elements: list[_Element], at: int, options: ReadOptions) -> Entry:
    """The element numbered `at`. The others must fill the rest of the file, or its count may be wrong."""
    vertex, later = elements[at], [element for element in elements[at + 1 :] if element.count]
    for element in elements[:at]:
        if not _skip(stream, element):
            raise truncated(f"it ends among its {element.name} elements")
    fields = _even_fields(stream, vertex)
    if fields and not any(element.lists for element in later):
        after = sum(element.count * row_bytes(element.fields) for element in later)
        count = count_to_end(stream, vertex.count, row_bytes(fields), options, after)
        return clouds.read_binary(stream, fields, count)
    if fields:
        table = clouds.read_binary(stream, fields, vertex.count)
    elif (rows := _uneven_scalars(stream, vertex)) is not None:
        table = clouds.record_table(vertex.scalars, np.frombuffer(rows, clouds.record_type(vertex.scalars)))
        table.note = _LEFT_OUT
    else:
        raise truncated(f"it ends among its {vertex.name} elements")
    if options.extra_points != "skip" and not is_padding(stream, stream.tell()):
        is_whole = all(_skip(stream, element) for element in later)
        if not (is_whole and is_padding(stream, stream.tell())):
            refuse_unexplained(_mismatch(vertex), options)
    return table


def _mismatch(vertex: _Element) -> str:
    return f"What follows its {counted(vertex.count, 'point')} is not what its header describes."


def _split_row(line: str, element: _Element) -> tuple[list[str], list[int]] | None:
    """A line's words without its lists, and their lengths. None if it is no row of `element`."""
    words, at, kept, lengths = line.split(), 0, [], []
    for index in range(len(element.fields)):
        word = words[at] if at < len(words) else ""
        if index in element.lists:
            lengths.append(
                int(word) if word.isascii() and word.isdecimal() and len(word) < 10 else len(words)
            )
            at += lengths[-1]
        else:
            kept.append(word)
        at += 1
    return (kept, lengths) if at == len(words) else None


def _ascii_lists(text: str, element: _Element, wanted: range) -> tuple[str, list[Field]]:
    """`text` and the fields of its `wanted` rows. Lists that differ in length are taken out of both.

    A row that does not add up stays, to be refused.
    """
    lines = text.split("\n")
    numbers = [index for index, line in enumerate(lines) if not NO_DATA.match(line)]
    rows = {number: _split_row(lines[number], element) for number in numbers[wanted.start : wanted.stop]}
    lengths = {row and tuple(row[1]) for row in rows.values()}
    if len(lengths) == 1 and (even := lengths.pop()):
        return text, element.with_lengths(list(even))
    for number, row in rows.items():
        if row:
            lines[number] = " ".join(row[0])
        elif len(lines[number].split()) == len(element.scalars):
            lines[number] += " (with no list)"
    return "\n".join(lines), element.scalars


def _ascii_count(text: str, start: int, vertex: _Element, later: list[_Element], options: ReadOptions) -> int:
    """How many vertices follow the first `start` rows. The rows of `later` elements come after those."""
    stated = vertex.count
    if not later:
        return settle_count(stated, len(clouds.rows_after(text, start + stated)), options)
    rest = clouds.rows_after(text, start + max(stated - 1, 0))
    last, rest = (rest[0], rest[1:]) if stated and rest else ("", rest)
    extra = len(rest) - sum(element.count for element in later)
    if extra > 0 and _split_row(rest[0], vertex):
        return settle_count(stated, extra, options)
    if extra < 0 and later[0].lists and "." not in last and _split_row(last, later[0]):
        refuse_unexplained(_mismatch(vertex), options)  # The last vertices may be faces.
    return stated


def _read_ascii(text: str, first_line: int, elements: list[_Element], at: int, options: ReadOptions) -> Entry:
    vertex, later = elements[at], [element for element in elements[at + 1 :] if element.count]
    if "True" in text or "False" in text or "true" in text or "false" in text:
        text = _BOOLEAN.sub(lambda word: "1" if word[1] else "0", text)
    start = sum(element.count for element in elements[:at])
    wanted = range(start, start + _ascii_count(text, start, vertex, later, options))
    text, fields = _ascii_lists(text, vertex, wanted) if vertex.lists else (text, vertex.fields)
    table = clouds.read_ascii(text, first_line, options, fields, wanted)
    table.note = _LEFT_OUT * (len(fields) < len(vertex.fields))
    return table


def read_ply(stream: IO[bytes], options: ReadOptions) -> Entry:
    """The `vertex` element as a table. Its lists are columns if each keeps one length."""
    order, elements, first_line = _read_header(stream)
    names = [element.name for element in elements]
    at = next((names.index(name) for name in _VERTEX_NAMES if name in names), None)
    if at is None or not elements[at].scalars:
        raise FileError(f"It has no vertices, only {listing(names)}.", "Export it as a point cloud.")
    check_rows(elements[at].count, "points")
    if order == "=":
        return _read_ascii(load_text(stream, options), first_line, elements, at, options)
    return _read_binary(stream, elements, at, options)
