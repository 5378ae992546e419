"""An HDF5 file as a tree, MATLAB's, netCDF's, PyTables' and pandas' conventions included."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from math import prod
from typing import Any
from weakref import WeakValueDictionary

import h5py
import numpy as np

from voxtool.core.dtypes import native
from voxtool.core.errors import FileError
from voxtool.host.memory import check_host_memory
from voxtool.inputs.formats.checksums import ResultDataset, blocks_path, check_attributes, read_checksums
from voxtool.inputs.formats.data_frames import as_data_frame
from voxtool.inputs.formats.files import parsing
from voxtool.inputs.formats.forward import ForwardRows
from voxtool.inputs.formats.hdf5 import (
    NO_NEIGHBOURS,
    bound_metadata_cache,
    check_dataset,
    chunk_count,
    read_attribute,
    read_dataset,
    stored_attribute,
)
from voxtool.inputs.formats.heap import check_heap
from voxtool.inputs.formats.packing import find_packing
from voxtool.inputs.tree import Box, Entry, unreadable
from voxtool.remote.copies import is_copy

_FEWEST_ROWS = 1 << 14
_INTERNALS = ("#refs#", "#subsystem#", "_i_")
"""How the names of MATLAB's and PyTables' own groups start. PyTables' hold datasets called `indices`."""
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_HELD_MEMBERS = 64
"""Of a group with more, the others stay open only while they are in use."""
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
        if b"format" in names:
            check_heap(self.handle)
        return {name.lower(): name for name in sorted(names)}

    def attribute_names(self) -> Iterable[str]:
        return [name.decode(errors="replace") for name in self._attribute_names.values()]

    def attribute(self, name: str, read: Callable[[Any, str], Any] = read_attribute) -> Any:
        stored = self._attribute_names.get(name.encode().lower())
        return parsing()(read)(self.handle, stored.decode()) if stored else None


class Hdf5Group(_Hdf5Entry):
    """A group, whose members are opened only when asked for."""

    _listed: Sequence[str] = ()
    """`links`, if they have been kept."""

    def __init__(self, handle: h5py.Group, name: str = "", parent: Entry | None = None) -> None:
        super().__init__(name, parent)
        self.handle, self.identity = handle, handle.id

        self._opened: WeakValueDictionary[str, Entry] = WeakValueDictionary()
        self._odd_links: dict[str, bytes] = {}
        """The names that are not UTF-8."""

    @parsing()
    def links(self) -> Iterable[str]:
        links: list[bytes] = []
        if self.handle.id.get_num_objs() > _HELD_MEMBERS:
            bound_metadata_cache(self.handle)
        self.handle.id.links.iterate(links.append, idx_type=self._order)
        return (name for link in links if not (name := self._name_of(link)).startswith(_INTERNALS))

    @property
    def _order(self) -> int:
        is_tracked = self.handle.id.get_create_plist().get_link_creation_order() & h5py.h5p.CRT_ORDER_TRACKED
        return h5py.h5.INDEX_CRT_ORDER if is_tracked else h5py.h5.INDEX_NAME

    def _name_of(self, link: bytes) -> str:
        if (name := link.decode(errors="replace")).count("\ufffd"):
            self._odd_links[name] = link
        return name

    @cached_property
    def _names(self) -> list[str]:
        names = self._listed = list(self.links())
        # In HDF5's own order, Z comes before y.
        return sorted(names, key=str.lower) if names == sorted(names) else names

    @cached_property
    def _respelled(self) -> dict[str, list[str]]:
        """The names that differ from their plain spelling, by that spelling."""
        return self._find_respelled() if self.parent else self.remember("respelled", self._find_respelled)

    def _find_respelled(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self._listed or self.links():
            if name != (plain := name.strip().lower()):
                found.setdefault(plain, []).append(name)
        return found

    def names(self) -> list[str]:
        return self._names

    @cached_property
    def checksums(self) -> dict[str, str]:
        """Those of its datasets if it is a voxtool result, whose attributes are then checked."""
        if not self.is_result or self.attribute("checksums") is None:
            return {}
        check_attributes(self.handle)
        return read_checksums(self.handle)

    def called(self, name: str) -> list[Entry]:
        """A group may have a million members, so they are listed only if the name is not there as it is."""
        if self.has(name):
            return [self.member(name)]
        plain = name.lower()
        return [self.member(own) for own in [plain] * self.has(plain) + self._respelled.get(plain, [])]

    @parsing()
    def has(self, path: str) -> bool:
        if path in (".", "") or path.startswith(_INTERNALS):
            return False
        link = self._odd_links.get(path) or path.encode(errors="replace")
        try:
            return bool(self.handle.id.links.exists(link))
        except (KeyError, RuntimeError):  # a group on the way is missing, or else the file is damaged
            return link in self.handle.id

    def member(self, name: str) -> Entry:
        if (member := self._opened.get(name)) is None:
            member = self._opened[name] = self._open(name)
            if len(self._members) < _HELD_MEMBERS:
                self._members[name] = member
        return member

    @parsing()
    def _open(self, name: str) -> Entry:
        link = self._odd_links.get(name) or name.encode()
        try:
            target = h5py.h5o.open(self.handle.id, link)
        except (KeyError, RuntimeError, OSError):
            if self.handle.id.links.get_info(link).type == h5py.h5l.TYPE_HARD:
                raise
            target = None
        # HDF5 looks for a link's file in the working folder too, where it could find a namesake.
        if (target is None or target.fileno != self.handle.id.fileno) and is_copy(self.handle.file.filename):
            return unreadable(name, self, "is a link whose target is not in this file", NO_NEIGHBOURS)
        if target is None:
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
        self.is_index = self.attribute("CLASS") == "DIMENSION_SCALE"
        if self.is_index and str(self.attribute("NAME")).startswith(_BARE_DIMENSION):
            dtype, self.note = object, "a netCDF dimension, which has no values"
        super().__init__(name, parent, shape, self._unpacked_type(np.dtype(dtype), shape))

    def _unpacked_type(self, dtype: np.dtype, shape: tuple[int, ...]) -> np.dtype:
        """Find the packing. One that makes no sense is a fault only if the values come to be read."""
        self._packing = self._packing_fault = None
        if not self._attribute_names:
            return dtype
        is_ragged = isinstance(inner := h5py.check_vlen_dtype(dtype), np.dtype)
        stored, shape = (inner, ()) if is_ragged else (dtype, shape)
        is_netcdf = b"dimension_list" in self._attribute_names
        try:
            attribute = partial(self.attribute, read=stored_attribute)
            self._packing = find_packing(self.handle.name, attribute, stored, shape, is_netcdf)
        except FileError as error:
            self._packing_fault = error
        if not self._packing or (is_ragged and not inner.isnative):
            return dtype
        return h5py.vlen_dtype(self._packing.dtype) if is_ragged else self._packing.dtype

    def _convert(self, stored: np.ndarray, part: Any = ...) -> np.ndarray:
        """The values of `stored`, which is `part` of the dataset."""
        if self._packing_fault:
            raise self._packing_fault
        if self._packing and self.frame_type is not None:
            rows = (self._packing.unpack(row, ..., self.missing) if len(row) else row for row in stored.flat)
            return np.fromiter(rows, self.dtype, stored.size).reshape(stored.shape)
        if self._packing:
            check_host_memory(stored.size * 17, f"Unpacking {self.path}")  # two doubles and a mask
            return self._packing.unpack(stored, part, self.missing)
        if stored.dtype.names == ("real", "imag"):
            values = np.empty(stored.shape, self.dtype)
            values.real, values.imag = stored["real"], stored["imag"]
            return values
        return stored

    @cached_property
    def _in_result(self) -> ResultDataset | None:
        """What checks its values, if a voxtool result lists it."""
        for group in (self.parent, self.parent and self.parent.parent):
            if isinstance(group, Hdf5Group) and group.checksums:
                path = self.path.removeprefix(group.path).lstrip("/")
                if expected := group.checksums.get(path):
                    return ResultDataset(self.handle, expected, group.handle.get(blocks_path(path)))
        return None

    @parsing()
    def read(self) -> np.ndarray:
        if self._is_matlab_empty:
            return np.empty(self.shape or 0)
        values = read_dataset(self.handle)
        if self._in_result:
            self._in_result.check(values)
        return self._convert(values)

    def _check(self) -> None:
        bound_metadata_cache(self.handle.file)  # the index of many chunks would fill it
        check_dataset(self.handle)
        if self._in_result and self._in_result.blocks is None:
            self._in_result.check()

    @parsing()
    def read_part(self, part: slice) -> np.ndarray:
        if self._is_matlab_empty or not self.shape:
            return super().read_part(part)
        rows = len(range(self.shape[0])[part])
        check_host_memory(rows * prod(self.shape[1:]) * self.dtype.itemsize, f"Reading part of {self.path}")
        self.remember("is sound", self._check)
        if rows and self._in_result and self._in_result.blocks is not None:
            return self._convert(native(self._in_result.read_rows(part)), part)
        if rows and self.root.in_pieces and self.handle.chunks and not self.handle.dtype.hasobject:
            return self._convert(self._by_chunks.read(range(self.shape[0])[part]), part)
        return self._convert(native(np.asarray(self.handle[part])), part)

    @cached_property
    def _by_chunks(self) -> ForwardRows:
        """Reads whole chunks, since HDF5 would decode one that outgrows its cache again for each piece."""
        handle = self.handle
        step = -(-_FEWEST_ROWS // handle.chunks[0]) * handle.chunks[0]
        check_host_memory(step * prod(handle.shape[1:]) * handle.dtype.itemsize, f"One chunk of {self.path}")
        return ForwardRows(lambda: (native(handle[at : at + step]) for at in range(0, len(handle), step)))

    @parsing()
    def read_across(self, part: slice) -> np.ndarray:
        if self._is_matlab_empty or self._in_result or self.handle.dtype.subdtype:
            return super().read_across(part)
        self.remember("is sound", self._check)
        return self._convert(native(np.asarray(self.handle[:, part])), (slice(None), part))

    @parsing()
    def open_boxes(self) -> Callable[[Box], np.ndarray]:
        if self._is_matlab_empty or self.handle.dtype.subdtype:
            return super().open_boxes()
        check_dataset(self.handle, sparse=True)
        if self._in_result:
            self._in_result.check()
        self.chunks = self.handle.chunks
        if self.chunks:
            check_host_memory(3 * prod(self.chunks) * self.dtype.itemsize, f"One chunk of {self.path}")
        return parsing()(lambda box: self._convert(native(np.asarray(self.handle[box])), box))

    @parsing()
    def written_chunks(self) -> np.ndarray | None:
        if not self.chunks:
            return None
        corner = (slice(0, 1),) * self.rank
        if any(self._convert(np.full((1,) * self.rank, self.handle.fillvalue), corner).tobytes()):
            return None
        unwritten = chunk_count(self.handle) - self.handle.id.get_num_chunks()
        if unwritten * prod(self.chunks) * self.dtype.itemsize < _SKIPPED_ZERO_BYTES:
            return None
        corners: list[tuple[int, ...]] = []
        self.handle.id.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
        return np.array(corners, np.int64).reshape(-1, len(self.chunks))
