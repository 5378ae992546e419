"""`.npy`, `.npz` and raw float32 `.bin` files. Nothing is ever unpickled."""

from collections.abc import Callable
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np

from voxtool.core.dtypes import native
from voxtool.core.errors import DataError, FileError
from voxtool.core.geometry import Shape
from voxtool.core.limits import format_bytes, format_shape
from voxtool.core.progress import report
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.files import damaged, truncated
from voxtool.inputs.tree import Box, Node, listing

_STEP_BYTES = 16 << 20


def read_values(stream: IO[bytes], shape: Shape, dtype: np.dtype, task: str | None = "Reading") -> np.ndarray:
    """The next array in a stream."""
    nbytes = prod(shape) * dtype.itemsize
    check_host_memory(nbytes if dtype.isnative else 2 * nbytes, f"Reading {format_shape(shape)} values")
    buffer = np.empty(nbytes, np.uint8)
    for start in range(0, nbytes, _STEP_BYTES):
        part = buffer[start : start + _STEP_BYTES]
        if stream.readinto(part.data) < len(part):  # type: ignore[attr-defined]
            raise truncated(f"it ends inside an array of {format_shape(shape)} values")
        if task and nbytes > _STEP_BYTES:
            report(task, start + len(part), nbytes)
    return native(np.ndarray(shape, dtype, buffer))


class Stored(Node):
    """An array whose bytes lie one after another, from where `stream` stands now."""

    def __init__(
        self,
        name: str,
        parent: Node | None,
        stream: IO[bytes],
        shape: Shape,
        dtype: Any,
        fortran: bool = False,
    ) -> None:
        self._stream, self._start, self._fortran = stream, stream.tell(), fortran
        self._shape = shape
        super().__init__(name, parent, shape, dtype)

    def read(self) -> np.ndarray:
        self._stream.seek(self._start)
        if self._fortran:
            return read_values(self._stream, self._shape[::-1], self.dtype).T
        return read_values(self._stream, self._shape, self.dtype)

    def open_boxes(self) -> Callable[[Box], np.ndarray]:
        if not self._fortran or not prod(self._shape):
            return self._read_run
        if self.parent:  # a member of an archive cannot be mapped
            return super().open_boxes()
        self.chunks = self._shape  # any slab touches the whole file, so slabs should be few
        return self._read_mapped

    def _read_run(self, box: Box) -> np.ndarray:
        first = 0
        for part, size in zip(box, self._shape, strict=True):
            first = first * size + part.start
        self._stream.seek(self._start + first * self.dtype.itemsize)
        return read_values(self._stream, tuple(part.stop - part.start for part in box), self.dtype, None)

    def _read_mapped(self, box: Box) -> np.ndarray:
        mapped = np.memmap(self._stream, self.dtype, "r", self._start, self._shape, "F")
        return native(np.array(mapped[box], order="C"))


def read_npy(stream: IO[bytes], size: int, name: str = "", parent: Node | None = None) -> Node:
    """The array in a `.npy` stream of `size` bytes."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
    try:
        shape, fortran, dtype = read_header(stream)
    except ValueError as error:
        if str(error).startswith("EOF"):
            raise truncated("it ends inside its header") from None
        raise
    if dtype.hasobject:
        node = Node(name, parent)
        node.fault = (
            f"{node.label} holds pickled Python objects, which could run code if loaded.\n"
            "Save the numbers as a plain array."
        )
        return node
    if min(shape, default=0) < 0 or max(shape, default=0) >= 2**56 or dtype.subdtype:
        raise damaged(f"it declares an array of {format_shape(shape)} {dtype}")
    if (end := stream.tell() + prod(shape) * dtype.itemsize) > size:
        raise truncated(f"{format_shape(shape)} values need {format_bytes(end)}, but it has {size:,} bytes")
    return Stored(name, parent, stream, tuple(map(int, shape)), dtype, fortran)


class _Archive(Node):
    def attribute(self, name: str) -> Any:
        """An archive has no attributes, so people store the grid as a small array."""
        node = self.find(name)
        is_small = node and node.is_numeric and prod(node.shape or ()) <= 16
        return node.read().tolist() if node and is_small else None


def read_npz(stream: IO[bytes], stack: ExitStack) -> Node:
    """The arrays in a `.npz` archive."""
    stream.seek(max(stream.seek(0, 2) - (1 << 17), 0))
    if b"PK\x05\x06" not in stream.read():
        raise truncated("the archive's closing directory is missing")
    archive = stack.enter_context(ZipFile(stream))
    root = _Archive()
    for item in archive.infolist():
        if item.filename.endswith(".npy"):
            member = stack.enter_context(archive.open(item))
            root.adopt(read_npy(member, item.file_size, item.filename[:-4].lstrip("/"), root))
    if not root.names():
        raise FileError(
            f"This zip archive has no NumPy arrays, only {listing(archive.namelist())}.\n"
            "Unpack it, or export the data as CSV, .npy or HDF5."
        )
    return root


def read_bin(stream: IO[bytes], path: Path, width: int | None) -> Node:
    """Rows of little-endian float32 with no header, as KITTI and nuScenes store them."""
    width = width or (5 if path.name.lower().endswith(".pcd.bin") else 4)
    size = path.stat().st_size
    if size % (4 * width):
        fitting = [other for other in range(3, 10) if not size % (4 * other)]
        remedy = f"Give --width: {listing(fitting)} would fit." if fitting else "It may be truncated."
        raise DataError(f"Its {size:,} bytes are not whole rows of {width} float32 values.\n{remedy}")
    node = Stored("", None, stream, (size // (4 * width), width), "<f4")
    node.by_column, node.note = False, f"float32 rows of width {width}"
    return node
