"""Conversions between tables of rows and lists of pairs, as in cpu/tables.py."""

from math import prod

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers import c_type
from voxtool.core.results import Array

SOURCE = "backends/cuda/tables.cu"
_THREADS = 256
_INT32 = np.dtype(np.int32)


def table_mask(table: Array) -> Array:
    """As on the CPU. The table may be a reversed view."""
    offsets, rows = table.shape
    table = table if table.strides[1] == 4 else runtime.contiguous(table)
    mask = runtime.empty((rows, -(-offsets // 32)), np.uint32)
    runtime.for_each(SOURCE, "table_mask", rows, table.data.ptr, table.strides[0] // 4, offsets, rows, mask)
    return mask


def compact(table: Array, partner: Array | None, total: int, swapped: bool) -> Array:
    """As on the CPU."""
    rows = runtime.empty((2, total), _INT32)
    if total:
        kernel = runtime.kernel(SOURCE, "compact")
        table = runtime.contiguous(table)
        partner = None if partner is None else runtime.contiguous(partner)
        lists = (rows[0], rows[1]) if swapped else (rows[1], rows[0])
        state = runtime.filled(runtime.GRID_STATE_BYTES, np.uint8)
        blocks = min(runtime.blocks_for(table.size, 4 * _THREADS), kernel.resident_blocks(_THREADS))
        kernel(blocks, _THREADS, table, partner, table.shape[1], table.size, *lists, state, cooperative=True)
    return rows


def swap_last_rows(array: Array, width: int) -> Array:
    """As on the CPU."""
    result = runtime.empty((*array.shape[:-1], width), array.dtype)
    name = f"swap_last_rows<{c_type(array.dtype)}>"
    sizes = (len(array), prod(array.shape[1:-1]), array.shape[-1], width)
    runtime.for_each(SOURCE, name, result.size, runtime.contiguous(array), *sizes, result)
    return result
