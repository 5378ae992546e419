"""The frames of a stored result. The file is open only during a read, so forks and copies are safe."""

import mmap
import os
from typing import Any

import h5py
import numpy as np

from voxtool.core.errors import FileError
from voxtool.core.limits import MAX_OFFSETS
from voxtool.core.results import Result
from voxtool.datasets.cutting import Rows, cut_frame
from voxtool.inputs.address import Address
from voxtool.inputs.formats.hdf5 import check_dataset, read_attribute
from voxtool.store import frame_index
from voxtool.store.stored import ResultReader, open_result, read_checksums, restored

_SMALL = MAX_OFFSETS + 1
"""The values of a dataset that is simply read: enough for any `counter` and `offsets`."""


class _Sliced:
    """A dataset of text or of compressed chunks, which decodes what a slice needs."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self._stored_as = dataset, read_attribute(dataset, "dtype")
        self.shape, self.dtype = dataset.shape, dataset.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return restored(self._dataset[index], self._stored_as)


class _PartReader(ResultReader):
    """Gives results whose large arrays stay in the file, and remembers each result's group."""

    def __init__(self, file: h5py.File) -> None:
        super().__init__()
        self.groups: dict[int, h5py.Group] = {}
        self._file, self._bytes = file, mmap.mmap(file.id.get_vfd_handle(), 0, access=mmap.ACCESS_READ)

    def read(self, group: h5py.Group) -> Result:
        result = super().read(group)
        self.groups[id(result)] = group
        return result

    def _array(self, dataset: h5py.Dataset, expected: str | None) -> Any:
        if dataset.size <= _SMALL:
            return super()._array(dataset, expected)
        if (
            (start := dataset.id.get_offset()) is None
            or dataset.dtype.kind == "S"
            or dataset.file != self._file
        ):
            check_dataset(dataset)
            return _Sliced(dataset)
        array = np.ndarray(dataset.shape, dataset.dtype, self._bytes, start)
        return restored(array, read_attribute(dataset, "dtype"))


def _version(address: Address) -> tuple[int, int]:
    status = os.stat(address.file)
    return status.st_size, status.st_mtime_ns


class StoredFrames:
    """Reads single frames of the result at `address`."""

    def __init__(self, address: Address) -> None:
        self.address = address
        with open_result(address) as group:
            coords, self._version = group.get("coords"), _version(address)
            frames = None if coords is None else read_attribute(coords, "batch_size")
        self.count: int = 1 if frames is None else frames
        self._found: dict[tuple[str, str], tuple[np.ndarray, np.ndarray | None] | None] = {}
        """For the parts that the file has no index of: each frame's start, and the rows in frame order."""

    def read(self, number: int) -> Result:
        """Frame `number`. Checksums are of whole datasets, so only those read whole are checked."""
        with open_result(self.address) as group:
            if _version(self.address) != self._version:
                raise FileError("It has changed since its frames were counted.", "Call voxtool.frames again.")
            if self.count == 1:
                return ResultReader().read(group)
            reader = _PartReader(group.file)

            def locate(result: Result, part: str) -> Rows | None:
                return self._locate(reader.groups[id(result)], result, part, number)

            return cut_frame(reader.read(group), number, locate)

    def _locate(self, group: h5py.Group, result: Result, part: str, number: int) -> Rows | None:
        if (path := f"{frame_index.GROUP}/{part}") in read_checksums(group):
            return Rows(*group[path][number : number + 2].tolist())
        if (group.name, part) not in self._found:
            self._found[group.name, part] = self._find(result, part)
        if (found := self._found[group.name, part]) is None:
            return None
        (first, end), order = found[0][number : number + 2].tolist(), found[1]
        if order is None or first == end:
            return Rows(first, end)
        return Rows(int(order[first]), int(order[end - 1]) + 1, order[first:end])

    def _find(self, result: Any, part: str) -> tuple[np.ndarray, np.ndarray | None] | None:
        if (column := frame_index.frame_column(result, part)) is None:
            inverse = vars(result).get("input_inverse", vars(result).get("inverse"))[:]
            if inverse.min(initial=0) < 0:  # An earlier version did not record the frames of dropped points.
                return None
            column = result.coords[:, 0][inverse]
        if (starts := frame_index.starts_of(column := column[:], self.count)) is not None:
            return starts, None
        order = np.argsort(column, kind="stable")
        return column[order].searchsorted(np.arange(self.count + 1)), order
