"""An HDF5 file as a tree, MATLAB's, PyTables' and pandas' conventions included."""

from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import Any

import h5py
import numpy as np

from voxtool.core.dtypes import native
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.data_frames import as_data_frame
from voxtool.inputs.formats.files import parsing
from voxtool.inputs.formats.hdf5 import check_dataset, chunk_count, read_attribute, read_dataset
from voxtool.inputs.tree import Box, Entry, unreadable

_INTERNALS = ("#refs#", "#subsystem#", "_i_")
"""How the names of MATLAB's and PyTables' own groups start. PyTables' hold datasets called `indices`."""
_SKIPPED_ZERO_BYTES = 64 << 30
"""With more unwritten bytes than this, a volume is read only where it has chunks."""


class _Hdf5Entry(Entry):
    handle: Any

    @cached_property
    @parsing()
    def _attribute_names(self) -> dict[bytes, bytes]:
        """By their lower-case spelling, which wins where a file has several."""
        names: list[bytes] = []
        h5py.h5a.iterate(self.handle.id, names.append)
        return {name.lower(): name for name in sorted(names)}

    def attribute(self, name: str) -> Any:
        stored = self._attribute_names.get(name.lower().encode())
        return parsing()(read_attribute)(self.handle, stored.decode()) if stored else None


class Hdf5Group(_Hdf5Entry):
    """A group, whose members are opened only when asked for."""

    def __init__(self, handle: h5py.Group, name: str = "", parent: Entry | None = None) -> None:
        super().__init__(name, parent)
        self.handle, self.identity = handle, handle.id

    @cached_property
    @parsing()
    def _links(self) -> dict[str, bytes]:
        links = {link.decode(errors="replace"): link for link in self.handle.id}
        names = [name for name in links if not name.startswith(_INTERNALS)]
        if names == sorted(names):  # HDF5's own order, in which Z comes before y
            names.sort(key=str.lower)
        return {name: links[name] for name in names}

    def names(self) -> list[str]:
        return list(self._links)

    def member(self, name: str) -> Entry:
        if name not in self._members:
            self._members[name] = self._open(name)
        return self._members[name]

    @parsing()
    def _open(self, name: str) -> Entry:
        link = self._links[name]
        try:
            target = h5py.h5o.open(self.handle.id, link)
        except (KeyError, RuntimeError, OSError):
            if self.handle.id.links.get_info(link).type == h5py.h5l.TYPE_HARD:
                raise
            return unreadable(name, self, "is a link whose target is missing", "Put the target back.")
        if isinstance(target, h5py.h5d.DatasetID):
            if target.shape is None:
                return unreadable(name, self, "has no values (a null dataspace)", "Name another dataset.")
            try:
                return Hdf5Dataset(h5py.Dataset(target, readonly=True), name, self)
            except TypeError:
                return unreadable(name, self, "has a type that NumPy lacks", "Save it as ordinary numbers.")
        if not isinstance(target, h5py.h5g.GroupID):
            return unreadable(name, self, "is a named type, not data", "Name a dataset.")
        group = Hdf5Group(h5py.Group(target), name, self)
        if group.attribute("MATLAB_sparse") is None:
            return as_data_frame(group) or group
        return unreadable(name, self, "is a MATLAB sparse matrix", "Save the rows and columns from `find`.")


class Hdf5Dataset(_Hdf5Entry):
    """A dataset."""

    def __init__(self, handle: h5py.Dataset, name: str, parent: Entry) -> None:
        self.handle = handle
        shape, dtype = handle.shape, handle.dtype
        self._is_matlab_empty = bool(self.attribute("MATLAB_empty")) and dtype.kind in "iuf"
        if self._is_matlab_empty:  # what is stored is its shape
            sizes = read_dataset(handle).ravel()[:9].tolist()[::-1]
            is_shape = 0 in sizes and all(0 <= size < 128 for size in sizes)
            shape, dtype = tuple(map(int, sizes)) if is_shape else (0, 0), np.float64
        elif dtype.subdtype:  # each element is itself an array
            shape, dtype = (*shape, *dtype.shape), dtype.base
        elif dtype.names == ("real", "imag"):
            dtype = np.result_type(dtype["real"], np.complex64)
        if self.attribute("MATLAB_class") == "char":
            dtype = "S"
        elif self.attribute("MATLAB_object_decode") is not None:
            dtype = object
        super().__init__(name, parent, shape, dtype)

    def _convert(self, stored: np.ndarray) -> np.ndarray:
        if stored.dtype.names == ("real", "imag"):
            values = np.empty(stored.shape, self.dtype)
            values.real, values.imag = stored["real"], stored["imag"]
            return values
        return stored

    @parsing()
    def read(self) -> np.ndarray:
        if self._is_matlab_empty:
            return np.empty(self.shape or 0)
        return self._convert(read_dataset(self.handle))

    @parsing()
    def open_boxes(self) -> Callable[[Box], np.ndarray]:
        if self._is_matlab_empty or self.handle.dtype.subdtype:
            return super().open_boxes()
        check_dataset(self.handle, sparse=True)
        self.chunks = self.handle.chunks
        if self.chunks:
            check_host_memory(3 * prod(self.chunks) * self.dtype.itemsize, f"One chunk of {self.path}")
        return parsing()(lambda box: self._convert(native(np.asarray(self.handle[box]))))

    @parsing()
    def written_chunks(self) -> np.ndarray | None:
        if not self.chunks or any(np.asarray(self.handle.fillvalue).tobytes()):
            return None
        unwritten = chunk_count(self.handle) - self.handle.id.get_num_chunks()
        if unwritten * prod(self.chunks) * self.dtype.itemsize < _SKIPPED_ZERO_BYTES:
            return None
        corners: list[tuple[int, ...]] = []
        self.handle.id.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
        return np.array(corners, np.int64).reshape(-1, len(self.chunks))
