"""What a file holds, and how voxtool would read it."""

from contextlib import suppress
from dataclasses import dataclass

from voxtool.core.errors import VoxtoolError
from voxtool.core.geometry import Shape
from voxtool.inputs.address import Address, AddressLike
from voxtool.inputs.api import frames_in, wanted_frames
from voxtool.inputs.formats import find_entry, opened, recognise
from voxtool.inputs.interpret.choose import ManyFramesError
from voxtool.inputs.interpret.coordinates import NeedsVoxelSizeError, Purpose
from voxtool.inputs.interpret.series import is_pattern
from voxtool.inputs.interpret.topics import BAG_FRAMES, TopicFrames
from voxtool.inputs.interpret.volume import Volume
from voxtool.inputs.options import NO_OPTIONS, ReadOptions
from voxtool.inputs.tree import Entry

_MANY_FRAMES = 200
"""Of more frames than this, only the first is read."""


@dataclass(frozen=True)
class EntryInfo:
    """One array, table or column."""

    path: str
    shape: Shape | None
    dtype: str
    note: str


@dataclass
class Description:
    """A file that voxtool did not write."""

    format: str
    datasets: tuple[EntryInfo, ...]
    reading: str | None = None
    """How its coordinates would be read."""
    problem: str | None = None
    """Why they cannot be, with these options."""
    volume: str | None = None
    """What `nonzero` would take."""


def _series_size(entry: Entry | None) -> int:
    """How many entries this one stands for; 0 if only for itself."""
    if entry is None:
        return 0
    outer = _series_size(entry.parent)
    return entry.series[1] * (outer or 1) if entry.series else outer


def _info(entry: Entry) -> EntryInfo:
    notes = [entry.note, entry.fault.cause if entry.fault and entry.dtype.kind != "T" else ""]
    if count := _series_size(entry):
        notes.insert(0, f"{count:,} of them, such as {entry.path}")
    if entry.is_table:
        notes.append("columns " + ", ".join(entry.names()))
    for name in ("spatial_shape", "shape", "batch_size", "layout", "dtype", "MATLAB_class"):
        if (value := entry.attribute(name)) is not None:
            notes.append(f"{name} = {str(value)[:80]}")
    kind = "unreadable" if entry.is_broken else "voxtool result" if entry.is_result else entry.type_name
    shape = entry.members()[0].shape if entry.shape is None and entry.is_table and entry.names() else None
    return EntryInfo(entry.pattern, shape or entry.shape, kind, "; ".join(filter(None, notes)))


def _how_read(root: Entry, path: str, options: ReadOptions, as_points: bool = False) -> str:
    try:
        source = frames_in(root, path, options, Purpose(as_points))
        most = BAG_FRAMES if isinstance(source, TopicFrames) else _MANY_FRAMES
        if options.frames is None and source.frame_count > most:
            return f"{source.frame_count:,} frames, the first as {source.read(range(1)).description}"
        return source.read(wanted_frames(source, options)).description
    except NeedsVoxelSizeError:
        return _how_read(root, path, options, as_points=True) + "; needs --voxel-size"


def describe(address: AddressLike, options: ReadOptions = NO_OPTIONS) -> Description:
    """List a file, and try to read it as the commands would."""
    address = Address.parse(address)
    with opened(Address(address.file), options) as root:
        start = root if is_pattern(root, address.path) else find_entry(root, address.path)
        listed = tuple(_info(entry) for entry in start.walk() if not entry.is_group or entry.is_result)
        found = Description(recognise(root.file), listed)
        with suppress(VoxtoolError):
            found.volume = Volume(start).description
        try:
            found.reading = _how_read(root, address.path, options)
        except VoxtoolError as error:
            found.problem = error.command_message
            if isinstance(error, ManyFramesError) and not is_pattern(root, address.path):
                with suppress(VoxtoolError):
                    how = _how_read(root, error.pattern, options)
                    found.reading, found.problem = f"{how}; needs the address 'FILE::{error.pattern}'", None
    return found
