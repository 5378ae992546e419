"""The frames of a stored result. The file is open only during a read, so forks and copies are safe."""

import mmap
import os
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import h5py
import numpy as np

from voxtool.core.errors import FileError
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_OFFSETS
from voxtool.core.results import Result, stored_inverse
from voxtool.datasets.cutting import FrameRows, cut_frame
from voxtool.inputs.address import Address
from voxtool.inputs.formats.files import reading
from voxtool.inputs.formats.hdf5 import check_dataset, check_filters, open_hdf5, read_attribute
from voxtool.store import frame_index
from voxtool.store.stored import ResultReader, member, open_result, read_checksums, restored

_SMALL = MAX_OFFSETS + 1
"""The values of a dataset that is simply read: enough for any `counter` and `offsets`."""


@dataclass(frozen=True)
class _InFile:
    """Stands for a large dataset."""

    path: str
    shape: Shape
    dtype: np.dtype
    stored_as: object
    start: int | None
    """Its first byte in the file; None if HDF5 must decode it."""


class _Sliced:
    """A dataset of text or of compressed chunks, which decodes what a slice needs."""

    def __init__(self, dataset: h5py.Dataset, stored_as: object) -> None:
        self._dataset, self._stored_as = dataset, stored_as
        self.shape, self.dtype = dataset.shape, dataset.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return restored(self._dataset[index], self._stored_as)


class _Outliner(ResultReader):
    """Reads a result but for its large arrays."""

    def outline(self, group: h5py.Group) -> tuple[Result, dict[str, Any]]:
        """The result, and the datasets of its index by path."""
        self._file, listed = group.file, read_checksums(group)
        paths = [path for path in listed if path.split("/")[-2:-1] == [frame_index.GROUP]]
        return self.read(group), {path: self._array(member(group, path), listed[path]) for path in paths}

    def _array(self, dataset: h5py.Dataset, expected: str | None) -> Any:
        if dataset.size <= _SMALL or dataset.file != self._file:
            return super()._array(dataset, expected)
        if dataset.chunks is None:  # Counting the chunks would take time in proportion to the frames.
            check_dataset(dataset)
        start = None if dataset.dtype.kind == "S" else dataset.id.get_offset()
        return _InFile(dataset.name, dataset.shape, dataset.dtype, read_attribute(dataset, "dtype"), start)


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class StoredFrames:
    """Reads single frames of the result at `address`."""

    def __init__(self, address: Address) -> None:
        self._address = address
        with open_result(address) as group:
            coords, self._version = group.get("coords"), _version(os.stat(address.file))
            frames = None if coords is None else read_attribute(coords, "batch_size")
            self.count: int = 1 if frames is None else frames
            if self.count > 1 and "input_count" in read_checksums(group):
                raise FileError(
                    "Its frames share padded arrays.", "Load it whole, or make it with --frames-per-file 1."
                )
            self._outline = _Outliner().outline(group) if self.count > 1 else None
        self._found: dict[str, tuple[np.ndarray, np.ndarray | None] | None] = {}
        """For the parts that the file has no index of: each frame's start, and the rows in frame order."""

    def read(self, number: int) -> Result:
        """Frame `number`, if there are several. Only datasets that are read whole meet their checksums."""
        assert self._outline
        with reading(self._address.file), open(self._address.file, "rb") as stream, ExitStack() as stack:
            if _version(os.fstat(stream.fileno())) != self._version:
                raise FileError("It has changed since its frames were counted.", "Call voxtool.frames again.")
            mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            hdf5 = cache(lambda: stack.enter_context(open_hdf5(self._address.file)))

            def opened(array: Any) -> Any:
                if not isinstance(array, _InFile):
                    return array
                if array.start is None:
                    check_filters(dataset := hdf5()[array.path], dataset.id.get_create_plist())
                    return _Sliced(dataset, array.stored_as)
                return restored(np.ndarray(array.shape, array.dtype, mapped, array.start), array.stored_as)

            result, index = self._outline[0].map_arrays(opened), self._outline[1]
            folders = {id(layer): f"layers/{name}/" for name, layer in vars(result).get("layers", {}).items()}

            def locate(holder: Result, part: str) -> FrameRows | None:
                if (path := f"{folders.get(id(holder), '')}{frame_index.GROUP}/{part}") in index:
                    return FrameRows(*opened(index[path])[number : number + 2].tolist())
                if path not in self._found:
                    self._found[path] = self._find(holder, part)
                return (found := self._found[path]) and _rows(*found, number)

            return cut_frame(result, number, locate)

    def _find(self, result: Any, part: str) -> tuple[np.ndarray, np.ndarray | None] | None:
        if (column := frame_index.frame_column(result, part)) is None:
            inverse = stored_inverse(result)[:]
            if inverse.min(initial=0) < 0:  # An earlier version did not record the frames of dropped points.
                return None
            column = result.coords[:, 0][inverse]
        if (starts := frame_index.starts_of(column := column[:], self.count)) is not None:
            return starts, None
        order = np.argsort(column, kind="stable")
        return column[order].searchsorted(np.arange(self.count + 1)), order


def _rows(starts: np.ndarray, order: np.ndarray | None, number: int) -> FrameRows:
    first, end = starts[number : number + 2].tolist()
    if order is None or first == end:
        return FrameRows(first, end)
    return FrameRows(int(order[first]), int(order[end - 1]) + 1, order[first:end])
