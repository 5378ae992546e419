"""What a file holds, and how voxtool would read it."""

from contextlib import suppress
from dataclasses import dataclass

from voxtool.core.errors import VoxtoolError
from voxtool.core.geometry import Shape
from voxtool.inputs.address import AddressLike
from voxtool.inputs.formats import opened, recognise
from voxtool.inputs.interpret.coordinates import NeedsVoxelSizeError, coordinates_in
from voxtool.inputs.interpret.volume import Volume
from voxtool.inputs.options import NO_OPTIONS, ReadOptions
from voxtool.inputs.tree import Entry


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


def _info(entry: Entry) -> EntryInfo:
    notes = [entry.note, entry.fault.cause if entry.fault and entry.dtype.kind != "T" else ""]
    if entry.is_table:
        notes.append("columns " + ", ".join(entry.names()))
    for name in ("spatial_shape", "shape", "batch_size", "layout", "dtype", "MATLAB_class"):
        if (value := entry.attribute(name)) is not None:
            notes.append(f"{name} = {str(value)[:80]}")
    kind = "unreadable" if entry.is_broken else "voxtool result" if entry.is_result else entry.type_name
    shape = entry.members()[0].shape if entry.shape is None and entry.is_table and entry.names() else None
    return EntryInfo(entry.path, shape or entry.shape, kind, "; ".join(filter(None, notes)))


def describe(address: AddressLike, options: ReadOptions = NO_OPTIONS) -> Description:
    """List a file, and try to read it as the commands would."""
    with opened(address, options) as start:
        listed = tuple(_info(entry) for entry in start.walk() if not entry.is_group or entry.is_result)
        found = Description(recognise(start.root.file), listed)
        try:
            try:
                found.reading = coordinates_in(start, options).description
            except NeedsVoxelSizeError:
                found.reading = coordinates_in(start, options, True).description + "; needs --voxel-size"
        except VoxtoolError as error:
            found.problem = error.command_message
        with suppress(VoxtoolError):
            found.volume = Volume(start).description
    return found
