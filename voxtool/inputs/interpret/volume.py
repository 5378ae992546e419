"""Dense arrays, read in row-major slabs so that they may be larger than memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import prod

import numpy as np
import xxhash

from voxtool.core.errors import LimitError
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_CELLS, format_shape
from voxtool.core.progress import report
from voxtool.inputs.address import Address, AddressLike
from voxtool.inputs.formats import find_entry, open_root
from voxtool.inputs.formats.files import reading
from voxtool.inputs.interpret.arrays import value_type
from voxtool.inputs.interpret.choose import choose_array
from voxtool.inputs.options import NO_OPTIONS, ReadOptions
from voxtool.inputs.tree import Box, Entry

SLAB_CELLS = 1 << 22
_BLOCK_BYTES = 256 << 20
"""The most that is read at once to avoid decompressing a chunk twice."""


def _boxes(shape: Shape, most: int, chunks: Shape, written: np.ndarray | None = None) -> Iterator[Box]:
    """Cover `shape`, in row-major order, with runs of at most `most` cells that end where chunks do.

    With `written`, the corners of the chunks that hold anything, runs that meet none are left out.
    """
    if not shape:
        yield ()
        return
    size, chunk, plane = shape[0], chunks[0], prod(shape[1:])
    fits = max(most // plane, 1)
    band = fits // chunk * chunk or chunk
    starts = range(0, size, band) if written is None else np.unique(written[:, 0] // band * band).tolist()
    for start in starts:
        stop = min(start + band, size)
        if plane <= most:
            for first in range(start, stop, fits):
                yield (slice(first, min(first + fits, stop)), *(slice(0, n) for n in shape[1:]))
            continue
        inner = None if written is None else written[written[:, 0] == start, 1:]
        for index in range(start, stop):
            for box in _boxes(shape[1:], most, chunks[1:], inner):
                yield (slice(index, index + 1), *box)


def _block_cells(shape: Shape, chunks: Shape, itemsize: int, slab_cells: int) -> int:
    """Enough to hold the shortest row-major run of whole chunks, within reason."""
    axis = next((axis for axis, chunk in enumerate(chunks) if min(chunk, shape[axis]) > 1), None)
    run = 1 if axis is None else min(chunks[axis], shape[axis]) * prod(shape[axis + 1 :])
    return max(min(run, _BLOCK_BYTES // itemsize), slab_cells)


class Volume:
    """The array `start`, else the only numeric one below it."""

    def __init__(self, start: Entry) -> None:
        if (entry := choose_array(start, (), "the volume")).fault:
            raise entry.fault
        self.address, self.source, self.dtype = entry.address, entry.source, value_type(entry)
        self.shape: Shape = entry.shape or ()
        cells = f"{format_shape(self.shape) or 1} cells of {self.dtype.name}"
        self.description = f"{entry.path}: " * bool(entry.parent) + cells
        if prod(self.shape) > MAX_CELLS:
            raise LimitError(f"{entry} has {prod(self.shape):,} cells; the limit is 2**63 - 1.", "Split it.")
        entry.missing = 0  # A cell with no value is an empty one.
        self._entry, self._read = entry, entry.open_boxes()
        self._checksum: str | None = None

    def slabs(self, max_cells: int = SLAB_CELLS) -> Iterator[tuple[Shape, np.ndarray]]:
        """Each slab's corner and cells, in row-major order. Slabs known to be all zero may be left out."""
        digest = xxhash.xxh3_64(f"{self.dtype.name}{self.shape}".encode())
        total, done = prod(self.shape), 0
        with reading(self.address.file):
            for corner, cells in self._cut(max_cells) if total else ():
                position = sum(at * prod(self.shape[axis + 1 :]) for axis, at in enumerate(corner))
                if position != done:
                    digest.update(str(position).encode())
                digest.update(cells.reshape(-1).view(np.uint8).data)
                yield corner, cells
                done = position + cells.size
                report("Scanning", done, total)
        self._checksum = digest.hexdigest()

    def _cut(self, max_cells: int) -> Iterator[tuple[Shape, np.ndarray]]:
        ones = (1,) * len(self.shape)
        chunks, written = self._entry.chunks or ones, self._entry.written_chunks()
        most = max_cells
        if written is None:
            most = _block_cells(self.shape, chunks, self.dtype.itemsize, max_cells)
        for box in _boxes(self.shape, most, chunks, written):
            block = np.asarray(self._read(box), order="C")
            block = block.view(self.dtype) if block.dtype.kind in "iu" else block
            for part in _boxes(block.shape, max_cells, ones):
                corner = tuple(outer.start + inner.start for outer, inner in zip(box, part, strict=True))
                # A view, held by the caller, would keep this block alive beside the next.
                yield corner, block[part].copy() if block.size > max_cells else block
            del block

    def checksum(self) -> str:
        """The checksum of the cells. It takes a pass over them, unless `slabs` has made one."""
        if self._checksum is None:
            for _ in self.slabs():
                pass
        return str(self._checksum)


@contextmanager
def open_volume(address: AddressLike, options: ReadOptions = NO_OPTIONS) -> Iterator[Volume]:
    """A file's volume. Errors inside keep their own place, since results are written meanwhile."""
    address = Address.parse(address)
    with ExitStack() as stack:
        with reading(address.file):
            volume = Volume(find_entry(open_root(address.file, options, stack), address.path))
        yield volume
