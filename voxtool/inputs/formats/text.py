"""Delimited text, as people and their spreadsheets save it."""

import re
from codecs import BOM_UTF8
from dataclasses import replace
from functools import partial
from typing import IO

import numpy as np

from voxtool.core.errors import DataError, FileError, VoxtoolError
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.files import size_of, warn_about_file
from voxtool.inputs.formats.text_columns import find_ambiguity
from voxtool.inputs.formats.text_layout import TextLayout, find_layout
from voxtool.inputs.formats.text_rows import (
    COUNT,
    NO_DATA,
    TRAILING_COMMENT,
    Dialect,
    TextRows,
    not_a_number,
    quote,
    wrong_length,
)
from voxtool.inputs.options import ReadOptions, advice
from voxtool.inputs.tree import Entry, table_of

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
"""UTF-8 covers ASCII. If that were named too, the library would copy a large file and decode it twice."""
_NEARLY_A_NUMBER = re.compile(r"\W{0,3}\d[\d.,]*([eEdD][-+]?\d+)?\D{0,4}")
"""Such as `(1.5`, `1.5-` or `1.5 m`: a coordinate that cannot be read, and no label."""
_TOTAL = re.compile(r"total(?!\W*station)|totaal|\bsum|\bsom|gesamt|итог|合[計计]", re.IGNORECASE)
_WINDOWS_NAN = re.compile(
    r"(?<![\w.])(?:1(?:[.,]#(QNAN|SNAN|IND|INF)|\.#(?:QN|SN|IN|QO|SO|IO|[JRT$])[A-Z]*)0*(?:e[-+]0+)?"
    r"|nan\(\w+\))(?!\w)"
)
"""Such as `-1.#IND00`, `1.#QNAN` and `-nan(ind)`, and what rounding to fewer digits leaves of them."""


def load_text(stream: IO[bytes], options: ReadOptions) -> str:
    """The rest of a file as text, with plain line ends."""
    from charset_normalizer import from_bytes

    check_host_memory(3 * size_of(stream), "Reading this text")
    data = stream.read().removeprefix(BOM_UTF8)  # One bad byte would make letters of it.
    if options.encoding:
        text = data.decode(options.encoding, errors="replace")
    else:  # Judged as prose, UTF-8 numbers can lose to mojibake, so the library gets no sample to judge.
        text = str(from_bytes(data, 1, 1, threshold=10, cp_isolation=_ENCODINGS).best())
    del data
    if text.count("\0", 0, 4096) > max(min(len(text), 4096) // 50, 1):
        remedy = advice("Check its suffix. If it is UTF-16 with no byte-order mark, say so with {encoding}.")
        raise FileError("It has binary data where text should be.", remedy)
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # One character is found many times faster than two.
    if ("#" in text and (".#" in text or ",#" in text)) or ("(" in text and "nan(" in text):
        text = _WINDOWS_NAN.sub(lambda found: "inf" if found[1] == "INF" else "nan", text)
    return text.replace("\ufeff", "").replace("\0", "\ufffd")


def _check_scans(text: str, first_line: int, dialect: Dialect) -> None:
    """Rows may change their length only after a count. Anywhere else, values were lost."""
    width = 0
    for number, line in enumerate(TRAILING_COMMENT.sub("", text).split("\n"), first_line):
        if re.fullmatch(COUNT, line):
            width = 0
        elif not NO_DATA.match(line):
            found = len(dialect.split(line.rstrip(dialect.delimiter)))
            if found != (width := width or found):
                raise wrong_length(number, line, found, width)


def _parse(text: str, layout: TextLayout, is_named: bool) -> TextRows:
    """Files that were joined repeat their header or their count."""
    header, start = layout.header.text if layout.header and is_named else "", layout.first.start
    first, uneven = layout.first.number, layout.counted and not is_named  # scans with and without colours
    # A column that starts empty may have numbers further down.
    parsed = [each or (is_named and layout.starts_empty(at)) for at, each in enumerate(layout.numeric)]
    rows = TextRows(
        text, first, layout.dialect, parsed, start=start, header=header, counted=layout.counted, uneven=uneven
    )
    if layout.counted:
        stated = sum(map(int, re.findall(f"\n({COUNT})(?![^\n])", "\n" + text[start:])))
        cause = f"Line {first:,} announces {stated:,} rows, but it has {len(rows.values):,}"
        if stated > len(rows.values):
            raise DataError(f"{cause}.", "It may be truncated. If it is whole, correct or remove that line.")
        if stated < len(rows.values):
            warn_about_file(f"{cause}, which were all read.", "Correct or remove that line.")
    if rows.is_uneven:
        _check_scans(text[start:], first, layout.dialect)
    return rows


def _ends_with_total(text: str, values: np.ndarray, layout: TextLayout) -> bool:
    """Whether the last row is a spreadsheet's: it is called a total, and holds the sums of the others."""
    if all(layout.numeric) or len(values) < 3:
        return False
    last = next((line for line in reversed(text[-(1 << 16) :].split("\n")) if not NO_DATA.match(line)), "")
    if not _TOTAL.search(last):
        return False
    with np.errstate(all="ignore"):  # Each row may have been rounded after it was added.
        sums, sizes = np.nansum(values[:-1], 0), np.nansum(np.abs(values[:-1]), 0)
        return bool((np.abs(values[-1] - sums) < 1e-3 * sizes).sum() >= 2)


def _read_numbers(rows: TextRows, column: int, may_be_whole: bool) -> np.ndarray:
    if column in rows.faults:
        raise rows.faults[column]
    exact = rows.integers(column) if may_be_whole else None
    return rows.values[:, column] if exact is None else exact


def _gap_among_whole_numbers(rows: TextRows, column: int) -> DataError | None:
    """A point may lack a coordinate, as pandas writes NaN. But a NaN would make points of voxels."""
    if column not in rows.gaps:
        return None
    values = rows.values[:, column]
    return None if (values > np.floor(values)).any() else rows.gaps[column]


def _table(rows: TextRows, layout: TextLayout) -> Entry:
    table, shape = table_of(), rows.values.shape[:1]
    for column, name in enumerate(layout.names or ()):
        is_late = name and layout.starts_empty(column) and column not in rows.faults
        if name and (layout.numeric[column] or (is_late and not np.isnan(rows.values[:, column]).all())):
            may_be_whole = layout.words(column)[0][1].lstrip("+-").isdecimal()
            entry = table.add(name, shape, float, partial(_read_numbers, rows, column, may_be_whole))
            entry.fault = rows.faults.get(column) or _gap_among_whole_numbers(rows, column)
        elif name:
            entry = table.add(name, shape, "T", partial(rows.words, column))
            entry.fault = not_a_number(column, *layout.label(column))
    return table


class _Matrix(Entry):
    """Rows without a header. Any column may be a coordinate, until the caller says which it uses."""

    def __init__(self, values: np.ndarray, faults: dict[int, VoxtoolError]) -> None:
        super().__init__(shape=values.shape, dtype=values.dtype, load=values.view)
        self._faults, self._is_checked = faults, True

    def read(self) -> np.ndarray:
        if self._faults and self._is_checked:
            raise next(iter(self._faults.values()))
        return super().read()

    def take_column_faults(self) -> dict[int, VoxtoolError]:
        self._is_checked = False
        return self._faults


def _matrix(rows: TextRows, layout: TextLayout, options: ReadOptions) -> Entry:
    """Labels before or after three or more numbers are left out."""
    has_index = bool(layout.names and not layout.names[0])
    numeric = layout.numeric[: rows.shortest]
    columns = [column for column, is_numeric in enumerate(numeric) if is_numeric][has_index:]
    span = range(columns[0], columns[-1] + 1) if len(columns) >= 3 else range(len(numeric))
    faults = {}
    for column in (column for column, is_numeric in enumerate(numeric) if not is_numeric):
        words = [word for _, word in layout.words(column)]
        is_alignment = layout.dialect.delimiter == "\t" and not any(words)
        if (column in span and not is_alignment) or any(map(_NEARLY_A_NUMBER.fullmatch, words)):
            faults[column] = not_a_number(column, *layout.label(column))
    columns = sorted([*columns, *faults])
    faults = faults | rows.faults | {at: gap for at, gap in rows.gaps.items() if at not in rows.faults}
    values = rows.values if len(columns) == len(layout.numeric) else rows.values[:, columns]
    matrix = _Matrix(values, {columns.index(at): fault for at, fault in faults.items() if at in columns})
    matrix.ambiguity = find_ambiguity(values, columns, layout, options)
    return matrix


def _ambiguity(rows: TextRows, layout: TextLayout, options: ReadOptions) -> DataError | None:
    if line := layout.unsure_header:
        return DataError(
            f"Line {line.number:,}, {quote(line.text)}, could be a header or a point.",
            lambda option: f"Give {option('header', True)} or {option('header', False)}.",
        )
    if rows.is_uneven and options.features is None:
        return DataError(
            f"Its scans differ in width, and share only the first {rows.shortest} values of a row.",
            lambda option: (
                f"Choose among those by number with {option('features')}, or give {option('features', '')}."
            ),
        )
    return None


def read_text(stream: IO[bytes], options: ReadOptions) -> Entry:
    """A table if the file has a header, else one array."""
    text = load_text(stream, options)
    layout = find_layout(text, options)
    is_named = not all(name.isdecimal() for name in layout.names or () if name)
    rows = _parse(text, layout, is_named)
    if has_total := _ends_with_total(text, rows.values, layout):
        rows.drop_last()
    if is_named:
        entry = _table(rows, layout)
    elif options.column_numbers() and not (layout.header or layout.numeric[0]):
        # The user counts the labels that start a line, which an array would leave out.
        entry = _table(rows, replace(layout, names=[str(column) for column in range(rows.shortest)]))
    else:
        entry = _matrix(rows, layout, options)
    entry.has_types = False
    entry.ambiguity = _ambiguity(rows, layout, options) or entry.ambiguity
    notes = [
        "decimal commas" * layout.dialect.decimal_comma,
        "thousands separated" * bool(layout.dialect.groups),
        "a row of totals left out" * has_total,
    ]
    entry.note = ", ".join(filter(None, notes))
    return entry
