"""Nonzero on the GPU."""

from functools import cache

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.numbers.divisor import divisors
from voxtool.backends.cuda.streams import current_stream
from voxtool.core.results import Array
from voxtool.ops.nonzero import MAX_RANK
from voxtool.ops.nonzero.bits import significant_bits

_SOURCE = "ops/nonzero/kernels.cu"
_THREADS = 256
_SHARE = 8192
_FEW_SHARES = 1024
_INT64 = np.dtype(np.int64)


@cache
def _kernels(gpu: int, cell_size: int, rank: int) -> list[runtime.Kernel]:
    names = f"pack<{cell_size}>", "scan_counts", f"expand<{rank}>"
    return runtime.kernels([KernelSpec(_SOURCE, name) for name in names])


def nonzero(array: Array, values: bool, count: int | None) -> tuple[Array, Array | None]:
    """The coordinates, and the cells if `values`. The kernels see a rank-0 array as one of rank 1."""
    array, shape, stream = runtime.contiguous(array, 16), array.shape or (1,), current_stream()
    on, dtype, mailbox, padded = stream.handle, array.dtype, runtime.mailbox(), count is not None
    pack, scan, expand = _kernels(stream.gpu, dtype.itemsize, len(shape))
    shares = runtime.blocks_for(array.size, _SHARE)
    blocks, bit_bytes = runtime.blocks_for(32 * shares, _THREADS), shares * _SHARE // 8
    scanned = not 0 < shares <= _FEW_SHARES
    scratch, _owner = stream.scratch(bit_bytes + 12 * shares)
    work = pack.pack(
        array=array.data.ptr,
        cells=array.size,
        shares=shares,
        significant=significant_bits(dtype),
        bits=scratch,
        first_rows=scratch + bit_bytes if scanned else 0,
        counts=scratch + bit_bytes + 8 * shares,
        total=0 if padded else mailbox.address,
        state=stream.grid_state,
    )
    mailbox.expect()
    if blocks:
        pack.launch(blocks, _THREADS, on, work)
    if scanned:
        scanners = min(shares // (4 * _THREADS) + 1, scan.cooperative_blocks(_THREADS))
        scan.launch(scanners, _THREADS, on, work, True)
    if count is None:
        (count,) = mailbox.receive(1, on)  # The outputs' sizes depend on it.

    rows, owner = stream.reserve((count, len(shape)), _INT64)
    address, cells = stream.empty((count,), dtype) if values else (0, None)
    if padded:
        stream.fill(rows, 8 * count * len(shape), 0xFF)
        stream.fill(address, values * count * dtype.itemsize)
    if blocks:
        split = 3 if shares <= _FEW_SHARES // 2 else 0
        listing = expand.pack(
            found=work,
            coords=rows,
            values=address,
            limit=count,
            cell_size=dtype.itemsize,
            split=split,
            shape=divisors(shape, MAX_RANK),
        )
        expand.launch(runtime.blocks_for(32 * shares << split, _THREADS), _THREADS, on, listing)
    return stream.array((count, array.ndim), _INT64, owner), cells
