"""Taking rows by index."""

import numpy as np

from voxtool.backends.arrays import operands, to_host
from voxtool.backends.dispatch import backend_of
from voxtool.core.dtypes import check_dtype
from voxtool.core.errors import DataError
from voxtool.core.results import Array


def gather(params: Array, indices: Array) -> Array:
    """The rows `params[indices]`, of shape `indices.shape + params.shape[1:]` and of `params`' dtype.

    Args:
        params: `[N, ...]` bools, integers, floats or complex numbers.
        indices: Integers of any shape, from 0 to N - 1. Any other index is an error: none wraps around.
    """
    with operands(params, indices) as (params, indices):
        check_dtype(params, "params")
        if indices is None or indices.size or indices.dtype != float:  # An empty list has no integer type.
            check_dtype(indices, "Indices", "iu")
        if not params.ndim:
            raise DataError("params is a single number, which has no rows.", "Give an array.")
        rows = backend_of(__name__, params).gather(params, indices)
        if rows is None:
            raise _out_of_range(to_host(indices).ravel(), len(params))
        return rows


def _out_of_range(indices: np.ndarray, rows: int) -> DataError:
    bad = (indices < 0) | (indices >= rows)
    return DataError(
        f"{bad.sum():,} of the indices are out of range for {rows:,} rows; "
        f"the first is {indices[bad.argmax()]}, at position {bad.argmax()}.",
        "Indices run from 0 to the number of rows - 1: leave out the others.",
    )
