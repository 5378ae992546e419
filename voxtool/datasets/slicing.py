"""A stored array that is read a slice at a time, each checked against the checksums of its blocks."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import prod
from typing import Any

import h5py
import numpy as np
from xxhash import xxh3_64_intdigest

from voxtool.core.geometry import Shape
from voxtool.inputs.formats.checksums import BLOCK_SIZE, mismatch
from voxtool.inputs.formats.hdf5 import check_filters
from voxtool.store.stored import restored

_CACHE_BYTES = 64 << 20
_GAP_BYTES = 16 * BLOCK_SIZE


class ChunkCache:
    """Decompressed chunks, which small frames share with their neighbours. A pickle of it is empty."""

    def __init__(self) -> None:
        self._chunks: dict[Hashable, np.ndarray] = {}
        self._bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, ()

    def get(self, key: Hashable, decode: Callable[[], np.ndarray]) -> np.ndarray:
        """The chunk under `key`. `decode` gives it if it is not kept."""
        if (chunk := self._chunks.get(key)) is None:
            if self._bytes > _CACHE_BYTES:
                self._chunks, self._bytes = {}, 0
            chunk = self._chunks[key] = decode()
            self._bytes += chunk.nbytes
        return chunk


class ChunkedValues:
    """A chunked dataset as one flat array. It is decoded in bands: row-major runs of whole chunks."""

    def __init__(
        self,
        shape: Shape,
        chunks: Shape,
        open_dataset: Callable[[], h5py.Dataset],
        cache: ChunkCache,
        key: Hashable,
    ) -> None:
        self._shape, self._open, self._cache, self._key = shape, open_dataset, cache, key
        self._axis = axis = next((axis for axis, extent in enumerate(chunks) if extent > 1), len(shape) - 1)
        self._rows, self._line = chunks[axis], prod(shape[axis:])
        self._length = self._rows * prod(shape[axis + 1 :])
        self._first, self._last = 0, np.empty(0)
        """The band that was used last, and where it starts."""

    def _from(self, at: int) -> int:
        """Make the band that holds value `at` the last used, and return the value's place in it."""
        if not 0 <= at - self._first < len(self._last):
            line, place = divmod(at, self._line)
            band = place // self._length
            self._last = self._cache.get((self._key, line, band), lambda: self._decode(line, band))
            self._first = line * self._line + band * self._length
        return at - self._first

    def _decode(self, line: int, band: int) -> np.ndarray:
        dataset, lead = self._open(), np.unravel_index(line, self._shape[: self._axis]) if self._axis else ()
        check_filters(dataset, dataset.id.get_create_plist())
        return dataset[(*lead, slice(band * self._rows, (band + 1) * self._rows))].ravel()

    def item(self, at: int) -> Any:
        """One value."""
        place = self._from(at)
        return self._last.item(place)

    def __getitem__(self, span: slice) -> np.ndarray:
        parts, at = [], span.start
        while at < span.stop:
            place = self._from(at)
            parts.append(self._last[place : place + span.stop - at])
            at += len(parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class _ChunkedLine:
    """Single values of `ChunkedValues`, counted from `start`."""

    def __init__(self, values: ChunkedValues, start: int) -> None:
        self._values, self._start = values, start

    def __getitem__(self, at: int) -> Any:
        return self._values.item(self._start + at)


@dataclass(slots=True)
class SlicedArray:
    """Takes an array of rows, or integers and slices without a step.

    Integers alone give a line for a binary search, whose values are not checked. Anything else is
    checked together with the value on either side, so a search that damage has led astray fails when
    its result is read.
    """

    path: str
    shape: Shape
    dtype: np.dtype
    stored_as: object
    values: Any
    """The whole dataset, flat: a mapped array, or `ChunkedValues`."""
    size: int
    """The number of those values."""
    blocks: Any
    """The checksums of their blocks, likewise; None if the dataset has been checked whole."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, np.ndarray):
            return self._take(index)
        *leading, last = index if isinstance(index, tuple) else (index,)
        if leading and isinstance(leading[0], slice) and not isinstance(last, slice):  # A column.
            return self[leading[0]][(slice(None), *leading[1:], last)]
        # The leading indices choose some lines, and the last index one run of each.
        starts, width = [0], self.size
        outer: list[int] = []
        for extent, each in zip(self.shape, leading, strict=False):
            chosen, width = range(extent)[each], width // extent
            if isinstance(chosen, int):
                starts = [at + chosen * width for at in starts]
            else:
                starts = [at + row * width for at in starts for row in chosen]
                outer.append(len(chosen))
        extent, *inner = self.shape[len(leading) :]
        rows, width = range(extent)[last], width // extent
        if isinstance(rows, int):
            start = starts[0] + rows * width
            is_mapped = isinstance(self.values, np.ndarray)
            return self.values[start : start + width] if is_mapped else _ChunkedLine(self.values, start)
        runs = [
            self._checked(at + rows.start * width, at + (rows.start + len(rows)) * width) for at in starts
        ]
        values = np.array(runs) if outer else runs[0]
        return restored(values.reshape(*outer, len(rows), *inner), self.stored_as)

    def _take(self, rows: np.ndarray) -> np.ndarray:
        """Rows in ascending order. Those that are more than a few blocks apart are read apart."""
        row_bytes = prod(self.shape[1:]) * self.dtype.itemsize
        pieces = np.split(rows, np.flatnonzero(np.diff(rows) * row_bytes > _GAP_BYTES) + 1)
        return np.concatenate([self[int(each[0]) : int(each[-1]) + 1][each - each[0]] for each in pieces])

    def _checked(self, start: int, stop: int) -> np.ndarray:
        itemsize = self.dtype.itemsize
        first = max(start - 1, 0) * itemsize // BLOCK_SIZE
        end = -(-min(stop + 1, self.size) * itemsize // BLOCK_SIZE)
        low = first * BLOCK_SIZE // itemsize
        values = self.values[low : min(-(-end * BLOCK_SIZE // itemsize), self.size)]
        if self.blocks is not None:
            data, at = values.view(np.uint8).data, first * BLOCK_SIZE - low * itemsize
            spans = range(at, at + (end - first) * BLOCK_SIZE, BLOCK_SIZE)
            if [xxh3_64_intdigest(data[at : at + BLOCK_SIZE]) for at in spans] != self.blocks[
                first:end
            ].tolist():
                raise mismatch(self.path)
        return values[start - low : stop - low]
