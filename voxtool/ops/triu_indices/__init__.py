"""The rows and columns of an upper triangle."""

from typing import Any

import numpy as np

from voxtool.backends.device import Device
from voxtool.backends.dispatch import backend_and_device
from voxtool.core.arguments import check_addressable, remembered
from voxtool.core.results import TriuIndices
from voxtool.ops.triu_indices.triangle import Triangle

__all__ = ["Triangle", "triu_indices"]


def triu_indices(
    rows: int,
    cols: int | None = None,
    offset: int = 0,
    *,
    start: int = 0,
    stop: int | None = None,
    dtype: Any = "int64",
    device: str | Device = "cpu",
) -> TriuIndices:
    """List an upper triangle as `indices`, `[2, n]`, equal to `numpy.triu_indices(rows, offset, cols)`.

    Args:
        rows: The height of the matrix. No mask is built, and sides up to 2**63 - 1 are exact.
        cols: Its width. The default is `rows`.
        offset: The first diagonal: 0 is the main one, and those above it are positive.
        start: The number of the first pair to return.
        stop: The number after the last. The default, and the most, is the number of pairs.
        dtype: int64, or int32 where every index of the triangle fits.
        device: `cpu`, `cuda`, `cuda:N` or `auto`. A GPU works on CuPy's current stream.
    """
    triangle, start, stop, dtype = _checked(rows, cols, offset, start, stop, dtype)
    backend, device = backend_and_device(__name__, device)
    with device.current():
        indices = backend.list_pairs(triangle, start, stop, dtype)
    return TriuIndices(indices=indices, attrs={**triangle._asdict(), "start": start, "stop": stop})


@remembered
def _checked(
    rows: int, cols: int | None, offset: int, start: int, stop: int | None, dtype: Any
) -> tuple[Triangle, int, int, np.dtype]:
    triangle = Triangle.create(rows, cols, offset)
    start, stop = triangle.select(start, stop)
    dtype = triangle.index_dtype(dtype)
    check_addressable(2 * (stop - start) * dtype.itemsize, f"A list of {stop - start:,} pairs")
    return triangle, start, stop, dtype
