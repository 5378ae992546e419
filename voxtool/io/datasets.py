"""Writes arrays as HDF5 datasets, a block at a time, and takes their checksums on the way."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import xxhash

from voxtool.backends.arrays import to_host
from voxtool.core.geometry import Shape
from voxtool.core.progress import report
from voxtool.core.results import Array
from voxtool.io.blocks import BLOCK_BYTES, LazyArray, as_bytes, block_shape, byte_blocks, host_blocks
from voxtool.io.checksums import checksum
from voxtool.io.compression import ChunkEncoder
from voxtool.io.hdf5 import messages
from voxtool.io.hdf5.file import Chunk, FileWriter, Node

CHUNK_BYTES = 1 << 20
"""A chunk fits in a core's cache while it is compressed, and in HDF5's default cache when it is read."""
_SMALL_VECTOR = 4096
"""A vector of fewer bytes stays uncompressed, because a chunk index alone is about that large."""

_HostArray = np.ndarray[Any, Any]


@dataclass(frozen=True, eq=False)
class Dataset:
    """An array to store. Those with the same role, attributes and values become one, hard-linked."""

    array: Array | LazyArray
    role: str
    attrs: Mapping[str, Any]

    @property
    def nbytes(self) -> int:
        """The size before compression."""
        return prod(self.array.shape) * self.array.dtype.itemsize


@dataclass(frozen=True)
class Stored:
    """A dataset whose data is in the file."""

    node: Node
    checksum: str


def _stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype.newbyteorder("<") if dtype.byteorder == ">" else dtype


class DatasetWriter:
    """Appends datasets' data to one file."""

    def __init__(self, file: FileWriter, encoder: ChunkEncoder, total_bytes: int) -> None:
        self._file = file
        self._encoder = encoder
        self._total = total_bytes
        self._done = self._reported = 0
        self._alike: dict[tuple[Any, ...], list[tuple[Array, Stored]]] = {}

    def add(self, dataset: Dataset) -> Stored:
        """Store an array, unless it is already there."""
        array, dtype = dataset.array, _stored_dtype(dataset.array.dtype)
        alike = self._alike.setdefault((dataset.role, array.shape, dtype, *dataset.attrs.items()), [])
        if alike and (same := self._find(array, alike)):
            return same
        digest = xxhash.xxh3_64()
        nbytes = dataset.nbytes
        too_small = nbytes < (_SMALL_VECTOR if len(array.shape) < 2 else 1) or not array.shape
        if self._encoder.compression == "none" or too_small:
            storage = messages.contiguous_dataset(array.shape, dtype, self._file.align(), nbytes)
            for data in byte_blocks(array):
                digest.update(data.data)
                self._file.append(data)
                self._advance(len(data))
        else:
            chunk = block_shape(array.shape, dtype.itemsize, CHUNK_BYTES)
            chunks = self._append_chunks(host_blocks(array, chunk), chunk, digest)
            storage = self._chunked(array.shape, dtype, chunk, chunks)
        stored = Stored(Node(dataset.attrs, storage), digest.hexdigest())
        alike.append((array, stored))
        return stored

    @staticmethod
    def _find(array: Array, alike: list[tuple[Array, Stored]]) -> Stored | None:
        """Values decide, so that the file does not depend on which arrays a device happened to share."""
        for other, stored in alike:
            if other is array:
                return stored
        wanted = checksum(array)
        return next((stored for _, stored in alike if stored.checksum == wanted), None)

    def add_rows(
        self, datasets: Mapping[str, Dataset], slabs: Iterable[Mapping[str, Array]]
    ) -> dict[str, Stored]:
        """Store datasets of one unknown length. Those given have no rows; `slabs` supplies them."""
        self._total = 0
        models = {name: dataset.array for name, dataset in datasets.items()}
        widest = max(prod(model.shape[1:]) * model.dtype.itemsize for model in models.values())
        step = max(CHUNK_BYTES // max(widest, 1), 1)
        digests = {name: xxhash.xxh3_64() for name in datasets}
        chunks: dict[str, list[Chunk]] = {name: [] for name in datasets}
        runs = _equal_runs(slabs, models, step)
        rows, first = next(runs)
        if rows < step:
            return {name: self.add(Dataset(first[name], d.role, d.attrs)) for name, d in datasets.items()}

        def parts() -> Iterator[tuple[tuple[str, Shape], _HostArray, Shape]]:
            nonlocal rows
            rows, count, run = 0, step, first
            while count:
                for name, part in run.items():
                    if part.size:
                        self._account(part, digests[name])
                        yield (name, (rows,) + (0,) * (part.ndim - 1)), part, (step, *part.shape[1:])
                rows += count
                count, run = next(runs, (0, {}))

        for (name, corner), data in self._encoder.encode(parts()):
            chunks[name].append(Chunk(corner, len(data), self._file.append(data)))
        stored = {}
        for name, model in models.items():
            shape, dtype = (rows, *model.shape[1:]), _stored_dtype(model.dtype)
            storage = self._chunked(shape, dtype, (step, *shape[1:]), chunks[name])
            stored[name] = Stored(Node(datasets[name].attrs, storage), digests[name].hexdigest())
        return stored

    def _append_chunks(
        self, blocks: Iterable[tuple[Shape, _HostArray]], chunk: Shape, digest: xxhash.xxh3_64
    ) -> list[Chunk]:
        def parts() -> Iterator[tuple[Shape, _HostArray, Shape]]:
            for corner, part in blocks:
                self._account(part, digest)
                yield corner, part, chunk

        encoded = self._encoder.encode(parts())
        return [Chunk(corner, len(data), self._file.append(data)) for corner, data in encoded]

    def _chunked(self, shape: Shape, dtype: np.dtype[Any], chunk: Shape, chunks: list[Chunk]) -> list[bytes]:
        if not chunks:
            return messages.contiguous_dataset(shape, dtype, 0, 0)
        index = self._file.append_index(chunks, chunk, dtype.itemsize)
        return messages.chunked_dataset(shape, dtype, chunk, index, self._encoder.filters(dtype.itemsize))

    def _account(self, part: _HostArray, digest: xxhash.xxh3_64) -> None:
        digest.update(as_bytes(part).data)
        self._advance(part.nbytes)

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
