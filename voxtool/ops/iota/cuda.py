"""Iota on the GPU."""

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.core.results import Array

_THREADS = 256
_BYTES_PER_THREAD = 64


def iota(n: int, start: int, step: int, dtype: np.dtype) -> Array:
    """`start + i * step`, wrapping at the width of `dtype`; `start` and `step` are unsigned."""
    values = runtime.empty(n, dtype)
    kernel = runtime.kernel("ops/iota/kernels.cu", f"iota<u{8 * dtype.itemsize}>")
    blocks = runtime.blocks_for(values.nbytes, _THREADS * _BYTES_PER_THREAD)
    kernel(blocks, _THREADS, values=values, count=n, start=start, step=step)
    return values
