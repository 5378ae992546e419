"""Reading an input's points or voxels: whole, some frames of it, or one frame at a time."""

import os
import threading
import weakref
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from operator import index
from typing import Any, overload

import h5py

from voxtool.core.errors import DataError, FileError
from voxtool.inputs.address import Address, AddressLike
from voxtool.inputs.formats import (
    DATA_FRAME,
    find_entry,
    is_bag,
    open_data_frame,
    open_root,
    opened,
    settled_version,
)
from voxtool.inputs.formats.arrow import is_data_frame
from voxtool.inputs.formats.bags import Bag
from voxtool.inputs.formats.files import reading
from voxtool.inputs.interpret.coordinates import Coordinates, Piece, Purpose
from voxtool.inputs.interpret.reading import Reading
from voxtool.inputs.interpret.series import Series, is_pattern
from voxtool.inputs.interpret.sources import companions
from voxtool.inputs.interpret.topics import TopicFrames
from voxtool.inputs.options import NO_OPTIONS, ReadOptions
from voxtool.inputs.tree import Entry, counted
from voxtool.remote.paths import abspath, as_path, local_copy
from voxtool.remote.streams import is_stream, read_from

Frames = Coordinates | Series | TopicFrames


def frames_in(root: Entry, path: str, options: ReadOptions, purpose: Purpose) -> Frames:
    """What `path` names in an open file."""
    if isinstance(root, Bag):
        return TopicFrames(root.clouds(path), options, purpose)
    if is_pattern(root, path):
        return Series(root, path, options, purpose)
    source = Coordinates(find_entry(root, path), options, purpose)
    source.plan.check_orientation()
    return source


def wanted_frames(source: Frames, options: ReadOptions) -> range | None:
    """The frames that the options ask for. A range may run past the last, but not start there."""
    if options.frames is None:
        return None
    start, stop = options.frames
    if not (wanted := range(source.frame_count)[start:stop]):
        asked, has = f"{start}:{'' if stop is None else stop}", counted(source.frame_count, "frame")
        raise DataError(
            lambda option: f"It has {has}, so {option('frames', asked)} selects none.",
            "Frames are numbered from 0.",
        )
    return wanted


def read_coordinates(address: AddressLike, options: ReadOptions = NO_OPTIONS, **purpose: Any) -> Reading:
    """A file's points or voxels, for rulebooks, networks and voxelizing. The keywords are `Purpose`'s."""
    address = Address.parse(address)
    return (_PARTS.read if options.frames else _read_once)(address, options, Purpose(**purpose))


def _read_once(address: Address, options: ReadOptions, purpose: Purpose) -> Reading:
    with opened(Address(address.file), options) as root:
        source = frames_in(root, address.path, options, purpose)
        return source.read(wanted_frames(source, options))


def read_pieces(
    address: AddressLike, options: ReadOptions = NO_OPTIONS, only_a_cloud: bool = False, **purpose: Any
) -> Generator[Piece, None, None]:
    """What `read_coordinates` gives, as `Coordinates.pieces`. Chosen frames and a series are one piece."""
    address = Address.parse(address)
    if options.frames:
        whole = read_coordinates(address, options, **purpose)
    else:
        with opened(Address(address.file), options) as root:
            if isinstance(source := frames_in(root, address.path, options, Purpose(**purpose)), Coordinates):
                yield from source.pieces(only_a_cloud)
                return
            whole = source.read(None)
    yield Piece(0, len(whole.coords), whole)


def count_frames(address: AddressLike, options: ReadOptions = NO_OPTIONS, **purpose: Any) -> int:
    """How many frames a file has, whichever `options` select. At most a batch column is read for it."""
    address = Address.parse(address)
    with opened(Address(address.file), options) as root:
        source = frames_in(root, address.path, options, Purpose(**purpose))
        if isinstance(source, Coordinates) and options.frames is None:
            source.check_frames_are_numbered()
        return source.frame_count


def _purpose(options: dict[str, Any]) -> Purpose:
    has_size = options.pop("voxel_size", None) is not None
    return Purpose(options.pop("as_points", False) or has_size, needs_voxel_size=False)


def read(path: AddressLike | Any, **options: Any) -> Reading:
    """What a command would read from `path`, which is `FILE` or `FILE::/path` in any input format.

    `path` may also be a URL, a binary file object, or a data frame: pandas', Polars' or any other that
    Arrow can take. A file object is read from where it stands, and the suffix of its `name` counts.

    The keywords are the commands' input options: `columns`, `features`, `labels`, `frames`, `batch_column`,
    `by_column`, `width`, `bin_dtype`, `dims`, `shape`, `encoding`, `delimiter`, `decimal`, `header`,
    `keep_withheld` and `extra_points`. Whole numbers are voxels, unless `as_points=True` or a `voxel_size`
    is given.

    The result has `points`, floats `[N, C]`, and `batch`, int32 `[N]` or None; or else the voxels' `coords`,
    integers `[N, 1+D]`, their `features`, `[N, ...]`, and `spatial_shape`. Either way it has `labels`,
    integers `[N]` or None, `batch_size`, and `frame_values`, a dictionary of `[batch_size, ...]` arrays.

    The rules below settle the less usual files, here and in the commands.

    Finding the coordinates:
        The search passes over voxtool results that are nested in the file. An array of rank 3 beside
        integers of 2 to 5 columns is ambiguous, since the two may be padded voxels. Of 200 or more members
        that are named alike, only the first is searched, and only that one is listed by `voxtool info`.

    Rows or columns:
        The first of these to apply decides whether an array is `[N, columns]` or `[columns, N]`:

        1. `by_column`.
        2. A `layout` attribute (`paddle`, `columns` or `rows`), or MATLAB's marker.
        3. The length of the features.
        4. The width, which is at most 5 for voxels, 9 for `coalesce` and 64 for points.

        Otherwise it is `[N, columns]`. Three or four rows of more than 16 values could be either, and
        need `by_column` or `width`.

    Features:
        Where the search found `coord`, the `color` beside it is a default feature. A data frame's index and
        a netCDF coordinate variable are not. A voxtool result's features and labels go with its `coords`.
        The columns of points share one float type that is wide enough for all of them, but the precision
        of voxelizing follows x, y and z alone.

    Frames:
        A variable-length row may hold records, the values of one column, or a flattened `[n, C]` array.
        The last needs `width`, unless only one C from 3 to 64 fits. `frame_values` takes the arrays of up
        to 256 values a frame that lie beside numbered frames. It also takes the small arrays and the
        attributes of each group that a `*` matches.

    Grid attributes:
        The name may be in any letter case, and the value may be text such as `"(41, 1600, 1408)"`. A
        `shape` may have a value for each column, and may end with the axes of the features. If `columns`
        picks columns by number, such a `shape` and a result's grid are picked in the same way. Any other
        grid is taken to be in the order of `columns` already.

    Packed values in HDF5:
        `scale_factor` and `add_offset` may each be one number, or one for each column or field. The values
        are float64, unless a float32 scale with no offset applies to float32 or to integers of up to 16
        bits. `_Unsigned` is honoured. A number is missing if it equals `_FillValue` or `missing_value`, or
        lies outside `valid_range`, `valid_min` or `valid_max`. It becomes NaN, except in labels, which
        keep it.
    """
    if is_stream(path):
        with read_from(path) as file:
            return read(Address(file), **options)
    purpose = _purpose(options)
    asked = ReadOptions.from_keywords(options)
    if not is_data_frame(path):
        return _read_once(Address.parse(path), asked, purpose)
    with reading(DATA_FRAME), ExitStack() as stack:
        source = frames_in(open_data_frame(path, asked, stack), "/", asked, purpose)
        return source.read(wanted_frames(source, asked))


class _Open:
    """A file that stays open in one process, for one thread at a time."""

    def __init__(self, address: Address, options: ReadOptions, purpose: Purpose) -> None:
        self.pid, self.lock = os.getpid(), threading.Lock()
        with reading(address.file), ExitStack() as stack:
            root = open_root(address.file, options, stack)
            self.source = frames_in(root, address.path, options, purpose)
            self.count = self.source.frame_count
            root.stack = stack.pop_all()
        weakref.finalize(self, root.stack.close)


class _PartReader:
    """Keeps open the file whose frames were read last, so that a batch parses it once for all its parts."""

    def __init__(self) -> None:
        self._last: tuple[object, _Open] | None = None

    def read(self, address: Address, options: ReadOptions, purpose: Purpose) -> Reading:
        """The frames that the options ask for."""
        with reading(address.file):
            files = address.file, *companions(address, options)
            versions = [settled_version(file) if file.exists() else None for file in files]
            # An open HDF5 file would shut its writers out. It and a bag are read a part at a time anyway.
            if (
                None in versions
                or is_bag(address.file)
                or any(h5py.is_hdf5(local_copy(file)) for file in files if file.is_file())
            ):
                return _read_once(address, options, purpose)
            key = os.getpid(), address, versions, replace(options, frames=None), purpose
            if (last := self._last) is None or last[0] != key:
                self._last = last = None  # first, or both files would be in memory
                self._last = last = key, _Open(address, options, purpose)
            with (opening := last[1]).lock:
                return opening.source.read(wanted_frames(opening.source, options))


_PARTS = _PartReader()


class InputFrames(Sequence[Reading]):
    """An input's frames, each read when it is asked for. It can be pickled, and used after a fork."""

    def __init__(self, address: AddressLike, options: ReadOptions, purpose: Purpose) -> None:
        address = Address.parse(address)
        opening = _Open(address, options, purpose)
        self._wanted = wanted_frames(opening.source, options) or range(opening.count)
        self._count, self._options, self._purpose = opening.count, options, purpose
        self._address = replace(address, file=as_path(abspath(address.file)))
        self._open: _Open | None = opening if opening.count > 1 else None

    def __len__(self) -> int:
        return len(self._wanted)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'frame')} of {self._address}>"

    def close(self) -> None:
        """Let go of the file, so that it can be written. The next frame opens it again."""
        self._open = None

    @overload
    def __getitem__(self, at: int) -> Reading: ...
    @overload
    def __getitem__(self, at: slice) -> "InputFrames": ...
    def __getitem__(self, at: int | slice) -> "Reading | InputFrames":
        if isinstance(at, slice):
            part = object.__new__(InputFrames)
            vars(part).update(vars(self), _wanted=self._wanted[at])
            return part
        if not -len(self) <= index(at) < len(self):
            raise IndexError(f"There is no frame {at} among the {len(self):,} of {self._address}.")
        frame, opening = self._wanted[at], self._open
        if opening is None or opening.pid != os.getpid():
            opening = self._open = None  # first, or HDF5 would share the parent's open file
            opening = _Open(self._address, self._options, self._purpose)
            if opening.count != self._count:
                cause = f"It had {counted(self._count, 'frame')}, and now has {opening.count:,}."
                raise FileError(cause, "Call voxtool.frames again.", self._address.file)
            self._open = opening if self._count > 1 else None  # a dataset may have a million such files
        with opening.lock, reading(self._address.file):
            return opening.source.read(range(frame, frame + 1))


def frames(path: AddressLike, **options: Any) -> InputFrames:
    """A lazy sequence of an input's single frames, each as `read` gives it. The keywords are `read`'s."""
    purpose = _purpose(options)
    return InputFrames(path, ReadOptions.from_keywords(options), purpose)
