"""A stored array that is read a slice at a time, each checked against the checksums of its blocks."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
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
_FEW_ROWS = 8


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


@dataclass(slots=True)
class SlicedArray:
    """Takes integers, and slices without a step. Integers that leave an axis give another `SlicedArray`.

    A single value serves a binary search, and is not checked. A slice is checked together with the value on
    either side of it, so a search that damage has led astray fails when its result is read.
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
    start: int = 0
    """Where this array begins among the values."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and len(self.shape) == 1:
            return self.values.item(self.start + index)
        first, *rest = index if isinstance(index, tuple) else (index,)
        rows, width = range(self.shape[0])[first], prod(self.shape[1:])
        if isinstance(rows, int):
            row = replace(self, shape=self.shape[1:], start=self.start + rows * width)
            return row[tuple(rest)] if rest else row
        if rest and isinstance(rest[-1], slice) and len(rows) <= _FEW_ROWS:
            return np.array([self[(row, *rest)] for row in rows])
        start = self.start + rows.start * width
        values = self._checked(start, start + len(rows) * width).reshape(len(rows), *self.shape[1:])
        return restored(values[(slice(None), *rest)], self.stored_as)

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
