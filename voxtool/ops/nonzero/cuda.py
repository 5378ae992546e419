"""Nonzero on the GPU."""

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.divisor import divisors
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
    shares = runtime.blocks_for(array.size, _SHARE)
    blocks = runtime.blocks_for(32 * shares, _THREADS)
    bits, counts = runtime.empty(shares * _SHARE // 8, np.uint8), runtime.empty(shares, np.uint32)
    pack = runtime.kernel(_SOURCE, f"pack<{array.itemsize}>")
    pack(blocks, _THREADS, array, array.size, significant_bits(array.dtype), bits, counts)

    first_rows, state = runtime.empty(shares, np.int64), runtime.filled(runtime.GRID_STATE_BYTES, np.uint8)
    scan, mailbox = runtime.kernel(_SOURCE, "scan_counts"), runtime.mailbox()
    scan_blocks = min(shares // (4 * _THREADS) + 1, scan.resident_blocks(_THREADS))
    total = mailbox.address if count is None else None
    scan(scan_blocks, _THREADS, counts, shares, first_rows, total, state, cooperative=True)

    extents = divisors(*shape) if array.size else ()
    expand, padded = runtime.kernel(_SOURCE, f"expand<{len(shape)}>"), count is not None
    if count is None:
        runtime.wait()  # The outputs' sizes depend on the count.
        count = mailbox.values[0]
    coords, cells = _outputs(array, values, count, padded)
    expand(blocks, _THREADS, bits, first_rows, shares, count, coords, array, array.itemsize, cells, *extents)
    return coords if array.ndim else runtime.empty((count, 0), np.int64), cells
