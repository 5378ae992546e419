"""Conversions between tables of rows and lists of pairs, as in cpu/tables.py."""

from math import prod

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers import c_type
from voxtool.backends.cuda.streams import current_stream
from voxtool.core.results import Array

SOURCE = "backends/cuda/tables/tables.cu"
_THREADS = 256
_INT32 = np.dtype(np.int32)


def table_mask(table: Array) -> Array:
    """As on the CPU. The table may be a reversed view."""
    offsets, rows = table.shape
    table = table if table.strides[1] == 4 else runtime.contiguous(table)
    mask = runtime.empty((rows, -(-offsets // 32)), np.uint32)
    source = {"table": table.data.ptr, "stride": table.strides[0] // 4, "offsets": offsets, "rows": rows}
    runtime.for_each(SOURCE, "table_mask", rows, **source, mask=mask)
    return mask


def compact(table: Array, partner: Array | None, total: int, swapped: bool) -> Array:
    """As on the CPU. If the table has more or fewer rows than `total`, the result has a -1."""
    rows = runtime.filled((2, total), _INT32, 0xFF)
    if total and table.size:
        kernel = runtime.kernel(SOURCE, "compact")
        kernel(
            min(runtime.blocks_for(table.size, 4 * _THREADS), kernel.cooperative_blocks(_THREADS)),
            _THREADS,
            table=runtime.contiguous(table),
            partner=None if partner is None else runtime.contiguous(partner),
            width=table.shape[1],
            count=table.size,
            capacity=total,
            entries=rows[0 if swapped else 1],
            partners=rows[1 if swapped else 0],
            state=current_stream().grid_state,
            cooperative=True,
        )
    return rows


def swap_last_rows(array: Array, width: int) -> Array:
    """As on the CPU."""
    result = runtime.empty((*array.shape[:-1], width), array.dtype)
    name = f"swap_last_rows<{c_type(array.dtype)}>"
    sizes = {
        "planes": len(array),
        "lines": prod(array.shape[1:-1]),
        "from_width": array.shape[-1],
        "to_width": width,
    }
    runtime.for_each(SOURCE, name, result.size, source=runtime.contiguous(array), target=result, **sizes)
    return result


def by_offset(pairs: Array, starts: Array, offsets: int, target: Array) -> None:
    """Copy `[2, P]` pairs, whose offsets begin at int64 `starts`, into the spconv or the paddle layout.

    `target` is `[2, K, N]`, with a line for each offset, or `[3, P]`, with each pair's offset first.
    """
    name, line = f"by_offset<{c_type(target.dtype)}>", target.shape[2] if target.ndim == 3 else 0
    sizes = {"count": pairs.shape[1], "offsets": offsets, "line": line}
    runtime.for_each(SOURCE, name, pairs.shape[1], pairs=pairs, starts=starts, target=target, **sizes)
