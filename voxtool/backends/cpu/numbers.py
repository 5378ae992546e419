"""Exact integers beyond 64 bits, and rounding once. cuda/numbers.cuh does the same."""

from typing import NamedTuple

import numpy as np

from voxtool.core.dtypes import is_bfloat16

_LOW = 2**32 - 1


def _to_odd(nearest: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Where `nearest` is inexact, the odd one of the two floats around `nearest + error`.

    Rounding that to a type at least two bits narrower equals rounding the exact value.
    """
    even = nearest.view(f"u{nearest.itemsize}") & 1 == 0
    towards = np.copysign(np.inf, error).astype(nearest.dtype)
    return np.where(even & (abs(error) > 0), np.nextafter(nearest, towards), nearest)


def round_floats(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """float64 values rounded once to the float type `dtype`."""
    if is_bfloat16(dtype):  # Its own cast rounds twice, by way of float32.
        single = values.astype(np.float32)
        values = _to_odd(single, values - single)
    return values.astype(dtype, copy=False)


class Exact(NamedTuple):
    """The integers `high * 2**32 + low`, in two int64 arrays. Sums of 2**31 such parts cannot overflow."""

    high: np.ndarray
    low: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Exact":
        """Integers or bools, split."""
        wide = values if values.itemsize == 8 else values.astype(np.int64)
        return cls((wide >> 32).view(np.int64), (wide & _LOW).view(np.int64))

    def carried(self) -> "Exact":
        """The same numbers with `low` in [0, 2**32), as the other methods need."""
        return Exact(self.high + (self.low >> 32), self.low & _LOW)

    def fits(self, dtype: np.dtype) -> np.ndarray:
        """Which numbers the integer type `dtype` holds."""
        limits = np.iinfo(dtype.name)
        fits = (self.high >= limits.min >> 32) & (self.high <= limits.max >> 32)
        if dtype.itemsize < 8:
            value = self.high << 32 | self.low
            fits &= (value >= limits.min) & (value <= limits.max)
        return fits

    def astype(self, dtype: np.dtype) -> np.ndarray:
        """The numbers as bools, as integers that fit, or rounded once to floats."""
        if dtype.kind in "biu":
            return (self.high << 32 | self.low).astype(dtype)
        upper = (self.high >> 11) * 2.0**43  # Both parts are exact, so only their sum rounds.
        lower = ((self.high & 2047) << 32 | self.low).astype(np.float64)
        nearest = upper + lower
        if dtype == np.float64:
            return nearest
        return round_floats(_to_odd(nearest, lower - (nearest - upper)), dtype)
