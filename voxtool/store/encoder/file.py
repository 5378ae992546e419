"""Places data and metadata in a new HDF5 file."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from struct import Struct, pack
from typing import Any, NamedTuple

import numpy as np

from voxtool.core.errors import DataError, LimitError
from voxtool.core.geometry import Shape
from voxtool.store.encoder import messages
from voxtool.store.encoder.messages import UNDEFINED
from voxtool.store.safe import Temporary

SUPERBLOCK = Struct("<8s5xBBxHH4xQQQQ8xQ24x")
_ALIGNMENT = 64
_NODE_ENTRIES = 64
"""Children of a B-tree node. Superblock 0 fixes this, and readers expect room for all of them."""
_SMALLEST_HEAP = 4096
_MOST_BUFFERS = 512
HEAP_OBJECT = Struct("<H6xQ")
HEAP_REFERENCE = Struct("<IQI")


@dataclass(eq=False)
class ObjectHeader:
    """A dataset, or without `storage` a group. A node that is a member twice is stored once."""

    attrs: Mapping[str, Any]
    """Text, numbers, or flat sequences of either."""
    storage: Sequence[bytes] = messages.GROUP
    members: Mapping[str, "ObjectHeader"] = field(default_factory=dict)


class Chunk(NamedTuple):
    """Where a chunk lies in its dataset and in the file."""

    corner: Shape
    nbytes: int
    address: int


class FileWriter:
    """Append data, then `finish` with the tree of nodes that describes it."""

    def __init__(self, out: Temporary) -> None:
        self._out = out
        self._pending: list[Any] = []
        self.size = 0
        self.append(bytes(SUPERBLOCK.size))

    def append(self, data: Any) -> int:
        """Add bytes or a flat uint8 array, which must not change until `flush`. Returns its address."""
        self._pending.append(data)
        self.size += len(data)
        if len(self._pending) >= _MOST_BUFFERS:
            self.flush()
        return self.size - len(data)

    def align(self) -> int:
        """Move to an address at which a reader can map an array, and return it."""
        self.append(bytes(-self.size % _ALIGNMENT))
        return self.size

    def flush(self) -> None:
        """Write what was appended, in one system call."""
        self._out.write(*self._pending)
        self._pending.clear()

    def append_index(self, chunks: Sequence[Chunk], chunk: Shape, itemsize: int) -> int:
        """Add the B-tree of a dataset's chunks, given in row-major order. Returns its root's address."""
        key = Struct(f"<I4x{len(chunk) + 1}Q")
        node_size = 24 + _NODE_ENTRIES * (key.size + 8) + key.size
        end = key.pack(0, *map(sum, zip(chunks[-1].corner, chunk, strict=True)), itemsize)
        entries = [(key.pack(nbytes, *corner, 0), address) for corner, nbytes, address in chunks]
        level = 0
        while level == 0 or len(entries) > 1:
            parents = []
            for first in range(0, len(entries), _NODE_ENTRIES):
                after = first + _NODE_ENTRIES
                children, is_last = entries[first:after], after >= len(entries)
                left = self.size - node_size if first else UNDEFINED
                right = UNDEFINED if is_last else self.size + node_size
                node = pack("<4sBBHQQ", b"TREE", 1, level, len(children), left, right)
                node += b"".join(low + pack("<Q", address) for low, address in children)
                node += end if is_last else entries[after][0]
                parents.append((children[0][0], self.append(node.ljust(node_size, b"\0"))))
            entries, level = parents, level + 1
        return entries[0][1]

    def finish(self, root: ObjectHeader) -> None:
        """Add the metadata. The superblock goes last, so an unfinished file is not HDF5 at all."""
        links: Counter[ObjectHeader] = Counter()
        nodes = _members_first(root, links)
        heap = _Heap(self.align())
        attributes = [[heap.attribute(*item) for item in node.attrs.items()] for node in nodes]
        metadata = bytearray(heap.encode())
        addresses: dict[ObjectHeader, int] = {}
        for node, own in zip(nodes, attributes, strict=True):
            addresses[node] = heap.address + len(metadata)
            members = [messages.link(name, addresses[member]) for name, member in node.members.items()]
            metadata += messages.object_header([*node.storage, *members, *own], links[node])
        self.append(metadata)
        self.flush()
        self._out.write_at(0, superblock(self.size, addresses[root]))


def superblock(size: int, root: int) -> bytes:
    """The start of a file of `size` bytes, whose root group's header is at `root`."""
    # Field sizes, default B-tree ranks, base address, free space, end of file, driver, root group.
    return SUPERBLOCK.pack(b"\x89HDF\r\n\x1a\n", 8, 8, 4, 16, 0, UNDEFINED, size, UNDEFINED, root)


def _members_first(node: ObjectHeader, links: Counter[ObjectHeader]) -> list[ObjectHeader]:
    """The nodes under and including `node` that `links` has not yet counted."""
    links[node] = links.get(node, 0) + 1
    if links[node] > 1:
        return []
    return [*(below for member in node.members.values() for below in _members_first(member, links)), node]


class _Heap:
    """The global heap, which holds every attribute's strings. h5py reads only these as `str`."""

    def __init__(self, address: int) -> None:
        self.address = address
        self._objects: list[bytes] = []

    def attribute(self, name: str, value: Any) -> bytes:
        """An attribute's message."""
        if isinstance(value, str):
            return messages.text_attribute(name, (), self._add(value))
        if type(value) is int or (type(value) is tuple and all(type(item) is int for item in value)):
            return _whole_numbers(name, value)
        items = np.asarray(value, object)
        if items.size and all(isinstance(item, str) for item in items.flat):
            return messages.text_attribute(name, items.shape, b"".join(map(self._add, items.flat)))
        return _numbers(name, np.asarray(value) if all(map(np.isscalar, items.flat)) else items)

    def _add(self, text: str) -> bytes:
        # Equal strings are not shared: libhdf5 frees a string when its attribute is modified.
        data, number = messages.encode_text(text), len(self._objects) + 1
        if number >= 2**16:
            raise LimitError("The result's attributes hold more than 65,535 strings.", "Store fewer.")
        self._objects.append(HEAP_OBJECT.pack(number, len(data)) + messages.padded(data))
        return HEAP_REFERENCE.pack(len(data), self.address, number)

    def encode(self) -> bytes:
        """The heap's one collection. Object 0 is its free space."""
        body = b"".join(self._objects)
        free = max(_SMALLEST_HEAP - 16 - len(body), HEAP_OBJECT.size)
        head = pack("<4sB3xQ", b"GCOL", 1, 16 + len(body) + free)
        # Not zeros: libhdf5 loops for ever on them if a damaged length leads it here.
        return head + body + HEAP_OBJECT.pack(0, free).ljust(free, b"\xff")


@lru_cache(maxsize=1024)
def _whole_numbers(name: str, value: int | Shape) -> bytes:
    """Most attributes are geometry, which repeats from file to file."""
    return _numbers(name, np.asarray(value))


def _numbers(name: str, array: np.ndarray[Any, Any]) -> bytes:
    """Numbers are widened to 64 bits, so that their Python type leaves no trace in the file."""
    kind = array.dtype.kind if array.size else "i"
    if kind == "u" and array.max() < 2**63:
        kind = "i"
    if kind not in "biuf":
        raise DataError(
            f"The attribute {name!r} cannot be stored: {array.tolist()!r}.",
            "Use text, 64-bit numbers, or a flat sequence of either.",
        )
    return messages.number_attribute(name, array if kind == "b" else array.astype(f"<{kind}8"))
