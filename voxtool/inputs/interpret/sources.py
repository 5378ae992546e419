"""Finding what goes with the coordinates: the features and labels, in the input or in other files."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from voxtool.core.errors import DataError, FileError
from voxtool.core.urls import is_url
from voxtool.inputs.address import Address, AddressLike
from voxtool.inputs.formats import find_entry, folder_files, open_beside, stem_of
from voxtool.inputs.formats.files import reading
from voxtool.inputs.interpret import columns
from voxtool.inputs.interpret.arrays import read_numbers
from voxtool.inputs.interpret.choose import choose_array
from voxtool.inputs.interpret.columns import FEATURE_NAMES, LABEL_NAMES
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry, listing
from voxtool.remote import paths

_STEM = "{stem}"


def split_sources(text: str | None) -> list[str]:
    """The names in `A,B`. A file may have commas in its own."""
    if not text or paths.isfile(text.partition("::")[0]):
        return [text] if text else []
    return [name.strip() for name in text.split(",") if name.strip()]


def locate_source(source: str, input_file: Path) -> Address:
    """The file that an option names. `{stem}` is the input's, and makes a path relative to its folder."""
    if _STEM not in source:
        return Address.parse(source)
    address, stem = Address.parse(source), stem_of(input_file)
    file, path = (str(part).replace(_STEM, stem) for part in (address.file, address.path))
    return Address(paths.as_path(paths.normpath(file if is_url(file) else input_file / ".." / file)), path)


def companions(address: AddressLike, options: ReadOptions) -> list[Path]:
    """The other files that reading `address` takes, found without opening any. They may be missing."""
    file, sources = Address.parse(address).file, [*split_sources(options.features), options.labels]
    named = ((source, locate_source(source, file).file) for source in filter(None, sources))
    return [*folder_files(file), *(path for source, path in named if _STEM in source or path.is_file())]


def _array_in(start: Entry, names: Sequence[str]) -> Entry:
    if start.is_ragged:
        return start
    if not start.is_table:
        return choose_array(start, names, f"the {names[0]}")
    if names is LABEL_NAMES and (found := [column for name in names for column in start.called(name)]):
        return found[0]
    values = read_numbers(start)
    side_by_side = Entry(start.name, start.parent, values.shape, values.dtype, partial(values.view))
    side_by_side.root = start.root
    return side_by_side


def find_source(
    coordinates: Entry, table: Entry | None, option: str, source: str, options: ReadOptions
) -> Entry:
    """What `source`, the value of `option`, names: a column of `table`, a path in the input, or a file."""
    root, names = coordinates.root, LABEL_NAMES if option == "labels" else FEATURE_NAMES
    is_column = table and not source.startswith("/") and table.called(source)
    if table and (is_column or (table.is_table and source.isdecimal() and not root.find(source))):
        found = columns.column(table, source)
        return _array_in(found, names) if found.is_group or found.is_table else found
    for start in [root] if source.startswith("/") else [table, coordinates.parent, root]:
        if start and _STEM not in source and (entry := start.find(source)):
            return _array_in(entry, names)
    address = locate_source(source, root.file)
    if address.file.exists():
        with reading(address.file):
            return _array_in(
                find_entry(open_beside(root, address.file, options, option == "labels"), address.path), names
            )
    if _STEM in source or address.file.suffix:
        cause = f"The file of its {option}, {address.file}, does not exist."
        raise FileError(cause, lambda flag: f"Put it there, or correct {flag(option)}.")
    held = listing(table.names() if table and table.is_table else root.walk())
    raise DataError(
        lambda flag: f"{flag(option, source)} is neither a file nor in the input, which holds {held}.",
        "Name a column, /path for the input's own, or FILE::/path.",
    )


def usual_features(coordinates: Entry, is_scene: bool) -> list[Entry]:
    """The features that lie beside `coordinates` under a usual name, which in a scene is also `color`."""
    holder = coordinates if coordinates.is_table or coordinates.is_group else coordinates.parent
    if holder and holder.is_result and coordinates.name != "coords":
        return []
    names = (*FEATURE_NAMES, "color") if is_scene else FEATURE_NAMES
    beside = filter(None, [holder, coordinates.parent] if coordinates.is_table else [holder])
    found = (entry for group in beside for name in names for entry in group.called(name))
    usable = (entry for entry in found if entry.is_numeric or entry.is_ragged or entry.is_broken)
    return next(([entry] for entry in usable if entry.path != coordinates.path), [])


def stored_with(coordinates: Entry, name: str) -> Entry | None:
    """The voxels' `labels` or `core`, where the coordinates belong to a voxtool result that has them."""
    group = coordinates.parent
    return group.find(name) if group and group.is_result and coordinates.name == "coords" else None
