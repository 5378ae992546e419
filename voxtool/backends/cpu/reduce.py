"""Reducing the features of each group of rows, in row order."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from voxtool.backends.cpu.majority import majority
from voxtool.backends.cpu.numbers import Exact, round_floats
from voxtool.backends.reductions import overflow
from voxtool.core.dtypes import kind_of, real_dtype
from voxtool.host.memory import check_host_memory

_CHUNK = 1 << 16
"""Values per step: the temporaries stay in the cache."""
_NARROW = 8
"""Up to this many columns are quicker to sum one at a time."""
_WHOLE_ROWS = 4
"""So many members of each group are added as whole rows, which is quicker than value by value."""


class Members(NamedTuple):
    """The rows of every group, one group after another, and in row order within each."""

    rows: np.ndarray
    groups: np.ndarray
    starts: np.ndarray
    counts: np.ndarray


def _chunks(
    table: np.ndarray, members: Members, backwards: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The members' values, flat, with each one's place in a flat table of the groups."""
    width, direction = table.shape[1], -1 if backwards else 1
    step, columns = max(_CHUNK // width, 1), np.arange(width)
    rows, groups = members.rows[::direction], members.groups[::direction]
    for first in range(0, len(rows), step):
        places = groups[first : first + step, None] * width + columns
        yield places.ravel(), table.take(rows[first : first + step], axis=0).ravel()


# bincount and ufunc.at visit their values in order. ufunc.reduceat adds pairwise, which rounds differently.
def _float_sums(table: np.ndarray, members: Members) -> np.ndarray:
    if table.shape[1] <= _NARROW:
        by_column = np.empty((table.shape[1], len(members.counts)))
        for total, column in zip(by_column, table.T, strict=True):
            total[:] = np.bincount(members.groups, column[members.rows].astype(np.float64, copy=False))
        return by_column.T
    sums, step = np.zeros((len(members.counts), table.shape[1])), max(_CHUNK // table.shape[1], 1)
    for first in range(0, len(sums), step):
        part = slice(first, first + step)
        block, starts, counts = sums[part], members.starts[part], members.counts[part]
        for rank in range(min(_WHOLE_ROWS, counts.max())):
            groups = slice(None) if counts.min() > rank else np.flatnonzero(counts > rank)
            block[groups] += table.take(members.rows.take(starts[groups] + rank), axis=0).astype(
                np.float64, copy=False
            )
    later = np.arange(len(members.rows)) - members.starts.take(members.groups) >= _WHOLE_ROWS
    for places, values in _chunks(
        table, members._replace(rows=members.rows[later], groups=members.groups[later])
    ):
        np.add.at(sums.ravel(), places, values.astype(np.float64, copy=False))
    return sums


def _integer_sums(table: np.ndarray, members: Members) -> Exact:
    high, low = np.zeros((2, len(members.counts), table.shape[1]), np.int64)
    for places, values in _chunks(table, members):
        parts = Exact.of(values)
        np.add.at(high.ravel(), places, parts.high)
        np.add.at(low.ravel(), places, parts.low)
    return Exact(high, low).carried()


def _extremes(table: np.ndarray, members: Members, pick: np.ufunc) -> np.ndarray:
    floats = kind_of(table.dtype) == "f"
    best = table[members.rows[members.starts]].astype(np.float64 if floats else table.dtype, order="C")
    flat = best.ravel()
    for places, values in _chunks(table, members):
        pick.at(flat, places, values.astype(best.dtype, copy=False))
    if floats and not best.all():
        # NumPy may return either of 0.0 and -0.0. Going backwards, a group's first zero is stored last.
        for places, values in _chunks(table, members, backwards=True):
            tied = (values == 0) & (flat[places] == 0)
            flat[places[tied]] = values[tied]
    return best


def _reduce_table(table: np.ndarray, members: Members, reduce: str) -> np.ndarray | Exact:
    if reduce == "first":
        return table.take(members.rows.take(members.starts), axis=0)
    if reduce == "majority":
        votes = [majority(column[members.rows], members.groups, members.starts) for column in table.T]
        return np.stack(votes, axis=1)
    if reduce in ("max", "min"):
        return _extremes(table, members, np.maximum if reduce == "max" else np.minimum)
    sums = (_float_sums if kind_of(table.dtype) == "f" else _integer_sums)(table, members)
    if reduce == "sum":
        return sums
    means = sums.astype(np.dtype(np.float64)) if isinstance(sums, Exact) else sums
    means /= members.counts.astype(np.float64)[:, None]
    return means


def _convert(values: np.ndarray | Exact, reduce: str, dtype: np.dtype) -> np.ndarray:
    if isinstance(values, np.ndarray):
        if values.dtype == dtype:
            return values
        if kind_of(values.dtype) == "f":
            return round_floats(values.astype(np.float64, copy=False), dtype)
        values = Exact.of(values)
    if dtype.kind in "iu" and not (fits := values.fits(dtype)).all():
        raise overflow(reduce, dtype, int(fits.all(axis=1).argmin()))
    return values.astype(dtype)


def reduce_rows(features: np.ndarray, members: Members, reduce: str, dtype: np.dtype) -> np.ndarray:
    """One row of `dtype` per group."""
    shape = (len(members.counts), *features.shape[1:])
    if not prod(shape):
        return np.empty(shape, dtype)
    check_host_memory(prod(shape) * (16 + dtype.itemsize), "Reducing the features")
    table = np.ascontiguousarray(features.reshape(len(features), -1))  # Else each `take` would copy it.
    if table.dtype.kind == "c":
        table = table.view(real_dtype(table.dtype))
    with np.errstate(all="ignore"):
        reduced = _reduce_table(table, members, reduce)
        values = np.ascontiguousarray(_convert(reduced, reduce, real_dtype(dtype)))
    return (values.view(dtype) if features.dtype.kind == "c" else values.astype(dtype, copy=False)).reshape(
        shape
    )
