"""Delimited text, as people and their spreadsheets save it."""

import re
from functools import partial
from typing import IO

import numpy as np

from voxtool.core.errors import DataError, FileError
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.files import size_of
from voxtool.inputs.formats.text_layout import COUNT, Layout, find_layout
from voxtool.inputs.formats.text_rows import TextRows, not_a_number
from voxtool.inputs.options import ReadOptions, advice
from voxtool.inputs.tree import Entry, table_of

_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_NEARLY_A_NUMBER = re.compile(r"\W{0,3}\d[\d.,]*([eEdD][-+]?\d+)?\D{0,4}")
"""Such as `(1.5`, `1.5-` or `1.5 m`: a coordinate that cannot be read, and no label."""


def load_text(stream: IO[bytes], options: ReadOptions) -> str:
    """The rest of a file as text, with plain line ends."""
    from charset_normalizer import from_bytes

    check_host_memory(3 * size_of(stream), "Reading this text")
    if options.encoding:
        text = stream.read().decode(options.encoding, errors="replace")
    else:  # Judged as prose, UTF-8 numbers can lose to mojibake, so the library gets no sample to judge.
        text = str(from_bytes(stream.read(), 1, 1, threshold=10, cp_isolation=_ENCODINGS).best())
    if "\0" in text:
        remedy = advice("Check its suffix. If it is UTF-16 with no byte-order mark, say so with {encoding}.")
        raise FileError("It has binary data where text should be.", remedy)
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\ufeff", "")


def _parse(text: str, layout: Layout) -> TextRows:
    """`text` starts at the first row. Files that were joined repeat their header or their count."""
    ignored = [re.escape(layout.header.text) + " *"] if layout.header else ["(?!)"]
    ignored += [COUNT] * layout.counted
    rows = TextRows(text, layout.first.number, layout.dialect, layout.numeric, "|".join(ignored))
    if layout.counted:
        stated = sum(map(int, re.findall(f"\n({COUNT})(?![^\n])", "\n" + text)))
        if stated != (found := len(rows.values)):
            cause = f"Line {layout.first.number:,} announces {stated:,} rows, but it has {found:,}."
            raise DataError(cause, "The file may be truncated. If it is whole, correct or remove that line.")
    return rows


def _read_numbers(rows: TextRows, column: int, may_be_whole: bool) -> np.ndarray:
    if column in rows.faults:
        raise rows.faults[column]
    exact = rows.integers(column) if may_be_whole else None
    return rows.values[:, column] if exact is None else exact


def _table(rows: TextRows, layout: Layout) -> Entry:
    table, shape = table_of(), rows.values.shape[:1]
    for column, name in enumerate(layout.names or ()):
        if name and layout.numeric[column]:
            may_be_whole = layout.words(column)[0][1].lstrip("+-").isdecimal()
            entry = table.add(name, shape, float, partial(_read_numbers, rows, column, may_be_whole))
            entry.fault = rows.faults.get(column) or rows.gaps.get(column)
        elif name:
            entry = table.add(name, shape, "T", partial(rows.words, column))
            entry.fault = not_a_number(column, *layout.label(column))
    return table


def _matrix(rows: TextRows, layout: Layout) -> Entry:
    """Rows without a header. Labels before or after three or more numbers are left out."""
    has_index = bool(layout.names and not layout.names[0])
    columns = [column for column, numeric in enumerate(layout.numeric) if numeric][has_index:]
    span = range(columns[0], columns[-1] + 1) if len(columns) >= 3 else range(len(layout.numeric))
    for column in (column for column, numeric in enumerate(layout.numeric) if not numeric):
        words = [word for _, word in layout.words(column)]
        is_alignment = layout.dialect.delimiter == "\t" and not any(words)
        if (column in span and not is_alignment) or any(map(_NEARLY_A_NUMBER.fullmatch, words)):
            raise not_a_number(column, *layout.label(column))
    rows.check()  # any column may be a coordinate
    values = rows.values if len(columns) == len(layout.numeric) else rows.values[:, columns]
    return Entry(shape=values.shape, dtype=values.dtype, load=values.view)


def read_text(stream: IO[bytes], options: ReadOptions) -> Entry:
    """A table if the file has a header, else one array."""
    text = load_text(stream, options)
    layout = find_layout(text, options.columns)
    text = text[layout.first.start :]
    is_named = not all(name.isdecimal() for name in layout.names or () if name)
    entry = (_table if is_named else _matrix)(_parse(text, layout), layout)
    entry.note = "decimal commas" if layout.dialect.decimal_comma else ""
    return entry
