"""The rules of reducing the features of equal rows, which both backends follow."""

import numpy as np

from voxtool.core.dtypes import kind_of
from voxtool.core.errors import DataError

REDUCTIONS = ("sum", "mean", "max", "min", "first", "majority")

_BREADTH = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


class ReductionOverflowError(DataError):
    """An integer result does not fit in its dtype."""


def reduced_dtype(features: np.dtype, reduce: str, dtype: np.dtype | None = None) -> np.dtype:
    """The dtype of the reduced features. Refuses a reduction or a dtype that does not suit them."""
    if features.kind == "c" and reduce in ("max", "min", "majority"):
        raise DataError(f"Complex features have no {reduce}.", "Use sum, mean or first.")
    natural = np.dtype(np.float64) if reduce == "mean" and features.kind in "biu" else features
    if dtype is None:
        return natural
    if _BREADTH[kind_of(dtype)] < _BREADTH[kind_of(natural)]:
        raise DataError(
            f"The {reduce} of {features} features cannot be stored as {dtype}.",
            f"Leave out the dtype, or use one like {natural}.",
        )
    return dtype


def overflow(reduce: str, dtype: np.dtype, row: int) -> ReductionOverflowError:
    """The error for an integer result that does not fit, first in output row `row`."""
    wider = "int64" if dtype.itemsize < 8 else "float64"
    return ReductionOverflowError(
        f"The {reduce} of the features in output row {row} does not fit in {dtype}.",
        lambda option: f"Ask for a wider type, such as {option('dtype', wider)}.",
    )
