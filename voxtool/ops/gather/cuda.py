"""Gather on the GPU."""

from math import gcd, prod

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers import PIECES, c_type
from voxtool.backends.cuda.numbers.divisor import divisor
from voxtool.core.results import Array

_THREADS = 256
_PER_THREAD = 4


def gather(params: Array, indices: Array) -> Array | None:
    """The rows, or None if an index is out of range."""
    mailbox = runtime.mailbox()
    mailbox.values[0] = 0
    output = take_rows(params, indices, mailbox.address)
    if indices.size:
        runtime.wait()  # For the verdict on the indices.
    return None if mailbox.values[0] else output


def take_rows(params: Array, indices: Array, fault: int = 0) -> Array:
    """The rows, without waiting. Only indices that are known to be in range can do without `fault`."""
    output = runtime.empty(indices.shape + params.shape[1:], params.dtype)
    if not indices.size:
        return output
    params, row_bytes = runtime.contiguous(params), prod(params.shape[1:]) * params.itemsize
    piece = gcd(16, row_bytes, params.data.ptr)
    width = max(row_bytes // piece, 1)
    count = indices.size * width
    kernel = runtime.kernel("ops/gather/kernels.cu", f"gather<{PIECES[piece]}, {c_type(indices.dtype)}>")
    indices, on = runtime.contiguous(indices), runtime.stream()
    job = kernel.pack(
        params=params.data.ptr if row_bytes else 0,
        indices=indices.data.ptr,
        output=output.data.ptr,
        fault=fault,
        rows=len(params),
        count=count,
        width=divisor(width),
    )
    kernel.launch(runtime.blocks_for(count, _THREADS * _PER_THREAD), _THREADS, on, job)
    return output
