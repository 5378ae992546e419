"""Reducing the features of each group of rows, in row order."""

from collections.abc import Iterator
from math import prod

import numpy as np

from voxtool.backends.cpu.numbers import Exact, round_floats
from voxtool.backends.reductions import overflow
from voxtool.core.dtypes import kind_of, real_dtype
from voxtool.host.memory import check_host_memory

_CHUNK = 1 << 16
"""Values per step: the temporaries stay in the cache."""


def _chunks(
    table: np.ndarray, inverse: np.ndarray, backwards: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The table's values, flat, with each one's place in a flat table of the groups.

    Rows of group -1 land in that table's last row, which must be a spare.
    """
    width = table.shape[1]
    step, columns = max(_CHUNK // width, 1), np.arange(width)
    if backwards:
        table, inverse = table[::-1], inverse[::-1]
    for first in range(0, len(table), step):
        places = inverse[first : first + step, None].astype(np.intp) * width + columns
        yield places.ravel(), table[first : first + step].ravel()


# ufunc.at visits its values in order. ufunc.reduceat adds pairwise, which would round differently.
def _float_sums(table: np.ndarray, inverse: np.ndarray, groups: int) -> np.ndarray:
    sums = np.zeros((groups + 1, table.shape[1]))
    for places, values in _chunks(table, inverse):
        np.add.at(sums.ravel(), places, values.astype(np.float64, copy=False))
    return sums[:-1]


def _integer_sums(table: np.ndarray, inverse: np.ndarray, groups: int) -> Exact:
    high, low = np.zeros((2, groups + 1, table.shape[1]), np.int64)
    for places, values in _chunks(table, inverse):
        parts = Exact.of(values)
        np.add.at(high.ravel(), places, parts.high)
        np.add.at(low.ravel(), places, parts.low)
    return Exact(high[:-1], low[:-1]).carried()


def _extremes(table: np.ndarray, inverse: np.ndarray, first_rows: np.ndarray, pick: np.ufunc) -> np.ndarray:
    floats = kind_of(table.dtype) == "f"
    best = table[np.append(first_rows, 0)].astype(np.float64 if floats else table.dtype, order="C")
    flat = best.ravel()
    for places, values in _chunks(table, inverse):
        pick.at(flat, places, values.astype(best.dtype, copy=False))
    if floats and not best[:-1].all():
        # NumPy may return either of 0.0 and -0.0. Going backwards, a group's first zero is stored last.
        for places, values in _chunks(table, inverse, backwards=True):
            tied = (values == 0) & (flat[places] == 0)
            flat[places[tied]] = values[tied]
    return best[:-1]


def _reduce_table(
    table: np.ndarray, inverse: np.ndarray, first_rows: np.ndarray, counts: np.ndarray, reduce: str
) -> np.ndarray | Exact:
    if reduce == "first":
        return table[first_rows]
    if reduce in ("max", "min"):
        return _extremes(table, inverse, first_rows, np.maximum if reduce == "max" else np.minimum)
    sums = (_float_sums if kind_of(table.dtype) == "f" else _integer_sums)(table, inverse, len(counts))
    if reduce == "sum":
        return sums
    means = sums.astype(np.dtype(np.float64))
    means /= counts[:, None]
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


def reduce_rows(
    features: np.ndarray,
    inverse: np.ndarray,
    first_rows: np.ndarray,
    counts: np.ndarray,
    reduce: str,
    dtype: np.dtype,
) -> np.ndarray:
    """One row of `dtype` per group. `inverse` gives each row's group, or -1 for none."""
    shape = (len(counts), *features.shape[1:])
    if not prod(shape):
        return np.empty(shape, dtype)
    check_host_memory(prod(shape) * (16 + dtype.itemsize), "Reducing the features")
    table = features.reshape(len(features), -1)
    if table.dtype.kind == "c":
        table = np.ascontiguousarray(table).view(real_dtype(table.dtype))
    with np.errstate(all="ignore"):
        reduced = _reduce_table(table, inverse, first_rows, counts, reduce)
        values = np.ascontiguousarray(_convert(reduced, reduce, real_dtype(dtype)))
    return (values.view(dtype) if features.dtype.kind == "c" else values.astype(dtype, copy=False)).reshape(
        shape
    )
