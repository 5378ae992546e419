"""How a text file spells its numbers: the decimal mark, and what separates thousands."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from voxtool.core.errors import DataError
from voxtool.inputs.formats.text_rows import SPACES, Dialect, quote
from voxtool.inputs.options import ReadOptions

INTEGER = re.compile(r"[-+\u2212]?[0-9]+")
_EITHER = re.compile(r"[-+\u2212]?[1-9][0-9]{0,2}[.,][0-9]{3}")
"""A fraction, or a number of thousands."""
_MARKED = re.compile(r'(?<![^\s;|"])[-+\u2212]?[0-9]+[.,][0-9]+(?![^\s;|"])')
_HUNDREDS = re.compile(r"[-+\u2212]?[1-9][0-9]{0,2}")
_FRACTION = re.compile(r"(?<![0-9])(?:0|[0-9]{4,})\.[0-9]|[0-9]\.(?:[0-9]{1,2}|[0-9]{4,})(?![0-9])")
"""A number whose point cannot separate thousands."""
_SEARCHED_WORDS, _SEARCHED_CHARS = 100_000, 10_000_000


def _number_pattern(point: str, group: str) -> re.Pattern[str]:
    groups = "|".join(
        f"(?:[{marks}][0-9]{{3}})+" for marks in (group, "'\u2019", SPACES)
    )  # one kind to a number
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?P<groups>{groups})"
    digits = rf"(?:(?:{whole})(?:[{point}][0-9]+|\.)?|[{point}][0-9]+)(?:e[-+\u2212]?[0-9]+)?"
    return re.compile(rf"[-+\u2212]?(?:{digits}|nan|inf|infinity)", re.IGNORECASE)


_WITH_POINT, _WITH_COMMA = _number_pattern(".", ","), _number_pattern(",", ".")


class Word(NamedTuple):
    """A field of one of the first rows."""

    line: int
    column: int
    text: str


def is_number(word: str) -> bool:
    """Whether `word` is a number in any spelling."""
    return bool(_WITH_POINT.fullmatch(word) or _WITH_COMMA.fullmatch(word))


def _later_evidence(text: str, start: int, delimiter: str | None) -> list[str]:
    """The first number in `text[start:]` whose mark can only be a decimal one."""
    if text.find(",", start) < 0 and delimiter not in (";", "\t"):
        return []
    if delimiter == ",":  # only quoted numbers can have commas
        if (start := text.find('"', start)) < 0:
            return []
        text, start = " ".join(text[start : start + _SEARCHED_CHARS].split('"')[1::2]), 0
    words = (
        found[0] for found, _ in zip(_MARKED.finditer(text, start), range(_SEARCHED_WORDS), strict=False)
    )
    return next(([word] for word in words if not _EITHER.fullmatch(word)), [])


def _among_hundreds(marked: Sequence[Word], words: Sequence[Word], text: str, start: int) -> Word | None:
    """A `1.151` in a column with a `432`, where no value is plainly a fraction. No format prints both.

    Nor does one print x and z with decimals, and y without.
    """
    columns = {word.column for word in words if _HUNDREDS.fullmatch(word.text)}
    if 1 in columns and {0, 2} <= {word.column for word in marked}:
        columns.add(0)
    found = next((word for word in marked if word.column in columns), None)
    return None if not found or _FRACTION.search(text, start, start + _SEARCHED_CHARS) else found


def _guess_comma(delimiter: str | None, words: Sequence[Word], text: str, start: int) -> bool:
    """Whether the decimal mark is a comma. Where the values do not show it, the user must."""
    marked = [word for word in words if "," in word.text or "." in word.text]
    clear = [word.text for word in marked if not _EITHER.fullmatch(word.text)]
    if (clear := clear or _later_evidence(text, start, delimiter)) or not marked:
        return 2 * sum(not _WITH_POINT.fullmatch(word) for word in clear) > len(clear)
    comma = all("," in word.text for word in marked)
    whole = {word.column for word in words if INTEGER.fullmatch(word.text)}
    unclear = next((word for word in marked if word.column in whole or delimiter == ","), None)
    is_local = comma or delimiter == ";"
    if not is_local and not (unclear and delimiter == "\t"):  # as programs write them, and no spreadsheet
        unclear = _among_hundreds(marked, words, text, start)
        if not unclear:
            return False
    line, _, word = unclear or marked[0]
    own, other = ",." if "," in word else ".,"
    raise DataError(
        f"Line {line:,}: {quote(word)} could be a fraction or a number of thousands.",
        lambda option: (
            f"Give {option('decimal', own)} for a fraction, or {option('decimal', other)} for thousands."
        ),
    )


def choose_spelling(
    delimiter: str | None, words: Sequence[Word], text: str, start: int, options: ReadOptions
) -> Dialect:
    """The dialect of the rows in `text[start:]`, which begin with `words`."""
    words = [word for word in words if is_number(word.text)]
    comma = options.decimal == "," if options.decimal else _guess_comma(delimiter, words, text, start)
    pattern = _WITH_COMMA if comma else _WITH_POINT
    matches = (pattern.fullmatch(word.text) for word in words if not _EITHER.fullmatch(word.text))
    marks = {match["groups"][0] for match in matches if match and match["groups"]}
    other = "." if comma else ","
    if options.decimal and text.find(other, start) >= 0 and (other != delimiter or '"' in text):
        marks.add(other)
    kinds = (
        ("," if marks & {",", "."} else ""),
        "'\u2019" * bool(marks & {"'", "\u2019"}),
        SPACES * bool(marks & set(SPACES)),
    )
    return Dialect(delimiter, comma, tuple(filter(None, kinds)))


def spelling_of_rows(text: str, options: ReadOptions) -> Dialect:
    """The dialect of a PLY or PCD file's rows. Exporters in some locales write decimal commas."""
    comma = options.decimal == "," if options.decimal else "," in text and "." not in text
    return Dialect(None, comma)
