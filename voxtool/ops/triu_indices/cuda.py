"""triu_indices on the GPU."""

from functools import lru_cache

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers import c_type
from voxtool.backends.cuda.streams import current_stream
from voxtool.backends.cuda.structs import Pack, read_struct
from voxtool.core.results import Array
from voxtool.ops.triu_indices.triangle import Triangle

_SOURCE = "ops/triu_indices/kernels.cu"
_THREADS = 256
_PER_THREAD = 8


@lru_cache(maxsize=256)
def _plan(
    gpu: int, triangle: Triangle, start: int, count: int, dtype: np.dtype
) -> tuple[runtime.Kernel, Pack]:
    """The kernel, and what packs its arguments, given the output."""
    kernel = runtime.kernel(_SOURCE, f"list_pairs<{c_type(dtype)}>")
    (row, column), cols = triangle.locate(start), triangle.cols
    full_rows = max(triangle.full_rows - row - 1, 0)
    return kernel, kernel.arguments.given(
        count=count,
        first=read_struct(_SOURCE, "Pair").pack(row=row, column=column),
        cols=cols,
        full_rows=full_rows,
        full_pairs=min(full_rows * cols, count),
        width=cols - triangle.first_column(row + 1 + full_rows),
    )


def list_pairs(triangle: Triangle, start: int, stop: int, dtype: np.dtype) -> Array:
    """The pairs numbered from `start` to before `stop`."""
    count, stream = stop - start, current_stream()
    address, owner = stream.scratch(2 * count * dtype.itemsize)
    if count:
        kernel, pack = _plan(stream.gpu, triangle, start, count, dtype)
        kernel.launch(-(-count // (_THREADS * _PER_THREAD)), _THREADS, stream.handle, pack(indices=address))
    return stream.array((2, count), dtype, owner)
