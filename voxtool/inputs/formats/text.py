"""Delimited text, as people and their spreadsheets save it."""

import codecs
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from voxtool.core.errors import DataError, FileError
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.text_layout import COUNT, Layout, find_layout
from voxtool.inputs.formats.text_rows import TextRows, not_a_number
from voxtool.inputs.tree import Node, new_table

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NEARLY_A_NUMBER = re.compile(r"\W{0,3}\d[\d.,]*([eEdD][-+]?\d+)?\D{0,4}")
"""Such as `(1.5`, `1.5-` or `1.5 m`: a coordinate that cannot be read, and no label."""


def decode(data: bytes) -> str:
    """Text in any usual encoding, with plain line ends."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and data[:8].count(0) == 4:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    if "\0" in text:
        raise FileError("It has binary data where text should be.\nCheck that its suffix matches its format.")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\ufeff", "")


def load_text(path: Path, start: int = 0) -> str:
    """A file's text from byte `start` on."""
    check_host_memory(3 * path.stat().st_size, "Reading this text")
    with open(path, "rb") as stream:
        stream.seek(start)
        return decode(stream.read())


def _parse(text: str, layout: Layout) -> TextRows:
    """`text` starts at the first row. Files that were joined repeat their header or their count."""
    ignored = [re.escape(layout.header.text) + " *"] if layout.header else ["(?!)"]
    ignored += [COUNT] * layout.counted
    rows = TextRows(text, layout.first.number, layout.dialect, layout.numeric, "|".join(ignored))
    if layout.counted:
        stated = sum(map(int, re.findall(f"\n({COUNT})(?![^\n])", "\n" + text)))
        if stated != len(rows.values):
            raise DataError(
                f"Line {layout.first.number:,} announces {stated:,} rows, but it has {len(rows.values):,}.\n"
                "The file may be truncated. If it is whole, correct or remove that line."
            )
    return rows


def _read_numbers(rows: TextRows, column: int, may_be_whole: bool) -> np.ndarray:
    if column in rows.faults:
        raise DataError(rows.faults[column])
    exact = rows.integers(column) if may_be_whole else None
    return rows.values[:, column] if exact is None else exact


def _table(rows: TextRows, layout: Layout) -> Node:
    table, shape = new_table(), rows.values.shape[:1]
    for column, name in enumerate(layout.names or ()):
        if name and layout.numeric[column]:
            may_be_whole = layout.words(column)[0][1].lstrip("+-").isdecimal()
            node = table.add(name, shape, float, partial(_read_numbers, rows, column, may_be_whole))
            node.fault = rows.faults.get(column) or rows.gaps.get(column)
        elif name:
            node = table.add(name, shape, "T", partial(rows.words, column))
            node.fault = not_a_number(column, *layout.label(column))
    return table


def _matrix(rows: TextRows, layout: Layout) -> Node:
    """Rows without a header. Labels before or after three or more numbers are left out."""
    has_index = bool(layout.names and not layout.names[0])
    columns = [column for column, numeric in enumerate(layout.numeric) if numeric][has_index:]
    span = range(columns[0], columns[-1] + 1) if len(columns) >= 3 else range(len(layout.numeric))
    for column in (column for column, numeric in enumerate(layout.numeric) if not numeric):
        words = [word for _, word in layout.words(column)]
        is_alignment = layout.dialect.delimiter == "\t" and not any(words)
        if (column in span and not is_alignment) or any(map(_NEARLY_A_NUMBER.fullmatch, words)):
            raise DataError(not_a_number(column, *layout.label(column)))
    rows.check()  # any column may be a coordinate
    values = rows.values if len(columns) == len(layout.numeric) else rows.values[:, columns]
    return Node(shape=values.shape, dtype=values.dtype, load=values.view)


def read_text(path: Path, columns: Sequence[str]) -> Node:
    """A table if the file has a header, else one array. `columns` helps to recognise the header."""
    text = load_text(path)
    layout = find_layout(text, columns)
    text = text[layout.first.start :]
    is_named = not all(name.isdecimal() for name in layout.names or () if name)
    node = (_table if is_named else _matrix)(_parse(text, layout), layout)
    node.note = "decimal commas" if layout.dialect.decimal_comma else ""
    return node
