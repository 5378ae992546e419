"""Iota on the GPU."""

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.core.results import Array

_THREADS = 256
_BYTES_PER_THREAD = 64


def iota(n: int, start: int, step: int, dtype: np.dtype) -> Array:
    """`start + i * step`, wrapping at the width of `dtype`; `start` and `step` are unsigned."""
    values = runtime.empty(n, dtype)
    enqueue_iota(runtime.stream(), values.data.ptr, n, start, step, dtype.itemsize)
    return values


def enqueue_iota(on: int, values: int, n: int, start: int, step: int, itemsize: int) -> None:
    """The launch of `iota`, given the address."""
    kernel = runtime.kernel("ops/iota/kernels.cu", f"iota<u{8 * itemsize}>")
    if blocks := runtime.blocks_for(n * itemsize, _THREADS * _BYTES_PER_THREAD):
        kernel.launch(blocks, _THREADS, on, kernel.pack(values=values, count=n, start=start, step=step))
