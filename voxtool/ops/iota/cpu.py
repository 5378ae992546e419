"""Iota in NumPy."""

import numpy as np

from voxtool.host.memory import check_host_memory


def iota(n: int, start: int, step: int, dtype: np.dtype) -> np.ndarray:
    """`start + i * step`, wrapping at the width of `dtype`; `start` and `step` are unsigned."""
    check_host_memory(n * dtype.itemsize, f"An array of {n:,} integers", "Ask for fewer.")
    unsigned = np.dtype(f"u{dtype.itemsize}")
    values = np.arange(n, dtype=unsigned) if step else np.zeros(n, unsigned)
    if step > 1:
        values *= step
    if start:
        values += start
    return values.view(dtype)
