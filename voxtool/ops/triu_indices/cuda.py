"""triu_indices on the GPU."""

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers import c_type
from voxtool.core.results import Array
from voxtool.ops.triu_indices.triangle import Triangle

_THREADS = 256
_PER_THREAD = 8


def list_pairs(triangle: Triangle, start: int, stop: int, dtype: np.dtype) -> Array:
    """The pairs numbered from `start` to before `stop`."""
    count, cols = stop - start, triangle.cols
    indices = runtime.empty((2, count), dtype)
    if count:
        row, column = triangle.locate(start)
        full_rows = max(triangle.full_rows - row - 1, 0)
        runtime.kernel("ops/triu_indices/kernels.cu", f"list_pairs<{c_type(dtype)}>")(
            runtime.blocks_for(count, _THREADS * _PER_THREAD),
            _THREADS,
            indices=indices,
            count=count,
            first={"row": row, "column": column},
            cols=cols,
            full_rows=full_rows,
            full_pairs=min(full_rows * cols, count),
            width=cols - triangle.first_column(row + 1 + full_rows),
        )
    return indices
