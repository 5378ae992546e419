"""Sorted masks for spconv's implicit GEMM, in one launch and with no wait."""

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.streams import current_stream
from voxtool.core.results import Array

SOURCE = "adapters/spconv/masks.cu"
_THREADS = 256
_ROWS_PER_BLOCK = 2 * _THREADS
_MOST_BLOCKS = 256
"""Every block reads every block's counts, so more would only slow each other down."""
_INT32 = np.dtype(np.int32)


def sorted_masks(table: int, offsets: int, rows: int, kept: int, sort: bool) -> tuple[Array, Array]:
    """The masks `[rows, words]` of the int32 `[offsets, rows]` table at an address, and each one's row.

    Only the bits in `kept` are set. There must be at least one row.
    """
    kernel, stream = runtime.kernel(SOURCE, "sort_masks"), current_stream()
    blocks = min(runtime.blocks_for(rows, _ROWS_PER_BLOCK), _MOST_BLOCKS, kernel.cooperative_blocks(_THREADS))
    words, passes = runtime.blocks_for(offsets, 32), runtime.blocks_for(offsets, 8) if sort else 0
    masks, order = runtime.empty((rows, words), _INT32), runtime.empty(rows, _INT32)
    scratch, _owner = stream.scratch(4 * (rows * words + rows + blocks * _THREADS))
    job = kernel.pack(
        table=table,
        offsets=offsets,
        rows=rows,
        kept=kept,
        passes=passes,
        sorted=masks.data.ptr,
        order=order.data.ptr,
        state=stream.grid_state,
        masks=scratch,
        spare=scratch + 4 * rows * words,
        totals=scratch + 4 * rows * (words + 1),
    )
    kernel.launch(blocks, _THREADS, stream.handle, job, cooperative=True)
    return masks, order
