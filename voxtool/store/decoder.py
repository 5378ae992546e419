"""Reads a file that is exactly as `store/encoder` wrote it, without libhdf5.

libhdf5 takes longer over a network's attributes, and over unshuffling its chunks, than it takes to build
the network. This knows only the encoder's structures, and raises on any other, which libhdf5 must then read.
It gives no verdict on damage either: the caller compares everything that it reads with its checksum.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from math import prod
from pathlib import Path
from struct import Struct, unpack_from
from typing import Any

import numpy as np

from voxtool.core.geometry import Shape
from voxtool.core.progress import report
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.hdf5 import read_attribute
from voxtool.remote.paths import local_copy
from voxtool.store.blocks import BLOCK_BYTES, as_bytes, block_indices
from voxtool.store.compression import FILTER_IDS, decode_chunk, filters_of
from voxtool.store.encoder import file as encoded, messages
from voxtool.store.schema import SMALL

_HEADER, _MESSAGE, _TREE_NODE = Struct("<BxHII4x"), Struct("<HH4x"), Struct("<4sBBH16x")
_SLAB_BYTES = 64 << 20
_DTYPES = {messages.datatype(np.dtype(code)): np.dtype(code) for code in "?bhilBHILefdFD"}


class OtherStructureError(Exception):
    """The file has something that the encoder does not write."""


def _expect(condition: object) -> None:
    if not condition:
        raise OtherStructureError


class File:
    """An open file. Its nodes are decoded when they are first asked for."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._size = descriptor, os.fstat(descriptor).st_size
        self._nodes: dict[int, Node] = {}
        self._heaps: dict[int, list[bytes]] = {}
        self._spare = np.empty(0, np.uint8)
        superblock = self.read(0, encoded.SUPERBLOCK.size)
        self._root = encoded.SUPERBLOCK.unpack(superblock)[-1]
        _expect(superblock == encoded.superblock(self._size, self._root))

    @property
    def root(self) -> Any:
        """The root group."""
        return self.node(self._root, "/")

    def read(self, address: int, count: int) -> bytes:
        """Some of its bytes."""
        _expect(address + count <= self._size)
        return os.pread(self.descriptor, count, address)

    def allocate(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """An array for values that are stored plain, in one block of memory with the others.

        NumPy asks for huge pages for a large block. Faulting in small ones costs more than filling them.
        """
        nbytes = prod(shape) * dtype.itemsize
        if nbytes > len(self._spare):
            self._spare = np.empty(max(nbytes, min(self._size, _SLAB_BYTES)), np.uint8)
        array, self._spare = np.ndarray(shape, dtype, self._spare), self._spare[nbytes + -nbytes % 64 :]
        return array

    def node(self, address: int, name: str) -> "Node":
        """The group or dataset at `address`. It keeps the first name by which it was reached."""
        if address not in self._nodes:
            version, _, _, size = _HEADER.unpack(self.read(address, _HEADER.size))
            _expect(version == 1)
            found = list(_messages(self.read(address + _HEADER.size, size)))
            kind = Group if found[0][1] == messages.GROUP[0] else Dataset
            self._nodes[address] = kind(self, address, name, found)
        return self._nodes[address]

    def text(self, length: int, heap: int, number: int) -> str:
        """The string that a reference into a global heap stands for."""
        if heap not in self._heaps:
            signature, size = unpack_from("<4s4xQ", self.read(heap, 16))
            _expect(signature == b"GCOL")
            self._heaps[heap] = list(_heap_objects(self.read(heap + 16, size - 16)))
        _expect(number and len(data := self._heaps[heap][number - 1]) == length)
        return data.decode("utf-8", "surrogateescape")


@contextmanager
def opened(path: Path) -> Iterator[File]:
    """The file at `path`."""
    _expect(path.is_file())
    descriptor = os.open(local_copy(path), os.O_RDONLY)
    try:
        yield File(descriptor)
    finally:
        os.close(descriptor)


def _messages(body: bytes) -> Iterator[tuple[int, bytes]]:
    """Each message's type, and all its bytes."""
    at = 0
    while at < len(body):
        kind, size = _MESSAGE.unpack_from(body, at)
        yield kind, body[at : (at := at + _MESSAGE.size + size)]


def _heap_objects(heap: bytes) -> Iterator[bytes]:
    at, count = 0, 0
    while (head := encoded.HEAP_OBJECT.unpack_from(heap, at))[0]:  # Object 0 is the free space.
        _expect(head[0] == (count := count + 1))
        at += encoded.HEAP_OBJECT.size
        yield heap[at : at + head[1]]
        at += head[1] + -head[1] % 8


def _shape(dataspace: bytes) -> Shape:
    return unpack_from(f"<{dataspace[1]}Q", dataspace, 8)


@lru_cache(maxsize=256)
def _dtype(datatype: bytes) -> np.dtype:
    """Any unknown type is taken for text. Callers encode the message again, and so notice."""
    known = (dtype for start, dtype in _DTYPES.items() if datatype.startswith(start))
    return next(known, None) or np.dtype(f"S{unpack_from('<I', datatype, 4)[0]}")


@lru_cache(maxsize=1024)
def _attribute(message: bytes) -> tuple[str, np.ndarray | None, Shape, bytes]:
    """Its name, its numbers or None for text, its shape, and any references to text. Most of them repeat."""
    at, parts = _MESSAGE.size + 8, []
    for size in unpack_from("<2xHHH", message, _MESSAGE.size):
        parts.append(message[at : at + size])
        at += size + -size % 8
    name, shape = parts[0][:-1].decode(), _shape(parts[2])
    if parts[1] == messages.TEXT_TYPE:
        _expect(message == messages.text_attribute(name, shape, message[at:]))
        return name, None, shape, message[at:]
    numbers = np.frombuffer(message, _dtype(parts[1]), prod(shape), at).reshape(shape)
    _expect(numbers.dtype.kind != "S" and message == messages.number_attribute(name, numbers))
    return name, numbers, shape, b""


class Node:
    """A group or a dataset, with what `ResultReader` uses of h5py's."""

    def __init__(self, file: File, address: int, name: str, found: list[tuple[int, bytes]]) -> None:
        self.file, self.id, self.name = file, address, name
        attributes = (self._named_value(message) for kind, message in found if kind == messages.ATTRIBUTE)
        self.attrs = dict(sorted(attributes))  # libhdf5 lists them by name too.
        self._take([message for kind, message in found if kind != messages.ATTRIBUTE])

    def _named_value(self, message: bytes) -> tuple[str, Any]:
        name, numbers, shape, references = _attribute(message)
        if numbers is not None:
            return name, numbers.tolist()
        texts = [self.file.text(*reference) for reference in encoded.HEAP_REFERENCE.iter_unpack(references)]
        return name, np.array(texts, object).reshape(shape).tolist() if shape else texts[0]

    def _take(self, found: list[bytes]) -> None:
        """Decode the messages that are not attributes."""
        raise NotImplementedError


@read_attribute.register
def _read_attribute(holder: Node, name: str) -> Any:
    return holder.attrs.get(name)


class Group(Node):
    """A group."""

    def _take(self, found: list[bytes]) -> None:
        _expect(tuple(found[:2]) == messages.GROUP)
        self._links = {}
        for message in found[2:]:
            (length,) = unpack_from("<3xI", message, _MESSAGE.size)
            name, address = unpack_from(f"<7x{length}sQ", message, _MESSAGE.size)
            self._links[name.decode()] = address
            _expect(message == messages.link(name.decode(), address))

    def get(self, path: str) -> Node | None:
        """What lies at a path below it."""
        name, _, rest = path.lstrip("/").partition("/")
        if name in ("", "."):
            return self
        if name not in self._links:
            return None
        node = self.file.node(self._links[name], f"{self.name.rstrip('/')}/{name}")
        return node if not rest else node.get(rest) if isinstance(node, Group) else None


class Dataset(Node):
    """A dataset."""

    def _take(self, found: list[bytes]) -> None:
        dataspace, datatype, *_, layout = (message[_MESSAGE.size :] for message in found)
        self.shape, self.dtype = _shape(dataspace), _dtype(datatype)
        self.size = prod(self.shape)
        self.chunks: Shape | None = None
        if layout[1] == 1:
            (self.address,) = unpack_from("<2xQ", layout)
            nbytes = self.size * self.dtype.itemsize
            _expect(found == messages.contiguous_dataset(self.shape, self.dtype, self.address, nbytes))
            return
        self.address, *chunks = unpack_from(f"<3xQ{len(self.shape)}I", layout)
        self.chunks = tuple(chunks)
        for self._compression in FILTER_IDS:
            filters = filters_of(self._compression, self.dtype.itemsize)
            if found == messages.chunked_dataset(self.shape, self.dtype, self.chunks, self.address, filters):
                return
        raise OtherStructureError

    def read(self) -> np.ndarray:
        """All its values."""
        check_host_memory(self.size * self.dtype.itemsize, f"Reading {self.name}")
        # A network's layers are used and dropped together, whereas its labels, say, may be kept.
        is_of_layer = self.chunks is None and self.name.startswith("/layers/") and self.size > SMALL
        array = (self.file.allocate if is_of_layer else np.empty)(self.shape, self.dtype)
        if self.chunks is None:
            data = as_bytes(array).data
            for at in range(0, len(data), BLOCK_BYTES):
                part = data[at : at + BLOCK_BYTES]
                _expect(os.preadv(self.file.descriptor, [part], self.address + at) == len(part))
                _report(at + len(part), len(data))
            return array
        for done, index in enumerate(block_indices(self.shape, self.chunks), 1):
            address, nbytes = self._places[tuple(axis.start for axis in index)]
            decode_chunk(self.file.read(address, nbytes), self._compression, self.chunks, array[index])
            _report(array.nbytes * done // len(self._places), array.nbytes)
        return array

    @cached_property
    def _places(self) -> dict[Shape, tuple[int, int]]:
        """Each chunk's address and size, by its corner."""
        entry, places = Struct(f"<II{len(self.shape) + 2}Q"), {}
        nodes = [(self.address, None)]
        while nodes:
            address, expected_level = nodes.pop()
            signature, kind, level, count = _TREE_NODE.unpack(self.file.read(address, _TREE_NODE.size))
            _expect((signature, kind) == (b"TREE", 1) and expected_level in (None, level))
            entries = entry.iter_unpack(self.file.read(address + _TREE_NODE.size, count * entry.size))
            for nbytes, skipped_filters, *corner, _, child in entries:
                _expect(not skipped_filters and (level or tuple(corner) not in places))
                if level:
                    nodes.append((child, level - 1))
                else:
                    places[tuple(corner)] = child, nbytes
        return places


def _report(done: int, total: int) -> None:
    if total > BLOCK_BYTES:
        report("Reading", done, total)
