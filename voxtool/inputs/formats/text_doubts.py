"""Signs that the first three columns of text with no header are not x, y and z."""

import re
from itertools import pairwise

import numpy as np

from voxtool.inputs.formats.files import doubt
from voxtool.inputs.formats.text_layout import TextLayout
from voxtool.inputs.formats.text_rows import quote
from voxtool.inputs.options import ReadOptions, advice

_PADDED = re.compile(r"[-+]?0[0-9]")
_BEFORE_A_COMMA = re.compile(r"[-+]?(?:[0-9]+|[1-9][0-9]{0,2}(?:\.[0-9]{3})+)")


def _doubt_columns(cause: str, first: int) -> None:
    columns = ",".join(str(first + axis) for axis in range(3))
    doubt(cause, lambda option: f"If x, y and z come later, give {option('columns', columns)}.")


def _axes_in_comment(layout: TextLayout, width: int) -> int | None:
    """Where names such as `tx ty tz` start in the line above the rows, if that is the 2nd or 3rd column."""
    names = [name.lower() for name in layout.comment]
    for at in (1, 2) if len(names) == width else ():
        if "x" in names[at] and names[at + 1 : at + 3] == [names[at].replace("x", axis) for axis in "yz"]:
            return at
    return None


def _numbers_the_rows(values: np.ndarray) -> bool:
    """Whether the first column is whole numbers that keep rising, beside fractions."""
    first, rest = values[:1000, 0], values[:1000, 1:4]
    is_rising = len(first) > 4 and (first == np.floor(first)).all() and (first[1:] > first[:-1]).all()
    return bool(is_rising and (rest != np.floor(rest)).any())


def _check_cut_numbers(layout: TextLayout) -> None:
    """With no header to count the fields, only a leading zero shows that `4,020.5` was one number."""
    if any(_PADDED.match(word) for _, word in layout.words(0)):
        return
    pairs = ((line, *pair) for line, row in layout.rows for pair in pairwise(row[:4]))
    for line, whole, rest in pairs:
        if _PADDED.match(rest) and _BEFORE_A_COMMA.fullmatch(whole) and f"{whole},{rest}" in line.text:
            doubt(
                f"Line {line.number:,}: {quote(f'{whole},{rest}')} was read as two values.",
                lambda option: (
                    f"If it is one, export it with semicolons. If not, give {option('delimiter', ',')}."
                ),
            )
            return


def check_columns(values: np.ndarray, columns: list[int], layout: TextLayout, options: ReadOptions) -> None:
    """Report what could make other `columns` of the text the coordinates than the user thinks."""
    if options.columns and columns[0]:
        cause = f"It starts with labels or a row index, so column 0 is field {columns[0] + 1}."
        doubt(cause, advice("Check the numbers in {columns}."))
    if options.columns or options.batch_column or len(columns) < 4:
        return
    if layout.dialect.delimiter == "," and not options.delimiter:
        _check_cut_numbers(layout)
    if _numbers_the_rows(values):
        _doubt_columns("Its first column numbers the rows, but was read as x.", 1)
    elif not columns[0] and (at := _axes_in_comment(layout, len(layout.numeric))):
        _doubt_columns(f"Its first column was read as x, though a comment puts x in field {at + 1}.", at)
