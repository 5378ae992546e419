"""`.npy`, `.npz` and raw float32 `.bin` files. Nothing is ever unpickled."""

from collections.abc import Callable
from math import prod
from typing import IO, Any
from zipfile import ZipFile

import numpy as np

from voxtool.core.dtypes import native
from voxtool.core.errors import DataError, FileError
from voxtool.core.geometry import Shape
from voxtool.core.limits import format_bytes, format_shape
from voxtool.core.progress import report
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.files import damaged, parsing, size_of, truncated
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Box, Entry, listing, unreadable

_STEP_BYTES = 16 << 20


@parsing()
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


class RawArray(Entry):
    """An array whose bytes lie one after another, from where `stream` stands now."""

    shape: Shape

    def __init__(self, stream: IO[bytes], fortran: bool, *entry: Any) -> None:
        self._stream, self._start, self._fortran = stream, stream.tell(), fortran
        super().__init__(*entry)

    @parsing()
    def read(self) -> np.ndarray:
        self._stream.seek(self._start)
        if self._fortran:
            return read_values(self._stream, self.shape[::-1], self.dtype).T
        return read_values(self._stream, self.shape, self.dtype)

    def open_boxes(self) -> Callable[[Box], np.ndarray]:
        if not self._fortran or not prod(self.shape):
            return self._read_run
        if self.parent:  # a member of an archive cannot be mapped
            return super().open_boxes()
        self.chunks = self.shape  # any slab touches the whole file, so slabs should be few
        return self._read_mapped

    @parsing()
    def _read_run(self, box: Box) -> np.ndarray:
        first = 0
        for part, size in zip(box, self.shape, strict=True):
            first = first * size + part.start
        self._stream.seek(self._start + first * self.dtype.itemsize)
        return read_values(self._stream, tuple(part.stop - part.start for part in box), self.dtype, None)

    def _read_mapped(self, box: Box) -> np.ndarray:
        mapped = np.memmap(self._stream, self.dtype, "r", self._start, self.shape, "F")
        return native(np.array(mapped[box], order="C"))


@parsing()
def _npy_entry(stream: IO[bytes], size: int, name: str = "", parent: Entry | None = None) -> Entry:
    """The array in a `.npy` stream of `size` bytes."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
    try:
        shape, fortran, dtype = read_header(stream)
    except ValueError:
        if stream.tell() < size:
            raise
        raise truncated("it ends inside its header") from None
    if dtype.hasobject:
        why = "holds pickled Python objects, which could run code if loaded"
        return unreadable(name, parent, why, "Save the numbers as a plain array.")
    if min(shape, default=0) < 0 or max(shape, default=0) >= 2**56 or dtype.subdtype:
        raise damaged(f"it declares an array of {format_shape(shape)} {dtype}")
    if (end := stream.tell() + prod(shape) * dtype.itemsize) > size:
        raise truncated(f"{format_shape(shape)} values need {format_bytes(end)}, but it has {size:,} bytes")
    return RawArray(stream, fortran, name, parent, tuple(map(int, shape)), dtype)


def read_npy(stream: IO[bytes], _options: ReadOptions) -> Entry:
    """The array in a `.npy` file."""
    return _npy_entry(stream, size_of(stream))


class _Archive(Entry):
    def attribute(self, name: str) -> Any:
        """An archive has no attributes, so people store the grid as a small array."""
        entry = self.find(name)
        is_small = entry and entry.is_numeric and prod(entry.shape or ()) <= 16
        return entry.read().tolist() if entry and is_small else None


@parsing()
def read_npz(stream: IO[bytes], _options: ReadOptions) -> Entry:
    """The arrays in a `.npz` archive."""
    stream.seek(max(size_of(stream) - (1 << 17), 0))
    if b"PK\x05\x06" not in stream.read():
        raise truncated("the archive's closing directory is missing")
    archive, root = ZipFile(stream), _Archive()
    for item in archive.infolist():
        if item.filename.endswith(".npy"):
            root.adopt(_npy_entry(archive.open(item), item.file_size, item.filename[:-4].lstrip("/"), root))
    if not root.names():
        cause = f"This zip archive has no NumPy arrays, only {listing(archive.namelist())}."
        raise FileError(cause, "Unpack it, or export the data as CSV, .npy or HDF5.")
    return root


def read_bin(stream: IO[bytes], options: ReadOptions) -> Entry:
    """Rows of little-endian float32 with no header, as KITTI and nuScenes store them."""
    width, size = options.width or (5 if stream.name.lower().endswith(".pcd.bin") else 4), size_of(stream)
    if size % (4 * width):
        cause = f"Its {size:,} bytes are not whole rows of {width} float32 values."
        if fitting := [other for other in range(3, 10) if not size % (4 * other)]:
            raise DataError(cause, lambda option: f"Give {option('width')}: {listing(fitting)} would fit.")
        raise DataError(cause, "It may be truncated.")
    entry = RawArray(stream, False, "", None, (size // (4 * width), width), "<f4")
    entry.by_column, entry.note = False, f"float32 rows of width {width}"
    return entry
