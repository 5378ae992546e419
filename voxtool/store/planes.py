"""Pair lists that a GPU has split into byte planes and checksummed, which spares their writer that work."""

from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import ClassVar

import numpy as np

from voxtool.core.geometry import Shape
from voxtool.core.results import Array, Result
from voxtool.ops.rulebook import Network, Rulebook

_SOURCE = "store/planes.cu"
_SPAN_VALUES, _SPAN_SUM_BYTES = 256, 64
_FEWEST_VALUES = 61
"""XXH3 treats 240 bytes or fewer in other ways."""
_CHECKSUM_BYTES, _ALIGNMENT = 8, 128


@dataclass(frozen=True, eq=False)
class SplitArray:
    """Stands for an int32 array. It can be stored, compressed, once `memory` has moved to the host."""

    dtype: ClassVar[np.dtype] = np.dtype(np.int32)
    shape: Shape
    count: int
    """How many planes it has. The values' higher bytes are zero."""
    memory: Array
    """Bytes that several arrays share."""
    start: int
    """Where its planes begin. The checksum lies just before."""

    @property
    def checksum(self) -> str:
        """As `checksums.checksum` gives it."""
        return self.memory[self.start - _CHECKSUM_BYTES : self.start][::-1].tobytes().hex()

    @property
    def planes(self) -> np.ndarray:
        """uint8 `[count, values]`: every value's first byte, then every value's second, and so on."""
        length = prod(self.shape)
        return np.ndarray((self.count, length), np.uint8, self.memory, self.start, (_aligned(length, 4), 1))


def split_pairs(result: Result) -> None:
    """Replace the int32 pair lists of a result on the current GPU by `SplitArray`s. Nothing waits."""
    books = [
        book
        for book in (dict.fromkeys(result.layers.values()) if isinstance(result, Network) else [result])
        if isinstance(book, Rulebook)
        and (pairs := book.rulebook) is not None
        and pairs.dtype == SplitArray.dtype
        and pairs.size >= _FEWEST_VALUES
    ]
    bounds = [max(book.num_inputs, book.num_outputs, len(book.counter)) for book in books]
    with suppress(MemoryError):  # With no room for the planes, the writer makes them.
        for book, array in zip(books, split([book.rulebook for book in books], bounds), strict=True):
            vars(book)["rulebook"] = array


def split(arrays: list[Array], bounds: list[int]) -> list[SplitArray]:
    """Split int32 arrays of 61 values or more on the current GPU. Each one's values lie in 0 .. bound - 1."""
    from voxtool.backends.cuda import runtime
    from voxtool.backends.cuda.structs import read_struct

    if not arrays:
        return []
    most = read_struct(_SOURCE, "Splits").fields["arrays"].length or 0
    if len(arrays) > most:
        return split(arrays[:most], bounds[:most]) + split(arrays[most:], bounds[most:])
    arrays, places, size, spans = [runtime.contiguous(array) for array in arrays], [], 0, 0
    for array, bound in zip(arrays, bounds, strict=True):
        count, start = -(-(bound - 1).bit_length() // 8) or 1, _aligned(size + _CHECKSUM_BYTES, _ALIGNMENT)
        places.append((array, count, start, spans))
        size = start + count * _aligned(array.size, 4)
        spans += runtime.blocks_for(array.size, _SPAN_VALUES)
    memory, sums = runtime.empty(size, np.uint8), runtime.empty(spans * _SPAN_SUM_BYTES, np.uint8)
    pack, base, sums_base = read_struct(_SOURCE, "Split").pack, memory.data.ptr, sums.data.ptr
    packed = [
        pack(
            values=array.data.ptr,
            planes=base + start,
            sums=sums_base + first_span * _SPAN_SUM_BYTES,
            checksum=base + start - _CHECKSUM_BYTES,
            length=array.size,
            first_span=first_span,
            count=count,
        )
        for array, count, start, first_span in places
    ]
    first, second = runtime.kernel(_SOURCE, "split_and_sum"), runtime.kernel(_SOURCE, "finish_checksums")
    arguments, on = first.pack(arrays=packed, spans=spans, count=len(arrays)), runtime.stream()
    first.for_each(32 * spans, on, arguments)
    second.launch(len(arrays), 32, on, arguments)
    return [SplitArray(array.shape, count, memory, start) for array, count, start, _ in places]


def _aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment
