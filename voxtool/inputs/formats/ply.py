"""The vertices of a PLY file: ASCII, or binary in either byte order."""

from dataclasses import dataclass, field
from typing import IO

import numpy as np

from voxtool.core.errors import FileError
from voxtool.core.limits import check_rows
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats import clouds
from voxtool.inputs.formats.clouds import Field, parse_count, row_bytes
from voxtool.inputs.formats.files import CHECK_SUFFIX, check_length, damaged, size_of, truncated
from voxtool.inputs.formats.text import load_text
from voxtool.inputs.formats.text_rows import NO_DATA, quote
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry, listing

_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_CLASSIC = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES = _CLASSIC | {"float": "f4", "double": "f8"}
_TYPES |= {np.dtype(code).name: code for code in (*_TYPES.values(), "i8", "u8", "f2")}
_VERTEX_NAMES = ("vertex", "vertices", "point", "points")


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
                elements[-1].fields.append(Field(name, np.dtype(_TYPES[kind])))
            case ["comment" | "obj_info" | "end_header", *_]:
                pass
            # Exporters leave `comment` off their credits. Further down, a stray line could be a property.
            case [keyword, *_] if elements or keyword in ("format", "element", "property"):
                raise damaged(f"line {number} of its header is {quote(' '.join(words))}")
    return order, [element for element in elements if element.fields], number + 1


def _binary_scalars(stream: IO[bytes], element: _Element, order: str) -> bytearray:
    """An element's rows without their lists. They differ in length, so they are walked one by one."""
    check_length(stream, stream.tell() + element.count)
    check_host_memory(element.count * row_bytes(element.scalars), f"Reading {element.count:,} points")
    size, at, kept = size_of(stream), stream.tell(), bytearray()
    for _ in range(element.count):
        for index, item in enumerate(element.fields):
            stored = element.lists.get(index, item.dtype).itemsize
            data, at = stream.read(stored), at + stored
            if index in element.lists:
                at += int.from_bytes(data, "little" if order == "<" else "big") * item.dtype.itemsize
                stream.seek(min(at, size))
            else:
                kept += data
        if at > size:
            raise truncated(f"it ends among its {element.name} elements")
    return kept


def _ascii_scalars(text: str, element: _Element, wanted: range) -> str:
    """`text` without the lists in the `wanted` rows. A row that does not add up stays, to be refused."""
    lines = text.split("\n")
    rows = [index for index, line in enumerate(lines) if not NO_DATA.match(line)]
    for row in rows[wanted.start : wanted.stop]:
        words, at, kept = lines[row].split(), 0, []
        for index in range(len(element.fields)):
            word = words[at] if at < len(words) else ""
            if index in element.lists:
                at += int(word) if word.isascii() and word.isdecimal() and len(word) < 10 else len(words)
            else:
                kept.append(word)
            at += 1
        if at == len(words):
            lines[row] = " ".join(kept)
        elif len(words) == len(kept):
            lines[row] += " (with no list)"
    return "\n".join(lines)


def read_ply(stream: IO[bytes], options: ReadOptions) -> Entry:
    """The `vertex` element as a table. Its properties that are lists are left out."""
    order, elements, first_line = _read_header(stream)
    names = [element.name for element in elements]
    at = next((names.index(name) for name in _VERTEX_NAMES if name in names), None)
    if at is None or not (vertex := elements[at]).scalars:
        raise FileError(f"It has no vertices, only {listing(names)}.", "Export it as a point cloud.")
    check_rows(vertex.count, "points")
    after = sum(element.count for element in elements[at + 1 :])
    if order == "=":
        start, text = sum(element.count for element in elements[:at]), load_text(stream, options)
        wanted = range(start, start + vertex.count)
        text = _ascii_scalars(text, vertex, wanted) if vertex.lists else text
        return clouds.read_ascii(text, first_line, options, vertex.scalars, wanted, after)
    for element in elements[:at]:
        if element.lists:
            _binary_scalars(stream, element, order)
        else:
            check_length(stream, end := stream.tell() + element.count * row_bytes(element.fields))
            stream.seek(end)
    if vertex.lists:
        records = np.frombuffer(_binary_scalars(stream, vertex, order), clouds.record_type(vertex.scalars))
        return clouds.record_table(vertex.scalars, records)
    table = clouds.read_binary(stream, vertex.fields, vertex.count)
    if not after:
        clouds.check_rest(stream, vertex.fields, vertex.count)
    return table
