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
    indices = runtime.contiguous(indices)
    addresses = params.data.ptr if row_bytes else 0, indices.data.ptr, output.data.ptr
    enqueue_rows(
        runtime.stream(), *addresses, indices.size, len(params), row_bytes, c_type(indices.dtype), fault
    )
    return output


def enqueue_rows(
    on: int,
    params: int,
    indices: int,
    output: int,
    count: int,
    rows: int,
    row_bytes: int,
    index_type: str = "int",
    fault: int = 0,
) -> None:
    """`take_rows` on raw addresses: `count` of the `rows`, which is at least one."""
    piece = gcd(16, row_bytes, params, output)
    width = max(row_bytes // piece, 1)
    kernel = runtime.kernel("ops/gather/kernels.cu", f"gather<{PIECES[piece]}, {index_type}>")
    job = kernel.pack(
        params=params,
        indices=indices,
        output=output,
        fault=fault,
        rows=rows,
        count=count * width,
        width=divisor(width),
    )
    kernel.launch(runtime.blocks_for(count * width, _THREADS * _PER_THREAD), _THREADS, on, job)
