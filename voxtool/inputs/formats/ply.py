"""The vertices of a PLY file: ASCII, or binary in either byte order."""

from dataclasses import dataclass, field
from typing import IO

import numpy as np

from voxtool.core.errors import FileError
from voxtool.inputs.formats.clouds import Field, header_lines, parse_count, read_ascii, read_binary, row_bytes
from voxtool.inputs.formats.files import CHECK_SUFFIX, check_length, damaged, size_of, truncated
from voxtool.inputs.formats.text_rows import quote
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry, listing

_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_CLASSIC = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES = _CLASSIC | {"float": "f4", "double": "f8"}
_TYPES |= {np.dtype(code).name: code for code in (*_TYPES.values(), "i8", "u8", "f2")}


@dataclass
class _Element:
    name: str
    count: int
    fields: list[Field] = field(default_factory=list)
    lists: dict[int, np.dtype] = field(default_factory=dict)
    """The type of the length, for each field that is a list."""


def _read_header(stream: IO[bytes]) -> tuple[str, list[_Element], int]:
    """The byte order (`=` for ASCII), the elements, and the number of the first line after the header."""
    order, elements = "", list[_Element]()
    lines = header_lines(stream, "end_header")
    if next(lines)[1] != ["ply"]:
        raise FileError("This is not a PLY file.", CHECK_SUFFIX)
    for number, words in lines:
        match words:
            case ["format", encoding, *_] if encoding in _ORDERS:
                order = _ORDERS[encoding]
            case ["element", name, count]:
                elements.append(_Element(name, parse_count(count, f"the number of {name} elements")))
            case ["property", kind, *name] if elements and order and name and kind in _TYPES:
                elements[-1].fields.append(Field(" ".join(name), np.dtype(order + _TYPES[kind])))
            case ["property", "list", size, kind, name] if elements and order and {size, kind} <= set(_TYPES):
                elements[-1].lists[len(elements[-1].fields)] = np.dtype(order + _TYPES[size])
                elements[-1].fields.append(Field(name, np.dtype(_TYPES[kind])))
            case [keyword, *_] if keyword.lower() not in ("comment", "obj_info", "end_header"):
                raise damaged(f"line {number} of its header is {quote(' '.join(words))}")
    return order, elements, number + 1


def _skip(stream: IO[bytes], element: _Element, order: str) -> None:
    """Pass over a binary element. Rows with lists differ in length, so they are walked one by one."""
    if not element.lists:
        check_length(stream, end := stream.tell() + element.count * row_bytes(element.fields))
        stream.seek(end)
        return
    check_length(stream, stream.tell() + element.count)
    size = size_of(stream)
    for _ in range(element.count):
        for index, item in enumerate(element.fields):
            length = 1
            if index in element.lists:
                data = stream.read(element.lists[index].itemsize)
                length = int.from_bytes(data, "little" if order == "<" else "big") if data else size
            if (end := stream.tell() + length * item.dtype.itemsize) > size:
                raise truncated(f"it ends among its {element.name} elements")
            stream.seek(end)


def read_ply(stream: IO[bytes], options: ReadOptions) -> Entry:
    """The `vertex` element as a table."""
    order, elements, first_line = _read_header(stream)
    names = [element.name for element in elements]
    if "vertex" not in names or not (vertex := elements[names.index("vertex")]).fields:
        raise FileError(f"It has no vertices, only {listing(names)}.", "Export it as a point cloud.")
    if vertex.lists:
        name = vertex.fields[min(vertex.lists)].name
        raise FileError(f"Its vertices have a list property, {name}.", "Export it without that property.")
    before, after = elements[: names.index("vertex")], elements[names.index("vertex") + 1 :]
    if order == "=":
        start = sum(element.count for element in before)
        is_last = not any(element.count for element in after)
        wanted = range(start, start + vertex.count)
        return read_ascii(stream, options, vertex.fields, first_line, wanted, is_last)
    for element in before:
        _skip(stream, element, order)
    return read_binary(stream, vertex.fields, vertex.count)
