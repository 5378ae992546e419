"""What PLY and PCD share: a text header, then rows of typed fields. ROS' messages have such rows too."""

import re
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from voxtool.core.limits import check_rows
from voxtool.inputs.formats.counts import fewer_points
from voxtool.inputs.formats.files import check_length, damaged, size_of, truncated
from voxtool.inputs.formats.numpy_files import read_values
from voxtool.inputs.formats.text_numbers import is_number, spelling_of_rows
from voxtool.inputs.formats.text_rows import NO_DATA, TextRows, quote
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry, table_of

MAX_ROW_VALUES = 1 << 16
_MAX_HEADER_BYTES = 1 << 20
_MAP_SIZES = (1 << 15, 1 << 24)
"""Between these, float32 moves a value by up to 0.002 to 0.5."""


class Field(NamedTuple):
    """A column, or `repeats` adjacent ones under one name."""

    name: str
    dtype: np.dtype
    repeats: int = 1


def header_lines(stream: IO[bytes], last: str) -> Iterator[tuple[int, list[str]]]:
    """Each header line's number and words, up to the one that starts with `last`."""
    stream.seek(0)
    head = stream.read(_MAX_HEADER_BYTES)
    first_end = re.search(rb"\r+\n|[\r\n]", head)
    end, done = (
        b"\r" if first_end and first_end[0] == b"\r" else b"\n",
        0,
    )  # old Macs end lines with the first
    for number, line in enumerate(re.finditer(b"[^%b]*%b|[^%b]+" % (end, end, end), head), 1):
        words, done = line[0].decode("utf-8-sig", errors="replace").split(), line.end()
        is_last = bool(words) and words[0].lower() == last.lower()
        if words and (is_last or line[0].endswith(end)):
            yield number, words
        if is_last:
            stream.seek(done)
            return
    has_points = b"\0" in head or re.search(rb"[\r\n][-+.,\deE \t]{5,}[\r\n]", head) or done < size_of(stream)
    raise damaged(f"its header has no {last} line") if has_points else truncated("it ends inside its header")


def parse_count(word: str, what: str) -> int:
    """A count in a header."""
    if not (word.isascii() and word.isdecimal() and len(word) < 20):
        raise damaged(f"its header gives {what} as {quote(word)}")
    return int(word)


def row_bytes(fields: Sequence[Field]) -> int:
    """The size of one binary row."""
    return sum(field.dtype.itemsize * field.repeats for field in fields)


def add_fields(table: Entry, fields: Sequence[Field], columns: Sequence[np.ndarray]) -> Entry:
    """`table`, with these `[rows, repeats]` columns added. Fields called `_` are padding."""
    for field, values in zip(fields, columns, strict=True):
        if field.name != "_":
            table.add_values(field.name, values[:, 0] if field.repeats == 1 else values)
    return table


def record_type(fields: Sequence[Field]) -> np.dtype:
    """One binary row."""
    return np.dtype([(f"f{index}", field.dtype, (field.repeats,)) for index, field in enumerate(fields)])


def record_table(fields: Sequence[Field], records: np.ndarray) -> Entry:
    """A table of binary rows."""
    return add_fields(table_of(), fields, [records[name] for name in records.dtype.names or ()])


def read_binary(stream: IO[bytes], fields: Sequence[Field], count: int) -> Entry:
    """`count` packed rows."""
    found, rest = divmod(size_of(stream) - stream.tell(), row_bytes(fields))
    if found < count and not rest:
        raise fewer_points(count, found)
    check_length(stream, stream.tell() + count * row_bytes(fields))
    check_rows(count, "points")
    return record_table(fields, read_values(stream, (count,), record_type(fields)))


def _were_doubles(values: np.ndarray) -> bool:
    """Whether some map coordinate has digits that no float32 prints, however it is rounded."""
    values = values[(np.abs(values) > _MAP_SIZES[0]) & (np.abs(values) < _MAP_SIZES[1])]
    for decimals in range(9):
        is_near = np.abs(values - values.astype(np.float32)) < 0.501 * 10.0**-decimals
        values = values[~is_near | (values.round(decimals) != values)]
    return bool(len(values))


def _typed(rows: TextRows, column: int, field: Field) -> np.ndarray:
    if field.dtype == np.float32 and field.name.lower() in ("rgb", "rgba"):
        exact = rows.integers(column)  # a colour's number, of which float32 would lose the blue
        if exact is not None and exact.min(initial=0) >= 0 and exact.max(initial=0) < 2**32:
            return exact.astype(np.uint32)
    is_axis = field.name.lower() in ("x", "y", "z")
    if field.dtype == np.float32 and is_axis and _were_doubles(rows.values[:, column]):
        return rows.values[:, column]
    if field.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return rows.values[:, column].astype(field.dtype)
    exact, limits = rows.integers(column), np.iinfo(field.dtype)
    if exact is None or int(exact.min(initial=0)) < limits.min or int(exact.max(initial=0)) > limits.max:
        return rows.values[:, column]  # writers often declare the wrong type; the text is the truth
    return exact.astype(field.dtype)


def rows_after(text: str, count: int) -> list[str]:
    """The lines that follow the first `count` rows and start with a number. A closing word does not."""
    if text.count("\n") + (not text.endswith("\n")) <= count:
        return []
    rows = [line for line in text.split("\n") if not NO_DATA.match(line)]
    return [line for line in rows[count:] if is_number(line.split()[0] if line.split() else "")]


def read_ascii(
    text: str, first_line: int, options: ReadOptions, fields: Sequence[Field], wanted: range
) -> Entry:
    """The rows numbered `wanted`."""
    columns = [field for field in fields for _ in range(field.repeats)]
    check_rows(count := wanted.stop - wanted.start, "points")
    taken = range(min(wanted.start, 1 << 61), min(wanted.stop, 1 << 62))
    rows = TextRows(text, first_line, spelling_of_rows(text, options), [True] * len(columns), rows=taken)
    if (found := len(rows.values)) < count:
        raise fewer_points(count, found)
    table, start = table_of(), 0
    for field in fields:
        own, start = range(start, start + field.repeats), start + field.repeats
        if field.name == "_":
            continue
        if faults := [fault for column, fault in (rows.gaps | rows.faults).items() if column in own]:
            table.adopt(Entry(field.name, table, (count,), field.dtype)).fault = faults[0]
        else:
            values = np.stack([_typed(rows, column, field) for column in own], 1)
            table.add_values(field.name, values[:, 0] if field.repeats == 1 else values)
    return table
