"""Signs that the first three columns of text with no header are not x, y and z."""

import re
from itertools import pairwise

import numpy as np

from voxtool.core.errors import DataError
from voxtool.inputs.formats.text_layout import TextLayout
from voxtool.inputs.formats.text_numbers import INTEGER
from voxtool.inputs.formats.text_rows import quote
from voxtool.inputs.options import ReadOptions

_PADDED = re.compile(r"[-+]?0[0-9]")
_BEFORE_A_COMMA = re.compile(r"[-+]?(?:[0-9]+|[1-9][0-9]{0,2}(?:\.[0-9]{3})+)")
_SAMPLE_ROWS = 1000
_UNIX_TIME = 1e9
"""Every time stamp since 2001 is larger than this, and every map coordinate in metres or feet is smaller."""


def _axes_in_comment(layout: TextLayout, width: int) -> int | None:
    """Where names such as `tx ty tz` start in the line above the rows, if that is the 2nd or 3rd column."""
    names = [name.lower() for name in layout.comment]
    for at in (1, 2) if len(names) == width else ():
        if "x" in names[at] and names[at + 1 : at + 3] == [names[at].replace("x", axis) for axis in "yz"]:
            return at
    return None


def _names_the_rows(values: np.ndarray, words: list[str]) -> bool:
    """Whether the first column, which starts with `words`, looks like IDs or times, and not like an axis."""
    first, rest = values[:_SAMPLE_ROWS, 0], values[:_SAMPLE_ROWS, 1:4]
    if len(first) < 2 or not np.isfinite(first).all():
        return False
    steps, have_fractions = np.diff(first), (rest > np.floor(rest)).any(0)
    if first[0] > _UNIX_TIME and (steps >= 0).all() and not (np.abs(rest) > _UNIX_TIME / 10).any():
        return True
    if (first != np.floor(first)).any():
        return False
    if have_fractions.all() and all(map(INTEGER.fullmatch, words)):
        return True
    if have_fractions.any():
        return len(first) > 4 and bool((steps > 0).all())
    return (
        len(first) > 16
        and bool((steps == 1).all())
        and not (np.diff(rest, axis=0) == rest[1] - rest[0]).all()
    )


def _cut_number(layout: TextLayout) -> DataError | None:
    """With no header to count the fields, only a leading zero shows that `4,020.5` was one number."""
    if any(_PADDED.match(word) for _, word in layout.words(0)):
        return None
    pairs = ((line, *pair) for line, row in layout.rows for pair in pairwise(row[:4]))
    for line, whole, rest in pairs:
        if _PADDED.match(rest) and _BEFORE_A_COMMA.fullmatch(whole) and f"{whole},{rest}" in line.text:
            return DataError(
                f"Line {line.number:,}: {quote(f'{whole},{rest}')} could be one number or two.",
                lambda option: (
                    f"If it is one, export it with semicolons. If not, give {option('delimiter', ',')}."
                ),
            )
    return None


def _ask_for_columns(cause: str, first: int, later: int) -> DataError:
    usual, other = (",".join(str(at + axis) for axis in range(3)) for at in (first, later))
    return DataError(
        cause,
        lambda option: f"Say where x, y and z are: {option('columns', other)} or {option('columns', usual)}.",
    )


def find_ambiguity(
    values: np.ndarray, columns: list[int], layout: TextLayout, options: ReadOptions
) -> DataError | None:
    """Why the first of `values`, which are these `columns` of the text, may not be the coordinates."""
    if len(columns) < 4:
        return None
    if layout.dialect.delimiter == "," and not options.delimiter and (error := _cut_number(layout)):
        return error
    if options.columns or options.batch_column or "0" in options.column_numbers():
        return None
    first = 0 if layout.header else columns[0]  # the number that the user would give it
    if _names_the_rows(values, [word for _, word in layout.words(columns[0])]):
        cause = "Its first column of numbers could be x, or could number or time the rows."
        return _ask_for_columns(cause, first, first + 1)
    if not columns[0] and (at := _axes_in_comment(layout, len(layout.numeric))):
        return _ask_for_columns(f"It has no header, but a comment puts x in field {at + 1}.", 0, at)
    return None
