"""Arrays that a GPU has cut into chunks, shuffled, deflated and checksummed, ready for their writer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from voxtool.backends.device import Later
from voxtool.core.geometry import Shape
from voxtool.core.results import Array

_DEFLATE, _CHECKSUMS = "store/cuda/deflate.cu", "store/cuda/checksums.cu"
_SEGMENT_BYTES, _SPAN_BYTES, _SPAN_SUM_BYTES = 16384, 1024, 64
_FEWEST_BYTES = 1 << 14
"""The host is quick enough for less. The kernel's XXH3 needs over 240 bytes."""


class _Deflated(NamedTuple):
    """What the arrays of one call share."""

    data: Array
    starts: np.ndarray
    """Where each segment begins in `data`, and then the end."""
    checksums: Array


@dataclass(frozen=True, eq=False)
class DeflatedArray:
    """Stands for an array. It can be stored with gzip, once what it shares has moved to the host."""

    shape: Shape
    dtype: np.dtype[Any]
    chunk: Shape
    shared: Later
    """Of a `_Deflated`."""
    number: int
    segments: range
    """Each chunk's first segment."""

    @property
    def checksum(self) -> str:
        """As `checksums.checksum` gives it."""
        return f"{self.shared.value.checksums[self.number]:016x}"

    def streams(self) -> list[np.ndarray]:
        """Each chunk's zlib stream, in row-major order."""
        (data, starts, _), step = self.shared.value, self.segments.step
        return [data[starts[first] : starts[first + step]] for first in self.segments]


def can_deflate(array: Array) -> bool:
    """Whether `deflate` takes this array: numbers on a GPU, in whole words."""
    is_numbers = array.dtype.kind in "biufc" and not isinstance(array, np.ndarray)
    return is_numbers and array.nbytes >= _FEWEST_BYTES and array.nbytes % 4 == 0


def deflate(arrays: Sequence[tuple[Array, Shape]]) -> list[DeflatedArray]:
    """Deflate arrays on the current GPU, each in chunks of a `chunk_shape`. Nothing waits yet."""
    from voxtool.backends.cuda import runtime

    if not arrays:
        return []
    sources = [runtime.contiguous(array, 4) for array, _ in arrays]
    rows, places, segments, spans = [], [], 0, 0
    for source, (_, chunk) in zip(sources, arrays, strict=True):
        shape, itemsize, nbytes = source.shape, source.itemsize, source.nbytes
        columns, line_length = _lines(shape, chunk)
        length = prod(chunk)
        rows.append((source.data.ptr, nbytes, itemsize, columns, line_length, length, segments, spans))
        per_chunk = itemsize * runtime.blocks_for(length, _SEGMENT_BYTES)
        chunks = source.size // line_length * runtime.blocks_for(line_length, length)
        places.append((shape, source.dtype, chunk, range(segments, segments + chunks * per_chunk, per_chunk)))
        segments += chunks * per_chunk
        spans += runtime.blocks_for(nbytes, _SPAN_BYTES)
    table = runtime.upload(np.array(rows, np.int64))
    job = _plan_segments(table, segments)
    shared = Later(partial(_write_segments, job, _checksums(table, spans)))
    return [DeflatedArray(*place[:3], shared, number, place[3]) for number, place in enumerate(places)]


def _lines(shape: Shape, chunk: Shape) -> tuple[int, int]:
    """The `columns` and the `line_length` of a `Source`."""
    if len(shape) == 2 and chunk[1] == 1:
        return shape[1], shape[0]
    cut_axis = max((axis for axis, size in enumerate(shape) if chunk[axis] < size), default=0)
    return 1, prod(shape[cut_axis:])


@cache
def _kernels() -> list[Any]:
    from voxtool.backends.cuda.compiler import KernelSpec

    names = {_DEFLATE: ("plan_segments", "write_segments"), _CHECKSUMS: ("sum_spans", "finish_checksums")}
    return [KernelSpec(path, name) for path in names for name in names[path]]


def _plan_segments(table: Array, segments: int) -> dict[str, Any]:
    from voxtool.backends.cuda import runtime
    from voxtool.backends.cuda.structs import read_struct

    plans = runtime.empty(segments * read_struct(_DEFLATE, "Plan").size, np.uint8)
    tokens, sizes = runtime.empty((segments, _SEGMENT_BYTES), np.uint16), runtime.empty(segments, np.int64)
    job = {"sources": table, "plans": plans, "tokens": tokens, "sizes": sizes, "count": len(table)}
    runtime.kernels(_kernels())[0](segments, 32, starts=None, out=None, **job)
    return job


def _write_segments(job: dict[str, Any], checksums: Array) -> _Deflated:
    """This waits for the sizes. It reads no array's values, so their memory can serve for the streams."""
    from voxtool.backends.cuda import runtime

    starts = np.concatenate([[0], np.cumsum(job["sizes"].get())])
    data = runtime.filled(4 * runtime.blocks_for(int(starts[-1]), 4), np.uint8)
    runtime.kernel(_DEFLATE, "write_segments")(
        len(starts) - 1, 32, starts=runtime.upload(starts), out=data, **job
    )
    return _Deflated(data, starts, checksums)


def _checksums(table: Array, spans: int) -> Array:
    from voxtool.backends.cuda import runtime

    sums, checksums = runtime.empty(spans * _SPAN_SUM_BYTES, np.uint8), runtime.empty(len(table), np.uint64)
    job = {"sources": table, "sums": sums, "checksums": checksums, "spans": spans, "count": len(table)}
    runtime.for_each(_CHECKSUMS, "sum_spans", 32 * spans, **job)
    runtime.kernel(_CHECKSUMS, "finish_checksums")(len(table), 32, **job)
    return checksums
