"""The frames of a stored result. The file is open only during a read, so forks and copies are safe."""

import mmap
import os
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from math import prod
from typing import Any

import h5py
import numpy as np

from voxtool.core.errors import FileError
from voxtool.core.geometry import Shape
from voxtool.core.results import Inferred, Result, stored_inverse
from voxtool.core.urls import is_url
from voxtool.datasets.cutting import FrameRows, cut_frame
from voxtool.datasets.slicing import ChunkCache, ChunkedValues, SlicedArray
from voxtool.inputs.address import Address
from voxtool.inputs.formats.checksums import blocks_path, broken, check_attributes, read_checksums
from voxtool.inputs.formats.files import reading
from voxtool.inputs.formats.hdf5 import check_dataset, open_hdf5, read_attribute
from voxtool.store import decoder, frame_index, frame_lists, schema
from voxtool.store.damage import find_damage
from voxtool.store.stored import ResultReader, member, open_result, read_result


@dataclass(frozen=True)
class _InFile:
    """Stands for a large dataset."""

    path: str
    shape: Shape
    dtype: np.dtype
    stored_as: object
    start: int | None
    """Its first byte in the file; None if HDF5 must decode it."""
    chunks: Shape
    blocks: "np.ndarray | _InFile | None" = None
    """The checksums of its blocks."""


class _Outliner(ResultReader):
    """Reads a result but for its large arrays."""

    has_all_blocks = True
    """Whether every large array has checksums of its blocks. Version 0.1.0 wrote none."""

    def outline(self, group: h5py.Group) -> tuple[Result, dict[str, Any]]:
        """The result, and the datasets of its index by path."""
        self._file, listed = group.file, read_checksums(group)
        paths = [path for path in listed if path.split("/")[-2:-1] == [frame_index.GROUP]]
        owners = {path: path.rpartition(f"{frame_index.GROUP}/")[0] for path in paths}
        index = {
            path: self._array(group.get(owner or "."), path.removeprefix(owner), listed[path])
            for path, owner in owners.items()
        }
        return self.read(group), index

    def _array(self, group: h5py.Group, path: str, expected: str | None) -> Any:
        if (array := self._in_file(member(group, path))) is None:
            return super()._array(group, path, expected)
        if group.get(blocks_path(path)) is None:
            self.has_all_blocks = False
            return array
        blocks = self._in_file(member(group, blocks_path(path)))
        return replace(array, blocks=blocks or super()._array(group, blocks_path(path), None))

    def _in_file(self, dataset: Any) -> _InFile | None:
        if dataset.size <= schema.SMALL or dataset.file != self._file:
            return None
        if isinstance(dataset, decoder.Dataset):
            start = None if dataset.chunks else dataset.address
        else:
            if dataset.chunks is None:  # Counting the chunks would take time in proportion to the frames.
                check_dataset(dataset)
            start = dataset.id.get_offset()
        stored_as, chunks = read_attribute(dataset, "dtype"), dataset.chunks or dataset.shape
        return _InFile(dataset.name, dataset.shape, dataset.dtype, stored_as, start, chunks)

    def _list(self, values: Any, shapes: Any) -> Any:
        return {frame_lists.VALUES: values, frame_lists.SHAPES: shapes}


@dataclass
class Memory:
    """What the reading of many files keeps, for longer than it keeps their outlines."""

    chunks: ChunkCache = field(default_factory=ChunkCache)
    sound: set[Hashable] = field(default_factory=set)
    """The results without checksums of blocks that have been checked whole."""


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class StoredFrames:
    """Reads single frames of the result at `address`."""

    def __init__(self, address: Address, memory: Memory) -> None:
        self._address, self._memory = address, memory
        read_result(address, self._survey)
        self._found: dict[str, tuple[np.ndarray, np.ndarray | None] | None] = {}
        """For the parts that the file has no index of: each frame's start, and the rows in frame order."""

    def _survey(self, group: h5py.Group) -> None:
        """Count the frames, and outline the result if there are several."""
        coords, self._version = group.get("coords"), _version(self._address.file.stat())
        frames = None if coords is None else read_attribute(coords, "batch_size")
        if coords is None and read_attribute(group, "kind") == Inferred.kind:
            frames = vars(_Outliner().outline(group)[0])["batch_size"]
        self.count: int = 1 if frames is None else frames
        if self.count > 1 and "input_count" in read_checksums(group):
            raise FileError(
                "Its frames share padded arrays.", "Load it whole, or make it with --frames-per-file 1."
            )
        outliner = _Outliner()
        self._outline = outliner.outline(group) if self.count > 1 else None
        self._has_all_blocks = outliner.has_all_blocks
        if not self._outline:
            check_attributes(group)

    def _check_whole_once(self) -> None:
        if (key := (self._address, self._version)) not in self._memory.sound:
            with open_result(self._address) as group:
                for path, problem in find_damage(group).items():
                    raise broken(f"{group.name.rstrip('/')}/{path}", problem)
            self._memory.sound.add(key)

    def read(self, number: int) -> Result:
        """Frame `number`, if there are several."""
        assert self._outline
        with reading(self._address.file), self._address.file.open("rb") as stream, ExitStack() as stack:
            status = self._address.file.stat() if is_url(self._address.file) else os.fstat(stream.fileno())
            if _version(status) != self._version:
                raise FileError("It has changed since its frames were counted.", "Call voxtool.frames again.")
            if not self._has_all_blocks:
                self._check_whole_once()
            mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            hdf5 = cache(lambda: stack.enter_context(open_hdf5(self._address.file)))
            dataset = cache(lambda path: hdf5()[path])

            def flat(array: Any) -> Any:
                if not isinstance(array, _InFile):
                    return array
                if array.start is not None:
                    if array.start + prod(array.shape) * array.dtype.itemsize > len(mapped):
                        raise broken(array.path, "reaches past the end of the file")
                    return np.ndarray(prod(array.shape), array.dtype, mapped, array.start)
                key = self._address.file, self._version, array.path
                return ChunkedValues(
                    array.shape, array.chunks, partial(dataset, array.path), self._memory.chunks, key
                )

            def opened(array: Any) -> Any:
                if not isinstance(array, _InFile):
                    return array
                form = array.shape, array.dtype, array.stored_as
                return SlicedArray(array.path, *form, flat(array), prod(array.shape), flat(array.blocks))

            result, index = self._outline[0].map_arrays(opened), self._outline[1]
            folders = {id(layer): f"layers/{name}/" for name, layer in vars(result).get("layers", {}).items()}
            folders |= {
                id(each): f"outputs/{name}/" for name, each in (vars(result).get("outputs") or {}).items()
            }

            def locate(holder: Result, part: str) -> FrameRows | None:
                if (path := f"{folders.get(id(holder), '')}{frame_index.GROUP}/{part}") in index:
                    return FrameRows(*opened(index[path])[number : number + 2].tolist())
                if path not in self._found:
                    self._found[path] = self._find(holder, part)
                return (found := self._found[path]) and _rows(*found, number)

            return cut_frame(result, number, locate)

    def _find(self, result: Any, part: str) -> tuple[np.ndarray, np.ndarray | None] | None:
        if part == "out_indices":  # One line of it alone would not be checked.
            result = replace(result, out_indices=result.out_indices[:])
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
