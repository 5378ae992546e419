"""Grouping and reducing by the definition, in Python numbers, and arrays of awkward values."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest


def dtype_named(name):
    return np.dtype(pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else name)


def awkward(rng, shape, dtype):
    """Values of widely different sizes, with zeros of both signs, subnormals, infinities and NaN."""
    if dtype.kind == "b":
        return rng.random(shape) < 0.3
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        return np.asarray(values >> rng.integers(0, limits.bits, shape, dtype))
    if dtype.kind == "c":
        return awkward(rng, (*shape, 2), np.dtype(f"f{dtype.itemsize // 2}")).view(dtype)[..., 0].copy()
    values = np.array(rng.normal(size=shape) * 10.0 ** rng.integers(-3, 4, shape)).astype(dtype)
    bits = values.reshape(-1).view(f"u{dtype.itemsize}")
    special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan]).astype(dtype).view(bits.dtype)
    choices = rng.choice(7, len(bits), p=[0.1, 0.1, 0.003, 0.003, 0.004, 0.09, 0.7])
    bits[choices < 5] = special[choices[choices < 5]]
    bits[choices == 5] = rng.integers(1, 100, (choices == 5).sum())
    return values


def assert_same_bits(found, expected):
    """Equal in dtype, shape and every bit, but for what a NaN carries."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if found.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected)
        return
    found, expected = (array.astype(np.complex128).ravel().view(np.float64) for array in (found, expected))
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(*(np.signbit(array) & ~np.isnan(array) for array in (found, expected)))


def _round_once(value, dtype):
    """The float nearest to an int or a float, ties to even."""
    if value == 0 or not math.isfinite(value):
        return float(value)
    bits, lowest = {"float16": (11, -24), "bfloat16": (8, -133), "float32": (24, -149)}.get(
        dtype.name, (53, -1074)
    )
    exponent = abs(value).bit_length() if isinstance(value, int) else math.frexp(value)[1]
    unit = Fraction(2) ** max(exponent - bits, lowest)
    return math.copysign(round(Fraction(value) / unit) * unit, value)


def most_frequent(values, ignored=None):
    """The smallest on a tie. NaN is one value, and the largest. `ignored` wins only alone."""
    counts = Counter(math.nan if value != value else value for value in values)
    return min(counts, key=lambda value: (value == ignored, -counts[value], value != value, value))


def _reduce_values(values, reduce):
    if reduce == "first":
        return values[0]
    if reduce == "majority":
        return most_frequent(values)
    if reduce in ("max", "min"):
        return math.nan if any(map(math.isnan, values)) else {"max": max, "min": min}[reduce](values)
    total = 0
    for value in values:  # The built-in sum compensates for rounding.
        total += value
    return total if reduce == "sum" else float(total) / len(values)


def reduce_groups(features, groups, reduce, dtype=None):
    """One row for each list of row numbers in `groups`. An integer that does not fit is an OverflowError."""
    if features.dtype.kind == "c":
        dtype = np.dtype(dtype or features.dtype)
        parts = np.stack([features.real, features.imag], axis=-1)
        return reduce_groups(parts, groups, reduce, f"f{dtype.itemsize // 2}").view(dtype)[..., 0]
    exact = features.dtype.kind in "biu"
    dtype = np.dtype(dtype or (np.float64 if exact and reduce == "mean" else features.dtype))
    table = features.reshape(len(features), math.prod(features.shape[1:]))
    table = table if exact else table.astype(np.float64)
    values = [_reduce_values(column, reduce) for rows in groups for column in table[rows].T.tolist()]
    if dtype.kind not in "biu":
        values = [_round_once(value, dtype) for value in values]
    with np.errstate(over="ignore"):
        return np.array(values, dtype).reshape(len(groups), *features.shape[1:])


def assert_groups(result, groups, rows, columns):
    """`result` has the cells of `groups`, a dictionary from coordinates to row numbers."""
    cells, inverse = sorted(groups), np.full(rows, -1, np.int32)
    for number, cell in enumerate(cells):
        inverse[groups[cell]] = number
    assert_same_bits(result.coords, np.array(cells, np.int32).reshape(-1, columns))
    assert_same_bits(result.counts, np.array([len(groups[cell]) for cell in cells], np.int32))
    assert_same_bits(result.inverse, inverse)
