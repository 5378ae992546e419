"""Working out, from its first lines, how a delimited text file is laid out."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from voxtool.core.errors import DataError
from voxtool.inputs.formats.text_numbers import INTEGER, Word, choose_spelling, is_number
from voxtool.inputs.formats.text_rows import COMMENT, COUNT, MISSING, NO_DATA, Dialect, quote
from voxtool.inputs.options import ReadOptions, advice

_SAMPLE_LINES = 200
_SAMPLE_CHARS = 1 << 16
_DELIMITERS = ("\t", ";", ",", "|", None)
_UNIT = re.compile(r"\s*(\([^()]*\)|\[[^\[\]]*\])")
_STARTS_A_NUMBER = re.compile(r"\W?[0-9]|nan$|-?inf$", re.IGNORECASE)


class Line(NamedTuple):
    """A line, with its number and where it starts in the text."""

    number: int
    start: int
    text: str


Row = tuple[Line, list[str]]


@dataclass(frozen=True)
class TextLayout:
    """What the first lines say about the rest."""

    dialect: Dialect
    numeric: list[bool]
    first: Line
    """The first row of data."""
    header: Line | None = None
    names: list[str] | None = None
    """One per column; empty for a row index."""
    counted: bool = False
    """Whether a line of its own gives the number of rows that follow, as in PTS files."""
    rows: Sequence[Row] = ()
    """The first rows of data."""
    comment: Sequence[str] = ()
    """The words of the line above them."""
    unsure_header: Line | None = None
    """A first row of `0 1 2`, where nothing shows whether it is a header."""

    def words(self, column: int) -> list[tuple[int, str]]:
        """A column's first values, with their line numbers."""
        return [(line.number, row[column]) for line, row in self.rows if column < len(row)] or [(0, "")]

    def starts_empty(self, column: int) -> bool:
        """Whether a column's first values are all missing."""
        return all(word.lower() in MISSING for _, word in self.words(column))

    def label(self, column: int) -> tuple[int, str]:
        """The first value that shows a column not to be numeric, with its line number."""
        words = self.words(column)
        return next((item for item in words if not is_number(item[1])), words[0])


def _sample(text: str) -> Iterator[Line]:
    """Lines from the top, until enough of them hold digits."""
    start = number = rows = chars = 0
    while start < len(text) and rows < _SAMPLE_LINES and (chars < _SAMPLE_CHARS or rows < 4):
        end = text.find("\n", start) % (len(text) + 1)
        number += 1
        if line := text[start:end].rstrip(" "):
            if not NO_DATA.match(line):
                line = re.sub(r"(?<=\d)[ \t]+#[ \t].*", "", line)
                rows, chars = rows + 1, chars + len(line)
            yield Line(number, start, line)
        start = end + 1


def _trimmed(fields: list[str]) -> list[str]:
    return fields[: max((index + 1 for index, field in enumerate(fields) if field), default=0)]


def _is_label(field: str) -> bool:
    """Whether a field has a word that is no number, as `tree 7` has."""
    return not all(map(is_number, field.split()))


def _check_spaces(lines: Sequence[Line], texts: Sequence[str]) -> str | None:
    """The delimiter where splitting `texts` at spaces gives most numbers, but may cut a tab's field."""
    rows = [[field for field in Dialect("\t").split(text) if field] for text in texts]
    numbers = [sum(map(is_number, row)) for row in rows]
    parts = ([is_number(word) for word in field.split()] for row in rows for field in row)
    cut = [words for words in parts if len(words) > 1 and any(words)]
    if not cut or max(numbers) < 2 or any(sum(words) > 2 and all(words) for words in cut):
        return None
    widths = {text.count("\t") for text in texts}
    has_header = any({line.text.count("\t")} == widths for line in lines if not re.search("[0-9]", line.text))
    if len(widths) == 1 and (has_header or not any(words[0] for words in cut)):
        return "\t"
    if max(numbers) < 3 or 0 in widths:
        return None
    raise DataError(
        "It has both tabs and spaces between numbers, and the spaces could be part of a field.",
        lambda option: (
            f"Give {option('delimiter', 'tab')}, or {option('delimiter', 'space')} if both separate."
        ),
    )


def _choose_delimiter(lines: Sequence[Line], decimal: str | None) -> str | None:
    """The one that makes the most numbers of the last lines, which are past any title."""
    texts = [line.text[:2000] for line in lines if re.search("[0-9]", line.text)]
    texts = texts[-min(max(len(texts) // 2, 2), 20) :]
    scores = {}
    commas_separate = any(re.search(r'"|, |,[^\s;|]*,', text) for text in texts)
    for delimiter in _DELIMITERS:
        if delimiter == decimal == "," and not commas_separate:
            continue
        if delimiter and not any(delimiter in text for text in texts):
            continue
        rows = [Dialect(delimiter).split(text) for text in texts]
        words = [word for row in rows for word in row if word]
        # In `1,500 200,300`, the space separates fields; in `1 500.2,300`, thousands.
        numbers = sum(
            is_number(word) and (delimiter != "," or " " not in word or "." in word) for word in words
        )
        is_even = len(set(map(len, rows))) == 1
        labels = sum(map(_is_label, (word for word in words if not is_number(word))))
        # Beside labels, spaces would win by cutting `1 500.2` or `tree 7` in two.
        if delimiter and is_even and numbers == len(words) - labels * (delimiter != ",") >= 3 * len(rows):
            return delimiter
        scores[delimiter] = (numbers, is_even, numbers - len(words))
        if not delimiter and is_even and numbers == len(words) >= 3 * len(rows):
            scores = {None: scores[None]}
    best = max(scores, key=scores.__getitem__)
    return best or (_check_spaces(lines, texts) if any("\t" in text for text in texts) else None)


def _names(line: Line, dialect: Dialect, wanted: set[str]) -> list[str] | None:
    """The column names in a line, less any units, if those that we look for are among them."""
    text = re.sub(rf"^\s*{COMMENT}+\s*([\w ]+:)?", "", line.text[:_SAMPLE_CHARS])
    for spelling in (_UNIT.sub("", text), text):
        for delimiter in (dialect.delimiter, *_DELIMITERS):
            names = _trimmed(Dialect(delimiter).split(spelling))
            names = [name.strip("'") for name in names]
            if wanted <= {name.lower() for name in names}:
                return names
    return None


def _is_data(row: list[str], numeric: Sequence[bool]) -> bool:
    """Whether a line is a row, sound or faulty, and not a title."""
    expected = [word for word, is_numeric in zip(row, numeric, strict=False) if is_numeric]
    if len(_trimmed(row)) <= len(numeric) <= len(row) and _STARTS_A_NUMBER.match(expected[0]):
        return True
    if sum(map(is_number, expected)) >= min(sum(numeric), 3):
        return True
    numbers = [is_number(word) for word in re.split(r"[\s,;|]+", " ".join(row)) if word]
    return 2 * sum(numbers) > len(numbers) or (any(numbers) and row[0].lower() in MISSING)


def _is_numbered(row: list[str]) -> bool:
    """Whether a row is like the header that pandas writes for columns without names."""
    labels = row[1:] if row[0] == "" else row
    return len(labels) >= 3 and labels == [str(index) for index in range(len(labels))]


def _are_floats(rows: Sequence[Row]) -> bool:
    """Whether `rows` show that `0 1 2` is not one of them: no number in them is, or would be, so spelled."""
    words = [word for _, row in rows for word in row[:3]]
    if any(map(INTEGER.fullmatch, words)):
        return False
    return len(rows) >= 100 or any(re.search(r"[.,](0+$|[0-9]{5})", word) for word in words)


def _numeric_columns(rows: Sequence[list[str]], width: int) -> list[bool]:
    """A column is numeric if at least half of what it holds is numbers."""
    numbers, others = [0] * width, [0] * width
    for row in rows:
        for column, word in enumerate(row[:width]):
            if word.lower() not in MISSING:
                (numbers if is_number(word) else others)[column] += 1
    return [0 < count >= other for count, other in zip(numbers, others, strict=True)]


def _first_row(rows: Sequence[Row], numeric: Sequence[bool]) -> int:
    """Where the data start."""
    return next((at for at, (_, row) in enumerate(rows) if any(numeric) and _is_data(row, numeric)), 0)


def _measure(rows: Sequence[Row]) -> tuple[int, list[bool]]:
    """How many fields a typical row has, and which are numbers. Empty ones at the end have no entry."""
    later = [row for _, row in rows if any(map(is_number, row))]
    later = later[len(later) // 2 :]
    widths = Counter(map(len, later))
    fields = max(widths, key=lambda width: (widths[width], width), default=0)
    typical = [row for row in later if len(row) == fields]
    return fields, _numeric_columns(typical, max((len(_trimmed(row)) for row in typical), default=0))


def _named_header(sample: Sequence[Line], first: Line, dialect: Dialect, wanted: set[str]) -> Row | None:
    """The nearest line above `first` that has the names we look for, even in a comment.

    Failing that, the next such line that is no comment: what came before it was a block of settings.
    """
    above = [line for line in sample if line < first][-_SAMPLE_LINES:]
    below = [line for line in sample if line >= first and not NO_DATA.match(line.text)]
    for line in (*reversed(above), *below):
        if all(name in line.text.lower() for name in wanted) and (names := _names(line, dialect, wanted)):
            return line, names
    return None


def _has_row_index(line: Line, data: Sequence[Row]) -> bool:
    """Whether rows start with a name that the header leaves out: R's quoted one, or pandas' count."""
    if line.text.startswith(" "):
        return all(row[0] == str(index) for index, (_, row) in enumerate(data))
    return bool(re.match('"[^"]*"[^"]*$', data[0][0].text))


def _check_title(title: Row, width: int) -> None:
    """Refuse to pass over a line that puts x, y and z elsewhere than in the first three columns."""
    line, names = title
    words = [name.lower() for name in names]
    for at in range(len(words)):
        axes = "".join(words[at : at + 3])
        if sorted(words[at : at + 3]) == ["x", "y", "z"] and (axes != "xyz" or (at and width > 3)):
            raise DataError(
                f"Line {line.number:,} has {len(names)} names for {width} columns: {quote(line.text)}.",
                lambda option: f"Correct it, or number x, y and z, as in {option('columns', '0,1,2')}.",
            )


def _fitted(header: Row, rows: Sequence[Row]) -> tuple[Row | None, Sequence[Row]]:
    """`header`, unless it is only a title that mentions x and y; and the rows of data."""
    line, names = header
    below = [row for row in rows if row[0] > line]
    fields, numeric = _measure(below)
    data = below[_first_row(below, numeric) :]
    if not data or len(numeric) <= len(names) <= fields:  # only rows such as the units' may be passed over
        top = next((at for at, (_, row) in enumerate(below) if any(map(_STARTS_A_NUMBER.match, row))), 0)
        return header, data if NO_DATA.match(line.text) else below[top:]
    if len(names) == fields - 1 and _has_row_index(line, data):
        return (line, ["", *names]), data
    is_adjacent = data[0] == below[0] and not NO_DATA.match(line.text)
    return header if is_adjacent and len(names) <= fields + 2 else None, data


def _other_header(
    rows: Sequence[Row], first: int, fields: int, width: int, is_sure: bool
) -> tuple[Row | None, int]:
    """A header without the names we look for, and where the data start. The user may be sure of one."""
    row, below = rows[first][1], rows[first + 1 :]
    if below and _is_numbered(row) and (is_sure or not row[0] or _are_floats(below)):
        return rows[first], first + 1
    names = _trimmed(rows[first - 1][1]) if first else []
    if width <= len(names) <= fields and all(names[1:]) and not any(map(is_number, names)):
        return (rows[first - 1][0], names), first
    if is_sure and not first:  # numbers, which name nothing
        return (rows[0][0], [str(index) for index in range(width)]), 1
    return None, first


def _find_header(
    sample: Sequence[Line], rows: Sequence[Row], dialect: Dialect, end: Line, options: ReadOptions
) -> tuple[Row | None, Sequence[Row]]:
    """The header, and the rows of data below it or below any titles."""
    fields, numeric = _measure(rows)
    first = _first_row(rows, numeric)
    wanted = {name.lower() for name in options.columns if not name.isdecimal()} or {"x", "y"}
    named = _named_header(sample, rows[first][0] if any(numeric) else end, dialect, wanted)
    header, data = _fitted(named, rows) if named else (None, rows)
    if header or not any(numeric):
        return header, data
    header, first = _other_header(rows, first, fields, len(numeric), bool(options.header))
    if named and not (header or options.columns):
        _check_title(named, len(numeric))
    return header, rows[first:]


def find_layout(text: str, options: ReadOptions) -> TextLayout:
    """The layout of `text`, as far as the options leave it open."""
    sample = list(_sample(text))
    lines = [line for line in sample if not NO_DATA.match(line.text)]
    delimiter = options.delimiter or _choose_delimiter(lines, options.decimal)
    dialect = Dialect(None if delimiter == " " else delimiter)
    rows: Sequence[Row] = [(line, dialect.split(line.text)) for line in lines]
    end = Line(sample[-1].number + 1 if sample else 1, len(text), "")
    _, numeric = _measure(rows)
    header, data = (
        (None, rows) if options.header is False else _find_header(sample, rows, dialect, end, options)
    )
    if not header and not any(numeric):
        remedy = advice("Check that it is delimited text, or give the {delimiter}.")
        raise DataError("Its first lines have no rows of numbers.", remedy)

    top = data[0][0] if data else end
    line, names = header or (None, None)
    width = len(names or numeric)
    counted = width > 2 and bool(re.fullmatch(COUNT, top.text))
    if not (data := data[counted:]):
        return TextLayout(dialect, [True] * width, top, line, names, counted)
    numeric = _numeric_columns([row for _, row in data], width)
    words = [Word(at.number, column, word) for at, row in data for column, word in enumerate(row)]
    dialect = choose_spelling(dialect.delimiter, words, text, top.start, options)
    above = [each for each in sample if each < top]
    comment = _names(above[-1], dialect, set()) if above and options.header is None else None
    is_unsure = (
        options.header is None and not (header or counted) and len(data) > 1 and _is_numbered(data[0][1])
    )
    unsure = top if is_unsure else None
    return TextLayout(dialect, numeric, top, line, names, counted, data, comment or (), unsure)
