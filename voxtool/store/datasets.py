"""Writes arrays as HDF5 datasets, a block at a time, and takes their checksums on the way."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from math import prod
from typing import Any

import numpy as np
import xxhash

from voxtool.backends.arrays import to_host
from voxtool.core.geometry import Shape
from voxtool.core.progress import report
from voxtool.core.results import Array
from voxtool.inputs.formats.checksums import BLOCK_GROUP
from voxtool.store.blocks import (
    BLOCK_BYTES,
    LazyArray,
    as_bytes,
    block_indices,
    block_shape,
    byte_blocks,
    host_blocks,
)
from voxtool.store.checksums import checksum
from voxtool.store.compression import ChunkEncoder, filters_of
from voxtool.store.cuda import DeflatedArray
from voxtool.store.encoder import messages
from voxtool.store.encoder.file import Chunk, FileWriter, ObjectHeader
from voxtool.store.filters import fletcher32
from voxtool.store.scattered import Scattered

CHUNK_BYTES = 1 << 20
"""A chunk fits in a core's cache while it is compressed, and in HDF5's default cache when it is read."""
_SMALLEST_CHUNK = 1 << 16
_SMALL_VECTOR = 4096
"""A vector of fewer bytes stays uncompressed, because a chunk index alone is about that large."""
_MOST_COLUMNS = 9

_HostArray = np.ndarray[Any, Any]


@dataclass(frozen=True, eq=False)
class NewDataset:
    """An array to store. Those with the same role, attributes and values become one, hard-linked."""

    array: Array | LazyArray | DeflatedArray
    role: str
    attrs: Mapping[str, Any]
    runs: int = 1
    """How many runs of values the frames of a result read apart. Its chunks are about a run's size."""

    @property
    def nbytes(self) -> int:
        """The size before compression."""
        return prod(self.array.shape) * self.array.dtype.itemsize

    @property
    def checksum(self) -> str:
        """That of its values."""
        return self.array.checksum if isinstance(self.array, DeflatedArray) else checksum(self.array)


@dataclass(frozen=True)
class Written:
    """A dataset whose data is in the file."""

    node: ObjectHeader
    checksum: str


@dataclass(frozen=True, eq=False)
class _Chunked:
    """A dataset whose chunks are being written."""

    dataset: NewDataset
    chunk: Shape
    by_column: bool
    chunks: list[Chunk] = field(default_factory=list)
    digest: xxhash.xxh3_64 = field(default_factory=xxhash.xxh3_64)


_Block = tuple[_Chunked, Shape, _HostArray]
"""Its dataset, its corner there, and its values."""
_Parts = Iterator[tuple[tuple[_Chunked, Shape], _HostArray, Shape]]
"""For `ChunkEncoder.encode`: each chunk's dataset and corner, its values, and its shape."""


def chunk_shape(shape: Shape, itemsize: int, role: str) -> Shape:
    """That of a compressed dataset of one frame."""
    return _chunk_of(_block_for(shape, itemsize, 1), role)


def _block_for(shape: Shape, itemsize: int, runs: int) -> Shape:
    return block_shape(
        shape, itemsize, min(max(prod(shape) * itemsize // runs, _SMALLEST_CHUNK), CHUNK_BYTES)
    )


def _chunk_of(block: Shape, role: str) -> Shape:
    # A column of coordinates compresses about six times better by itself than mixed with the others.
    return (block[0], 1) if role == "coords" and len(block) == 2 and block[1] <= _MOST_COLUMNS else block


class DatasetWriter:
    """Appends datasets' data to one file."""

    def __init__(self, file: FileWriter, encoder: ChunkEncoder, total_bytes: int) -> None:
        self._file = file
        self._encoder = encoder
        self._total = total_bytes
        self._done = self._reported = 0
        self._alike: dict[tuple[Any, ...], list[tuple[Array, Written]]] = {}

    def add(self, dataset: NewDataset) -> Written:
        """Store an array, unless it is already there."""
        array = dataset.array
        key = (dataset.role, array.shape, array.dtype, *dataset.attrs.items())
        if (alike := self._alike.setdefault(key, [])) and (same := self._find(dataset, alike)):
            return same
        if isinstance(array, Scattered) and self._encoder.compression == "none":
            packed = DatasetWriter(self._file, ChunkEncoder("gzip", 1), self._total).add(dataset)
            self._done += dataset.nbytes
            return packed
        too_small = len(array.shape) < 2 and dataset.nbytes < _SMALL_VECTOR
        is_plain = self._encoder.compression == "none" or dataset.role == BLOCK_GROUP
        if isinstance(array, DeflatedArray):
            stored = self._add_deflated(dataset, array)
        elif is_plain or too_small or not dataset.nbytes:
            stored = self._add_contiguous(dataset)
        else:
            block = _block_for(array.shape, array.dtype.itemsize, dataset.runs)
            chunked = self._start_chunks(dataset, block)
            self._add_parts(self._parts((chunked, *item) for item in host_blocks(array, block)))
            stored = self._end_chunks(chunked, array.shape)
        alike.append((array, stored))
        return stored

    def add_rows(
        self, datasets: Mapping[str, NewDataset], slabs: Iterable[Mapping[str, Array]]
    ) -> dict[str, Written]:
        """Store datasets of one unknown length. Those given have no rows; `slabs` supplies them."""
        self._total = 0
        models = {name: dataset.array for name, dataset in datasets.items()}
        widest = max(prod(model.shape[1:]) * model.dtype.itemsize for model in models.values())
        step = max(CHUNK_BYTES // max(widest, 1), 1)
        runs = _equal_runs(slabs, models, step)
        count, run = first = next(runs)
        if count < step:
            return {name: self.add(replace(dataset, array=run[name])) for name, dataset in datasets.items()}
        chunked = {name: self._start_chunks(datasets[name], part.shape) for name, part in run.items()}
        rows = 0

        def blocks() -> Iterator[_Block]:
            nonlocal rows
            for count, run in chain([first], runs):
                for name, part in run.items():
                    if part.size:
                        yield chunked[name], (rows,) + (0,) * (part.ndim - 1), part
                rows += count

        self._add_parts(self._parts(blocks()))
        return {name: self._end_chunks(chunked[name], (rows, *models[name].shape[1:])) for name in models}

    @staticmethod
    def _find(dataset: NewDataset, alike: list[tuple[Array, Written]]) -> Written | None:
        """Values decide, so that the file does not depend on which arrays a device happened to share."""
        for other, stored in alike:
            if other is dataset.array:
                return stored
        wanted = dataset.checksum
        return next((stored for _, stored in alike if stored.checksum == wanted), None)

    def _add_contiguous(self, dataset: NewDataset) -> Written:
        array, address, digest = dataset.array, self._file.align(), xxhash.xxh3_64()
        for data in byte_blocks(array):
            digest.update(data.data)
            self._file.append(data)
            self._advance(len(data))
        storage = messages.contiguous_dataset(array.shape, array.dtype, address, self._file.size - address)
        return Written(ObjectHeader(dataset.attrs, storage), digest.hexdigest())

    def _add_deflated(self, dataset: NewDataset, array: DeflatedArray) -> Written:
        assert self._encoder.compression == "gzip"
        chunked = _Chunked(dataset, array.chunk, by_column=False)
        for index, stream in zip(block_indices(array.shape, array.chunk), array.streams(), strict=True):
            address = self._file.append(stream)
            self._file.append(fletcher32(stream.data))
            chunked.chunks.append(
                Chunk(tuple(axis.start for axis in index), self._file.size - address, address)
            )
        self._advance(dataset.nbytes)
        return self._end_chunks(chunked, array.shape)

    def _start_chunks(self, dataset: NewDataset, block: Shape) -> _Chunked:
        chunk = block if self._encoder.compression == "none" else _chunk_of(block, dataset.role)
        return _Chunked(dataset, chunk, by_column=chunk != block)

    def _parts(self, blocks: Iterable[_Block]) -> _Parts:
        for owner, corner, block in blocks:
            owner.digest.update(as_bytes(block).data)
            self._advance(block.nbytes)
            if owner.by_column:
                for column in range(block.shape[1]):
                    yield (owner, (corner[0], corner[1] + column)), block[:, column, None], owner.chunk
            else:
                yield (owner, corner), block, owner.chunk

    def _add_parts(self, parts: _Parts) -> None:
        for (owner, corner), data in self._encoder.encode(parts):
            owner.chunks.append(Chunk(corner, len(data), self._file.append(data)))

    def _end_chunks(self, chunked: _Chunked, shape: Shape) -> Written:
        array = chunked.dataset.array
        dtype = array.dtype
        if chunked.chunks:
            index = self._file.append_index(chunked.chunks, chunked.chunk, dtype.itemsize)
            filters = filters_of(self._encoder.compression, dtype.itemsize)
            storage = messages.chunked_dataset(shape, dtype, chunked.chunk, index, filters)
        else:
            storage = messages.contiguous_dataset(shape, dtype, 0, 0)
        found = array.checksum if isinstance(array, DeflatedArray) else chunked.digest.hexdigest()
        return Written(ObjectHeader(chunked.dataset.attrs, storage), found)

    def _advance(self, nbytes: int) -> None:
        """Every few megabytes, write, and give the progress listener its chance to stop us."""
        self._done += nbytes
        if self._done - self._reported >= BLOCK_BYTES // 2:
            self._file.flush()
            self._reported = self._done
            report("Writing", min(self._done, self._total or self._done), self._total)


def _equal_runs(
    slabs: Iterable[Mapping[str, Array]], models: Mapping[str, Array], step: int
) -> Iterator[tuple[int, dict[str, _HostArray]]]:
    """Regroup slabs into fresh arrays of `step` rows, so that their sizes leave no trace in the file.

    Yields (rows, arrays). The last has fewer than `step` rows, perhaps none.
    """

    def allocate() -> dict[str, _HostArray]:
        return {name: np.empty((step, *model.shape[1:]), model.dtype) for name, model in models.items()}

    run, filled = allocate(), 0
    for slab in slabs:
        arrays = {name: to_host(slab[name]) for name in models}
        (length,) = {len(array) for array in arrays.values()}
        start = 0
        while count := min(length - start, step - filled):
            for name, array in arrays.items():
                np.copyto(run[name][filled : filled + count], array[start : start + count], casting="equiv")
            start, filled = start + count, filled + count
            if filled == step:
                yield step, run
                run, filled = allocate(), 0
    yield filled, {name: array[:filled] for name, array in run.items()}
