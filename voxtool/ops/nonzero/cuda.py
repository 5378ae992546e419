"""Nonzero on the GPU."""

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers.divisor import divisor
from voxtool.backends.cuda.streams import current_stream
from voxtool.core.results import Array
from voxtool.ops.nonzero.bits import significant_bits

_SOURCE = "ops/nonzero/kernels.cu"
_THREADS = 256
_SHARE = 8192


def _outputs(array: Array, values: bool, count: int, padded: bool) -> tuple[Array, Array | None]:
    """Room for `count` cells. A rank-0 array gets one column, as the kernels see it as rank 1."""
    shape = (count, max(array.ndim, 1))
    if padded:
        return runtime.filled(shape, np.int64, 0xFF), runtime.filled(count, array.dtype) if values else None
    return runtime.empty(shape, np.int64), runtime.empty(count, array.dtype) if values else None


def nonzero(array: Array, values: bool, count: int | None) -> tuple[Array, Array | None]:
    """The coordinates, and the cells if `values`."""
    array, shape = runtime.contiguous(array, 16), array.shape or (1,)
    shares, mailbox, padded = runtime.blocks_for(array.size, _SHARE), runtime.mailbox(), count is not None
    pack = runtime.kernel(_SOURCE, f"pack<{array.itemsize}>")
    scan, expand = runtime.kernel(_SOURCE, "scan_counts"), runtime.kernel(_SOURCE, f"expand<{len(shape)}>")
    blocks = runtime.blocks_for(32 * shares, _THREADS)
    work = {
        "array": array,
        "cells": array.size,
        "shares": shares,
        "significant": significant_bits(array.dtype),
        "bits": runtime.empty(shares * _SHARE // 8, np.uint8),
        "counts": runtime.empty(shares, np.uint32),
        "first_rows": runtime.empty(shares, np.int64),
        "total": None if padded else mailbox.address,
        "state": current_stream().grid_state,
    }
    pack(blocks, _THREADS, **work)
    scan(
        min(shares // (4 * _THREADS) + 1, scan.cooperative_blocks(_THREADS)),
        _THREADS,
        cooperative=True,
        **work,
    )
    if count is None:
        runtime.wait()  # The outputs' sizes depend on the count.
        count = mailbox.values[0]
    coords, cells = _outputs(array, values, count, padded)
    sizes = {"limit": count, "cell_size": array.itemsize, "shape": [divisor(max(size, 1)) for size in shape]}
    expand(blocks, _THREADS, found=work, coords=coords, values=cells, **sizes)
    return coords if array.ndim else runtime.empty((count, 0), np.int64), cells
