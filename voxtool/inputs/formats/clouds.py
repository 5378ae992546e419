"""What PLY and PCD share: a text header, then rows of typed fields."""

from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from voxtool.core.limits import check_rows
from voxtool.inputs.formats.files import check_length, damaged, truncated
from voxtool.inputs.formats.numpy_files import read_values
from voxtool.inputs.formats.text import load_text
from voxtool.inputs.formats.text_rows import Dialect, TextRows, quote
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry, table_of

_MAX_HEADER_BYTES = 1 << 20


class Field(NamedTuple):
    """A column, or `repeats` adjacent ones under one name."""

    name: str
    dtype: np.dtype
    repeats: int = 1


def header_lines(stream: IO[bytes], last: str) -> Iterator[tuple[int, list[str]]]:
    """Each header line's number and words, up to the one that starts with `last`."""
    number = 0
    while (line := stream.readline(_MAX_HEADER_BYTES)) and stream.tell() < _MAX_HEADER_BYTES:
        number += 1
        words = line.decode("utf-8-sig", errors="replace").split()
        is_last = bool(words) and words[0].lower() == last.lower()
        if words and (is_last or line.endswith(b"\n")):
            yield number, words
        if is_last:
            return
    raise damaged(f"its header has no {last} line") if line else truncated("it ends inside its header")


def parse_count(word: str, what: str) -> int:
    """A count in a header."""
    if not (word.isascii() and word.isdecimal() and len(word) < 20):
        raise damaged(f"its header gives {what} as {quote(word)}")
    return int(word)


def row_bytes(fields: Sequence[Field]) -> int:
    """The size of one binary row."""
    return sum(field.dtype.itemsize * field.repeats for field in fields)


def field_table(fields: Sequence[Field], columns: Sequence[np.ndarray]) -> Entry:
    """A table of `[rows, repeats]` columns. Fields called `_` are padding."""
    pairs = ((field, values) for field, values in zip(fields, columns, strict=True) if field.name != "_")
    return table_of((field.name, values[:, 0] if field.repeats == 1 else values) for field, values in pairs)


def read_binary(stream: IO[bytes], fields: Sequence[Field], count: int) -> Entry:
    """`count` packed rows."""
    check_length(stream, stream.tell() + count * row_bytes(fields))
    check_rows(count, "points")
    dtype = np.dtype([(f"f{index}", f.dtype, (f.repeats,)) for index, f in enumerate(fields)])
    records = read_values(stream, (count,), dtype)
    return field_table(fields, [records[name] for name in dtype.names or ()])


def _typed(rows: TextRows, column: int, field: Field) -> np.ndarray:
    if field.dtype == np.float32 and field.name.lower() in ("rgb", "rgba"):
        exact = rows.integers(column)  # a colour's number, of which float32 would lose the blue
        if exact is not None and exact.min(initial=0) >= 0 and exact.max(initial=0) < 2**32:
            return exact.astype(np.uint32)
    if field.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return rows.values[:, column].astype(field.dtype)
    exact, limits = rows.integers(column), np.iinfo(field.dtype)
    if exact is None or int(exact.min(initial=0)) < limits.min or int(exact.max(initial=0)) > limits.max:
        return rows.values[:, column]  # writers often declare the wrong type; the text is the truth
    return exact.astype(field.dtype)


def read_ascii(
    stream: IO[bytes],
    options: ReadOptions,
    fields: Sequence[Field],
    first_line: int,
    wanted: range,
    is_last: bool,
) -> Entry:
    """The rows numbered `wanted`. If they are the last thing in the file, no others may follow."""
    columns = [field for field in fields for _ in range(field.repeats)]
    count = wanted.stop - wanted.start
    check_rows(count, "points")
    taken = range(min(wanted.start, 1 << 61), 1 << 62 if is_last else min(wanted.stop, 1 << 62))
    rows = TextRows(load_text(stream, options), first_line, Dialect(), [True] * len(columns), rows=taken)
    rows.check()
    if (found := len(rows.values)) != count:
        detail = f"its header says {count:,} points, but it has {found:,}"
        raise truncated(detail) if found < count else damaged(detail)
    typed = (_typed(rows, column, field) for column, field in enumerate(columns))
    return field_table(fields, [np.stack([next(typed) for _ in range(f.repeats)], 1) for f in fields])
