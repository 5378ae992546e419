"""`.npy` and `.npz` files, and folders of `.npy` files. Nothing is ever unpickled."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import repeat
from math import prod
from pathlib import Path
from typing import IO, Any
from zipfile import ZipExtFile, ZipFile

import numpy as np

from voxtool.core.dtypes import native
from voxtool.core.errors import FileError
from voxtool.core.geometry import Shape
from voxtool.core.limits import format_bytes, format_shape
from voxtool.core.progress import report
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.counts import is_padding, refuse_unexplained, settle_count
from voxtool.inputs.formats.files import damaged, parsing, size_of, truncated
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Box, Entry, listing, unreadable
from voxtool.remote.paths import holds_file

NPY_START = b"\x93NUMPY"
_STEP_BYTES = 16 << 20
_MAX_HEADER_BYTES = 1 << 17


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

    def read_part(self, part: slice) -> np.ndarray:
        if isinstance(self._stream, ZipExtFile):  # going back in an archive starts it again
            return super().read_part(part)
        if self._fortran:
            is_large = self.rank == 2 and self.root.in_pieces
            return self._read_lines(self.shape[::-1], part).T if is_large else super().read_part(part)
        rows = range(self.shape[0])[part]
        return self._read_run(
            (slice(rows.start, rows.start + len(rows)), *map(slice, repeat(0), self.shape[1:]))
        )

    def read_across(self, part: slice) -> np.ndarray:
        if isinstance(self._stream, ZipExtFile):
            return super().read_across(part)
        if not self._fortran:
            return self._read_lines(self.shape, part)
        lines = range(self.shape[1])[part]
        return self._read_at(lines.start * self.shape[0], (len(lines), self.shape[0])).T

    def _read_lines(self, stored: Shape, part: slice) -> np.ndarray:
        """The same part of each line of a matrix that is `stored` a line after a line."""
        span = range(stored[1])[part]
        values = np.empty((stored[0], len(span)), self.dtype.newbyteorder("="))
        for number, line in enumerate(values):
            line[:] = self._read_at(number * stored[1] + span.start, line.shape)
        return values

    def open_boxes(self) -> Callable[[Box], np.ndarray]:
        if not self._fortran or not prod(self.shape):
            return self._read_run
        if isinstance(self._stream, ZipExtFile):  # a member of an archive cannot be mapped
            return super().open_boxes()
        self.chunks = self.shape  # any slab touches the whole file, so slabs should be few
        return self._read_mapped

    def _read_run(self, box: Box) -> np.ndarray:
        first = 0
        for part, size in zip(box, self.shape, strict=True):
            first = first * size + part.start
        return self._read_at(first, tuple(part.stop - part.start for part in box))

    @parsing()
    def _read_at(self, first: int, shape: Shape) -> np.ndarray:
        self._stream.seek(self._start + first * self.dtype.itemsize)
        return read_values(self._stream, shape, self.dtype, None)

    def _read_mapped(self, box: Box) -> np.ndarray:
        mapped = np.memmap(self._stream, self.dtype, "r", self._start, self.shape, "F")
        return native(np.array(mapped[box], order="C"))


def _with_appended_rows(
    stream: IO[bytes], shape: Shape, row_bytes: int, left: int, options: ReadOptions
) -> Shape:
    """The shape to read, where `left` bytes follow the array that `stream` stands at the end of."""
    if is_padding(stream, stream.tell()):
        return shape
    if row_bytes and not left % row_bytes and stream.read(len(NPY_START)) != NPY_START:
        return (settle_count(shape[0], left // row_bytes, options), *shape[1:])
    cause = (
        f"It has {left:,} bytes after its {format_shape(shape) or 1} values, as if it had been appended to."
    )
    refuse_unexplained(cause, options)
    return shape


@parsing()
def _npy_entry(
    stream: IO[bytes], size: int, options: ReadOptions, name: str = "", parent: Entry | None = None
) -> Entry:
    """The array in a `.npy` stream of `size` bytes."""
    npy = np.lib.format
    version = npy.read_magic(stream)[0]
    read_header = npy.read_array_header_1_0 if version == 1 else npy.read_array_header_2_0
    try:
        shape, fortran, dtype = read_header(stream, max_header_size=_MAX_HEADER_BYTES)
    except ValueError:
        if stream.tell() < size:
            raise
        raise truncated("it ends inside its header") from None
    if version >= 3 and dtype.names:  # its header is version 2's in UTF-8, and has no public reader
        dtype.names = tuple(field.encode("latin-1").decode() for field in dtype.names)
    if dtype.hasobject:
        why = "holds pickled Python objects, which could run code if loaded"
        return unreadable(name, parent, why, "Save the numbers as a plain array.")
    if min(shape, default=0) < 0 or max(shape, default=0) >= 2**56 or dtype.subdtype:
        raise damaged(f"it declares an array of {format_shape(shape)} {dtype}")
    if (end := stream.tell() + prod(shape) * dtype.itemsize) > size:
        raise truncated(f"{format_shape(shape)} values need {format_bytes(end)}, but it has {size:,} bytes")
    if end < size:
        start, row_bytes = stream.tell(), prod(shape[1:]) * dtype.itemsize if shape and not fortran else 0
        stream.seek(end)
        shape = _with_appended_rows(stream, shape, row_bytes, size - end, options)
        stream.seek(start)
    return RawArray(stream, fortran, name, parent, tuple(map(int, shape)), dtype)


def read_npy(stream: IO[bytes], options: ReadOptions) -> Entry:
    """The array in a `.npy` file."""
    return _npy_entry(stream, size_of(stream), options)


class _Archive(Entry):
    def attribute(self, name: str) -> Any:
        """An archive has no attributes, so people store the grid as a small array."""
        entry = self.find(name)
        is_small = entry and entry.is_numeric and prod(entry.shape or ()) <= 16
        return entry.read().tolist() if entry and is_small else None


@parsing()
def read_npz(stream: IO[bytes], options: ReadOptions) -> Entry:
    """The arrays in a `.npz` archive."""
    stream.seek(max(size_of(stream) - (1 << 17), 0))
    if b"PK\x05\x06" not in stream.read():
        raise truncated("the archive's closing directory is missing")
    archive, root = ZipFile(stream), _Archive()
    for item in archive.infolist():
        if item.filename.endswith(".npy"):
            name = item.filename[:-4].lstrip("/")
            root.adopt(_npy_entry(archive.open(item), item.file_size, options, name, root))
    if not root.names():
        cause = f"This zip archive has no NumPy arrays, only {listing(archive.namelist())}."
        raise FileError(cause, "Unpack it, or export the data as CSV, .npy or HDF5.")
    return root


def is_scene(path: Path) -> bool:
    """Whether `path` is a folder that holds one scene, an array to a file, as Pointcept's do."""
    return holds_file(path, "coord.npy")


def scene_files(path: Path) -> list[Path]:
    """A scene's arrays; none for anything else."""
    return sorted(file for file in path.glob("[!.]*.npy") if file.is_file()) if is_scene(path) else []


def read_scene(folder: Path, options: ReadOptions, stack: ExitStack) -> Entry:
    """The arrays in a scene's folder."""
    root = _Archive()
    for file in scene_files(folder):
        stream = stack.enter_context(open(file, "rb"))  # noqa: SIM115
        try:
            root.adopt(_npy_entry(stream, size_of(stream), options, file.stem, root))
        except FileError as error:
            raise error.at(file) from None
    return root
