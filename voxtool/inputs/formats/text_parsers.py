"""Parsing a block of regular rows at a library's speed. Each parser gives up on anything irregular.

Both round correctly, so they give the same bits. pyarrow is up to five times as fast on long numbers.
"""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from itertools import chain
from typing import NamedTuple

import numpy as np

from voxtool.host.memory import address_space_left

_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "-")
"""The usual spellings of a missing value. Rarer ones take the slow way."""
_PYARROW_CHARS = 4 << 20
"""Less text than this does not repay importing pyarrow."""


class Parsed(NamedTuple):
    """float64 `[rows, columns]`, with NaN where a value is missing and in the columns of text."""

    values: np.ndarray
    has_gaps: bool


Parser = Callable[[str, str | None, Sequence[bool], bool], Parsed | None]
"""Takes the block, its delimiter, which columns are numeric, and whether to expect missing values."""


def _filled(block: str, delimiter: str | None) -> str:
    """`block` with `nan` for each missing value."""
    if delimiter and not delimiter.isascii():
        return block
    data = f"\n{block}\n".encode(errors="replace")
    chars = np.frombuffer(data, np.uint8)
    is_end = (chars == ord("\n")) | (chars == ord(delimiter or " "))
    spans = []
    for word in (word.encode() for word in _MISSING[not delimiter :] if word[:1] in block):
        found = is_end[: -len(word) - 1] & is_end[len(word) + 1 :]
        for at, char in enumerate(word, 1):
            found &= chars[at : at + len(found)] == char
        spans += [(start, start + len(word)) for start in (np.flatnonzero(found) + 1).tolist()]
    edges = [1, *chain.from_iterable(sorted(spans)), -1]
    return b"nan".join(data[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)).decode()


def _load(block: str, delimiter: str | None, numeric: Sequence[bool]) -> np.ndarray | None:
    is_plain = all(numeric)
    dtype = np.dtype(float if is_plain else [("", "f8" if each else "U1") for each in numeric])
    try:
        table: np.ndarray = np.loadtxt(
            block.split("\n"), dtype, None, delimiter, quotechar='"', ndmin=2 if is_plain else 1
        )
    except ValueError:
        return None
    if is_plain:
        return table if table.shape[1] == len(numeric) else None
    values = np.full((len(table), len(numeric)), np.nan)
    for column in np.flatnonzero(numeric):
        values[:, column] = table[f"f{column}"]
    return values


def with_numpy(block: str, delimiter: str | None, numeric: Sequence[bool], has_gaps: bool) -> Parsed | None:
    """NumPy knows no missing values, so they are spelled out for it."""
    if not has_gaps and (values := _load(block, delimiter, numeric)) is not None:
        return Parsed(values, False)
    filled = _filled(block, delimiter)
    values = _load(filled, delimiter, numeric) if has_gaps or filled != block else None
    return None if values is None else Parsed(values, filled != block)


def with_pyarrow(block: str, delimiter: str | None, numeric: Sequence[bool], has_gaps: bool) -> Parsed | None:
    """pyarrow takes one plain character between fields, so it leaves aligned columns to NumPy."""
    import pyarrow as pa
    from pyarrow import csv

    if not (delimiter.isascii() if delimiter else all(numeric)):
        return with_numpy(block, delimiter, numeric, has_gaps)
    names, data = [str(column) for column in range(len(numeric))], block.encode(errors="replace")
    types = {name: pa.float64() for name, is_numeric in zip(names, numeric, strict=True) if is_numeric}
    try:
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=min(len(data) + 1, 1 << 30), column_names=names),
            csv.ParseOptions(delimiter=delimiter or " "),
            csv.ConvertOptions(
                column_types=types, include_columns=list(types), null_values=_MISSING[not delimiter :]
            ),
        )
    except pa.ArrowInvalid:
        return with_numpy(block, delimiter, numeric, has_gaps)
    values = np.full((len(numeric), table.num_rows), np.nan)
    for name in types:
        values[int(name)] = table[name].to_numpy()
    return Parsed(values.T, any(table[name].null_count for name in types))


def choose_parser(chars: int) -> Parser:
    """The faster one for this much text. pyarrow starts a thread, and aborts if a limit prevents that."""
    use_pyarrow = chars >= _PYARROW_CHARS and address_space_left() is None and find_spec("pyarrow")
    return with_pyarrow if use_pyarrow else with_numpy
