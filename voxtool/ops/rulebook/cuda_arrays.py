"""Launches the conversions of arrays.cu."""

from math import prod
from typing import Any

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_EXTENT
from voxtool.core.results import Array
from voxtool.ops.rulebook import checks
from voxtool.ops.rulebook.plan import C_TYPES

SOURCE = "ops/rulebook/arrays.cu"
_THREADS = 256
_INT32 = np.dtype(np.int32)


def _for_each(name: str, items: int, *arguments: Any) -> None:
    if items:
        runtime.kernel(SOURCE, name)(runtime.blocks_for(items, _THREADS), _THREADS, *arguments)


def narrow(coords: Array) -> Array:
    """Integer rows as C-contiguous int32, aligned for whole-row loads: `coords` itself if it is that."""
    columns = coords.shape[1]
    packed = coords.strides == (4 * columns, 4)
    if packed and coords.dtype == _INT32 and not (columns == 4 and coords.data.ptr % 16):
        return coords
    rows = runtime.empty(coords.shape, _INT32)
    name = f"narrow<{C_TYPES[coords.dtype.str[1:]]}>"
    _for_each(name, rows.size, coords.data.ptr, *coords.strides, columns, rows.size, rows)
    return rows


def infer_extents(rows: Array, given: Array) -> Shape:
    """Each column's maximum + 1, for `rows = narrow(given)`."""
    columns = rows.shape[1]
    if not rows.size:
        return (0,) * columns
    maxima = runtime.filled(columns, _INT32)
    blocks = columns * min(runtime.blocks_for(len(rows), 8 * _THREADS), 256)
    runtime.kernel(SOURCE, "column_maxima")(blocks, _THREADS, rows, columns, rows.size, maxima)
    largest = maxima.get().tolist()
    if MAX_EXTENT in largest:  # Saturated: the error should quote the true size.
        return checks.infer_extents(given.get())
    return tuple(value + 1 for value in largest)


def table_mask(table: Array) -> Array:
    """As `layouts.table_mask`. The table may be a reversed view."""
    offsets, rows = table.shape
    table = table if table.strides[1] == 4 else runtime.contiguous(table)
    mask = runtime.empty((rows, -(-offsets // 32)), np.uint32)
    _for_each("table_mask", rows, table.data.ptr, table.strides[0] // 4, offsets, rows, mask)
    return mask


def compact(table: Array, partner: Array | None, total: int, swapped: bool) -> Array:
    """As `layouts._compact`."""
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
    """As `inverse._swap_last_rows`."""
    result = runtime.empty((*array.shape[:-1], width), array.dtype)
    name = f"swap_last_rows<{C_TYPES[array.dtype.str[1:]]}>"
    sizes = (len(array), prod(array.shape[1:-1]), array.shape[-1], width)
    _for_each(name, result.size, runtime.contiguous(array), *sizes, result)
    return result
