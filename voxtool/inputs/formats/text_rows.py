"""Rows of numbers in text, parsed a block at a time. Only a block with a fault is looked at closely."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voxtool.core.errors import DataError
from voxtool.core.progress import report
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.text_parsers import choose_parser
from voxtool.inputs.options import advice
from voxtool.inputs.tree import counted

COMMENT = r"(?:#(?!N/A|[A-Z/0]+[!?])|//|%|```)"
"""What starts a comment. A spreadsheet's `#N/A` or `#DIV/0!` does not: it is a bad value."""
COUNT = r"[ \t]*[0-9]{1,18}[ \t]*"
"""A line that says how many rows follow it."""
MISSING = ("", "na", "n/a", "#n/a", "null", "none", "-")
_FILLER = r"[ \t\v\f\x1a-\x1f\x85\xa0\u2000-\u200b\u2028\u2029\u202f\u3000,;|\"]*"
NO_DATA = re.compile(rf"{_FILLER}$|[ \t\"]*{COMMENT}")
TRAILING_COMMENT = re.compile(r'(?<=\d)[ \t]+#[ \t][^"\n]*$', re.MULTILINE)
SPACES = "\xa0\u202f "
_WORD = re.compile(r"(?<![^ \t])[-+\u2212]?[1-9]\d{0,2}(?:[\xa0\u202f]\d{3})+(?:[.,]\d+)?(?![^ \t])|\S+")
_SWAP_MARKS = str.maketrans(",.", ".,")
_BLOCK_CHARS = 1 << 20
_NUMBER_STARTS = "-0123456789"


def _words(line: str) -> list[str]:
    """Where plain spaces separate the fields, a no-break space before three digits separates thousands."""
    if line.isascii() or not re.search(r"\S[ \t]+\S", line):
        return line.split()
    return _WORD.findall(line)


@dataclass(frozen=True)
class Dialect:
    """How fields are separated and numbers are spelled."""

    delimiter: str | None = None
    """None for any run of spaces and tabs."""
    decimal_comma: bool = False
    groups: tuple[str, ...] = ()
    """The kinds of marks that separate thousands, once the decimal mark is a point."""

    def reader(self, lines: Sequence[str], strict: bool = False) -> "csv._reader":  # type: ignore[name-defined]
        """The fields of each row."""
        spaced = lines if self.delimiter else (" ".join(_words(line)) for line in lines)
        return csv.reader(spaced, delimiter=self.delimiter or " ", skipinitialspace=True, strict=strict)

    def split(self, line: str) -> list[str]:
        """One line's fields, as they are spelled."""
        try:
            return [field.strip() for field in next(self.reader([line]), [])]
        except csv.Error:
            return [line]

    def respell(self, block: str) -> str:
        """`block` with its numbers as Python writes them. A mark of the wrong kind stays wrong."""
        block = block.replace("\u2212", "-")
        if not (self.decimal_comma or self.groups):
            return block
        if self.delimiter != ",":
            return self._respell_numbers(block)
        parts = block.split('"')
        for marks in self.groups:  # Outside quotes a comma ends the field, so only the others can group.
            if marks := marks.replace(",", "." * self.decimal_comma):
                parts[::2] = _ungroup("\0".join(parts[::2]), marks, "").split("\0")
        if len(parts) > 1:
            parts[1::2] = self._respell_numbers("\0".join(parts[1::2])).split("\0")
        return '"'.join(parts)

    def _respell_numbers(self, text: str) -> str:
        text = text.translate(_SWAP_MARKS) if self.decimal_comma else text
        if self.groups and not self.delimiter:  # here a space always separates fields
            text = text.replace(" ", "\t")
        for marks in self.groups:
            text = _ungroup(text, marks, ",")
        return text


def _ungroup(text: str, marks: str, inside: str) -> str:
    """`text` without the `marks` between thousands. A number does not begin or end at one of `inside`."""
    grouped = rf"(?<![\d.{inside}])[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+(?![\d{inside}])"
    return re.sub(grouped, lambda number: "".join(filter(str.isdigit, number[0])), text)


def quote(text: str) -> str:
    """A user's text, cut short, for a message."""
    return repr(text if len(text) <= 40 else text[:40] + "...")


class _Block(NamedTuple):
    """Some lines that hold data."""

    numbers: Sequence[int]
    """Each line's number in the file."""
    text: str
    respelled: str
    """The same, with numbers as Python writes them."""


def _survey(text: str) -> tuple[int, bool]:
    """How many lines `text` has, and whether each starts with a digit or a minus."""
    chars = np.frombuffer(f"\n{text}\0".encode(errors="replace"), np.uint8)
    breaks, following = chars[:-1] == ord("\n"), chars[1:]
    is_other = following - ord("0") > 9  # Smaller bytes wrap around.
    is_other &= following != ord("-")
    is_other &= breaks
    return int(np.count_nonzero(breaks)), not is_other.any()


class TextRows:
    """The rows of `text` from `start` on, where line `first_line` of its file begins.

    `numeric` says which columns to parse. Comments and empty rows are skipped, as are repeats of the `header`
    and, if the rows are `counted`, their counts. Of the others, `rows` says which to take. If they may be
    `uneven`, a row of three or more values is cut or padded to the right length.
    """

    def __init__(
        self,
        text: str,
        first_line: int,
        dialect: Dialect,
        numeric: Sequence[bool],
        *,
        start: int = 0,
        header: str = "",
        counted: bool = False,
        rows: range = range(1 << 62),
        uneven: bool = False,
    ) -> None:
        self._text, self._first_line, self._dialect, self._rows = text, first_line, dialect, rows
        self._numeric, self._uneven = list(numeric), uneven
        self.shortest = len(numeric)
        """The fewest values in a row."""
        self.is_uneven = False
        """Whether any row has another number of them."""
        ignored = [re.escape(header) + " *$"] * bool(header) + [COUNT + "$"] * counted
        self._skipped = re.compile("|".join([NO_DATA.pattern, *ignored]))
        self._skips_numbers = counted or header.startswith(tuple(_NUMBER_STARTS))
        self._any_skipped = re.compile(f"\n(?:{self._skipped.pattern})", re.MULTILINE)
        self.gaps: dict[int, DataError] = {}
        """Each column's first missing value. They are NaN."""
        self.faults: dict[int, DataError] = {}
        """Each column's first value that is not a number."""
        self._parser, self._spans = choose_parser(len(text)), list(self._cut(start))
        most = min(sum(lines for _, _, lines, _ in self._spans), len(rows), len(text) // len(numeric) + 1)
        check_host_memory(8 * most * len(numeric), f"Reading {most:,} lines")
        values, count = np.empty((most, len(numeric))), 0
        for block in self._blocks():
            part = self._parse_quickly(block)
            if part is None:
                part = self._parse_closely(block)
            values[count : count + len(part)] = part
            count += len(part)
        self.values = values[:count]
        """float64 `[rows, columns]`; NaN in the columns that were not parsed."""

    def _cut(self, start: int) -> Iterator[tuple[int, int, int, bool]]:
        """Where each block of the text starts and stops, and its `_survey`."""
        text = self._text
        while start < len(text):
            end = self._line_end(start + _BLOCK_CHARS)
            if text.find('"', start, end) >= 0 and text.count('"', start, end) % 2:
                end = self._line_end(max(text.find('"', end), end))  # past a quoted field's line break
            stop = end - text.endswith("\n", start, end)
            yield start, stop, *_survey(text[start:stop])
            start = stop + 1

    def _blocks(self) -> Iterator[_Block]:
        """The rows that are wanted, a block at a time."""
        number, seen = self._first_line, 0
        for start, stop, count, are_numbers in self._spans:
            if seen >= self._rows.stop:
                return
            text = self._text[start:stop]
            if "#" in text:
                text = TRAILING_COMMENT.sub("", text)
            numbers: Sequence[int] = range(number, number := number + count)
            wanted = slice(max(self._rows.start - seen, 0), self._rows.stop - seen)
            may_skip = self._skips_numbers or not are_numbers
            if len(numbers[wanted]) < count or (may_skip and self._any_skipped.search("\n" + text)):
                lines = text.split("\n")
                kept = [index for index, line in enumerate(lines) if not self._skipped.match(line)]
                count, kept = len(kept), kept[wanted]
                numbers, text = [numbers[index] for index in kept], "\n".join(lines[index] for index in kept)
            seen += count
            if numbers:
                yield _Block(numbers, text, self._dialect.respell(text))
            if len(self._text) > 8 * _BLOCK_CHARS:
                report("Reading", stop, len(self._text))

    def _line_end(self, position: int) -> int:
        end = self._text.find("\n", position)
        return len(self._text) if end < 0 else end

    def _parse_quickly(self, block: _Block) -> np.ndarray | None:
        text, delimiter = block.respelled, self._dialect.delimiter
        numeric = [
            is_numeric and column not in self.faults for column, is_numeric in enumerate(self._numeric)
        ]
        if text.count('"', text.rfind("\n") + 1) % 2 or not any(numeric):  # A library would close the quote.
            return None
        padding = len(self._dialect.split(text[: text.find("\n") % (len(text) + 1)])) - len(numeric)
        if delimiter and padding > 0:
            text = f"{text}\n".replace(delimiter * padding + "\n", "\n")[:-1]
        parsed = self._parser(text, delimiter, numeric, bool(self.gaps))
        if not parsed or len(parsed.values) != len(block.numbers):
            return None
        if parsed.has_gaps:
            self._note_gaps(block, parsed.values, numeric)
        return parsed.values

    def _note_gaps(self, block: _Block, values: np.ndarray, numeric: list[bool]) -> None:
        """Find each column's first missing value among its NaNs, which may also be spelled `nan`."""
        columns = [
            at for at in np.flatnonzero(np.isnan(values).any(0) & numeric).tolist() if at not in self.gaps
        ]
        lines = block.text.split("\n") if columns else []
        for column in columns:
            for row in np.flatnonzero(np.isnan(values[:, column])).tolist():
                word = "".join(self._dialect.split(lines[row])[column : column + 1])
                if word.lower() in MISSING:
                    self.gaps[column] = not_a_number(column, block.numbers[row], word)
                    break

    def _split(self, numbers: Sequence[int], text: str) -> tuple[list[int], list[list[str]]]:
        """Each row's line number and fields."""
        lines = text.split("\n")
        width, reader = len(self._numeric), self._dialect.reader(lines, strict=True)
        starts, rows, line = [], [], 0
        try:
            for row in reader:
                if self._uneven and 3 <= len(row) != width:
                    self.shortest = min(self.shortest, len(row))
                    self.is_uneven = True
                    row = (row + ["nan"] * width)[:width]
                if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                    raise wrong_length(numbers[line], lines[line], len(row), width)
                starts.append(numbers[line])
                rows.append(row)
                line = reader.line_num
        except csv.Error as error:
            cause = f"Line {numbers[line]:,} cannot be split into fields ({error}): {quote(lines[line])}."
            raise DataError(cause, "Check its quotes.") from None
        return starts, rows

    def _parse_closely(self, block: _Block) -> np.ndarray:
        starts, spelled = self._split(block.numbers, block.text)
        rows = spelled if block.respelled == block.text else self._split(block.numbers, block.respelled)[1]
        values = np.full((len(rows), len(self._numeric)), np.nan)
        for column, numeric in enumerate(self._numeric):
            if not numeric or column in self.faults:
                continue
            words = np.strings.strip(np.array([row[column] for row in rows], "T"))
            if len(missing := np.flatnonzero(np.isin(np.strings.lower(words), np.array(MISSING, "T")))):
                row = missing[0]
                self.gaps.setdefault(column, not_a_number(column, starts[row], spelled[row][column]))
                words[missing] = "nan"
            try:
                with np.errstate(over="ignore"):
                    values[:, column] = words.astype(float)
            except ValueError:
                row = next(row for row, word in enumerate(words) if not _is_float(word))
                self.faults[column] = not_a_number(column, starts[row], spelled[row][column])
        return values

    def drop_last(self) -> None:
        """Leave out the last row."""
        self.values = self.values[:-1]

    def words(self, column: int, respell: bool = False) -> np.ndarray:
        """One column as text, by another pass."""
        parts = [np.empty(0, "T")]
        for block in self._blocks():
            rows = self._split(block.numbers, block.respelled if respell else block.text)[1]
            parts.append(np.strings.strip(np.array([row[column] for row in rows], "T")))
        return np.concatenate(parts)[: len(self.values)]

    def integers(self, column: int) -> np.ndarray | None:
        """One column as exact 64-bit integers, or None if it holds anything else."""
        values = self.values[:, column]
        if not (np.isfinite(values) & (values == np.floor(values))).all():
            return None
        if np.abs(values).max(initial=0) < 2**53:
            return values.astype(np.int64)
        words = self.words(column, respell=True)
        try:
            return words.astype(np.uint64 if values.max() >= 2**63 else np.int64)
        except (ValueError, OverflowError):
            return None


def _is_float(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def wrong_length(number: int, line: str, found: int, width: int) -> DataError:
    """The error for a row of `found` values among rows of `width`."""
    cause = f"Line {number:,} has {counted(found, 'value')}, not {width}: {quote(line)}."
    return DataError(cause, advice("Correct or remove that line, or give the {delimiter}."))


def not_a_number(column: int, line: int, word: str) -> DataError:
    """The error for a bad value."""
    found = f"{quote(word.strip())} is not a number" if word.strip() else "the value is missing"
    remedy = "Correct or remove that line"
    remedy += ", or give the {decimal} mark." if re.fullmatch(r"[-+]?[\d.,]*\d[.,]\d+", word.strip()) else "."
    return DataError(f"Line {line:,}, field {column + 1}: {found}.", advice(remedy))
