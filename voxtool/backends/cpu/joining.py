"""Putting the arrays of several frames end to end, and renumbering the rows that they name."""

from collections.abc import Sequence

import numpy as np


def concatenate(parts: Sequence[np.ndarray]) -> np.ndarray:
    """A new C-contiguous array, in a type that holds them all."""
    return np.ascontiguousarray(np.concatenate(parts))


def fill(array: np.ndarray, value: int) -> None:
    """Set every entry of a C-contiguous array of integers to 0, or to -1."""
    array.fill(value)


def add_to_column(rows: np.ndarray, column: int, number: int) -> None:
    """`rows[:, column] += number`, for numbers that are not negative."""
    rows[:, column] += number


def add_to_rows(table: np.ndarray, number: int, out: np.ndarray) -> None:
    """`out = table + number`, except that -1 stays. A large table goes a line at a time, within the cache."""
    for line, result in (
        zip(table, out, strict=True) if table.ndim > 1 and table.size > 1 << 16 else [(table, out)]
    ):
        np.add(line, number, out=result)
        result |= line >> 31


def copy_runs(pairs: np.ndarray, runs: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
    """Copy runs of `[2, P]` pairs into `out`, adding the two numbers of `shift` to their sides.

    `runs` is `[3, K]`: where each starts in `pairs`, where it goes in `out`, and its length.
    """
    shift = shift[:, None]
    for start, place, count in runs.T.tolist():
        np.add(pairs[:, start : start + count], shift, out=out[:, place : place + count])
