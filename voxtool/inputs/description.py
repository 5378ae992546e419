"""What a file holds, and how voxtool would read it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from voxtool.core.errors import VoxtoolError
from voxtool.core.geometry import Shape
from voxtool.inputs.address import Address
from voxtool.inputs.formats import open_node, recognise
from voxtool.inputs.formats.files import read_head, reading
from voxtool.inputs.interpret.coordinates import NeedsVoxelSizeError, read_coordinates
from voxtool.inputs.interpret.volume import open_volume
from voxtool.inputs.options import NO_OPTIONS, ReadOptions
from voxtool.inputs.tree import Node


@dataclass(frozen=True)
class DatasetInfo:
    """One array, table or column."""

    path: str
    shape: Shape | None
    dtype: str
    note: str


@dataclass(frozen=True)
class Description:
    """A file that voxtool did not write."""

    format: str
    datasets: tuple[DatasetInfo, ...]
    reading: str | None
    """How its coordinates would be read."""
    problem: str | None
    """Why they cannot be, with these options."""
    volume: str | None
    """What `nonzero` would take."""


def _info(node: Node) -> DatasetInfo:
    notes = [node.note, (node.fault or "").partition("\n")[0] if node.dtype.kind != "T" else ""]
    if node.is_table:
        notes.append("columns " + ", ".join(node.names()))
    for name in ("spatial_shape", "shape", "batch_size", "layout", "dtype", "MATLAB_class"):
        if (value := node.attribute(name)) is not None:
            notes.append(f"{name} = {str(value)[:80]}")
    kind = "unreadable" if node.is_broken else "voxtool result" if node.is_result else node.type_name
    shape = node.shape
    if node.is_table and shape is None and node.names():
        shape = node.members()[0].shape
    return DatasetInfo(node.path, shape, kind, "; ".join(filter(None, notes)))


def _attempt(read: Callable[[], str], file: Path) -> tuple[str | None, str | None]:
    try:
        return read(), None
    except VoxtoolError as error:
        return None, str(error).removeprefix(f"{file}: ")


def describe(address: "Address | str | Path", options: ReadOptions = NO_OPTIONS) -> Description:
    """List a file, and try to read it as the commands would."""
    address = Address.parse(address)
    with reading(address.file), ExitStack() as stack:
        name = recognise(address.file, read_head(address.file))
        nodes = open_node(address, options, stack).walk()
        datasets = tuple(_info(node) for node in nodes if not node.is_group or node.is_result)

    def coordinates() -> str:
        try:
            return read_coordinates(address, options).description
        except NeedsVoxelSizeError:
            return read_coordinates(address, options, as_points=True).description + "; needs --voxel-size"

    def volume() -> str:
        with open_volume(address, options) as opened:
            return opened.description

    return Description(
        name, datasets, *_attempt(coordinates, address.file), _attempt(volume, address.file)[0]
    )
