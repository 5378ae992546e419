"""Which job wrote an output, and so whether another may replace it."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import PurePosixPath
from typing import Any, Literal

import h5py

from voxtool.core.errors import FileError, OptionError, worded
from voxtool.core.warnings import warn
from voxtool.inputs.address import Address
from voxtool.inputs.formats.hdf5 import open_hdf5, read_attribute
from voxtool.inputs.formats.numpy_files import scene_files
from voxtool.inputs.links import with_sources
from voxtool.store.safe import check_target
from voxtool.store.stored import is_result, open_group, read_checksums, result_type

Overwrite = Literal["same-values", "same-job", "same-source", "always"]
"""Which existing output may be replaced. Each asks less than the one before: the same source, options and
values; the same source and options; the same source; nothing."""

_FORCE = worded(lambda option: f"Choose another output, or replace it with {option('force', True)}.")
_LOOKUP = re.compile(r"^point_(voxels|batch)$|(^|/)frame_starts/")
"""The datasets that the same result lacks, if voxtool 0.1 stored it."""


@dataclass(frozen=True)
class Identity:
    """The attributes that say where a result came from. A result made in Python has no options."""

    kind: str
    source: str
    options: str
    source_checksum: str = ""
    compression: str = "none"

    @classmethod
    def of(cls, attrs: Mapping[str, Any]) -> "Identity":
        """From a result group's attributes."""
        return cls(*(str(attrs.get(item.name) or "") for item in fields(cls)))


def source_name(path: str | os.PathLike[str], dataset: str | None = None) -> str:
    """The `source` attribute: the input's base name, and the dataset's path where it has one."""
    name = os.path.basename(path)
    return f"{name}::{dataset}" if dataset and dataset != "/" else name


def options_text(options: Mapping[str, Any]) -> str:
    """The `options` attribute: JSON that is equal for equal options. Unset ones are left out."""
    given = {name: value for name, value in options.items() if value is not None}
    return json.dumps(given, sort_keys=True, separators=(",", ":"), default=_plain)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def read_identity(output: "str | os.PathLike[str] | Address") -> Identity | None:
    """The identity of the result at `output`; None if it is missing, unreadable or something else."""
    try:
        with open_group(Address.parse(output)) as node:
            return _identity(node)
    except FileError:
        return None


def _identity(node: h5py.HLObject) -> Identity | None:
    if not is_result(node):
        return None
    result_type(node)
    return Identity.of({item.name: read_attribute(node, item.name) for item in fields(Identity)})


def check_output(
    output: "str | os.PathLike[str] | Address",
    identity: Identity,
    overwrite: Overwrite = "same-job",
    inputs: Iterable[Address] = (),
) -> str | None:
    """Refuse an output that a job with this identity must not write.

    For "same-values", this returns the `checksums` attribute that the new result must have: see
    `check_values`.
    """
    address = Address.parse(output)
    if address.path.encode(errors="replace").decode() != address.path:
        raise OptionError("The group's name is not UTF-8.", "Choose another name.", address)
    if (status := check_target(address.file)) is None:
        return None
    inputs = with_sources(inputs)
    read_here = [given for given in inputs if _is_file(given, status)]
    for given in read_here:
        if f"{given.path}/".startswith(f"{address.path.rstrip('/')}/"):
            raise FileError(
                f"{address} would replace the input, {given}.",
                f"Choose another output, or add a new group to the file with -o {address.file}::/NAME.",
            )
    if address.path == "/":
        if overwrite == "always":
            return None
        try:
            with open_hdf5(address.file) as file:
                obstacle, values = _obstacle(file, identity, overwrite)
                if not obstacle and overwrite == "same-job" and _are_older(inputs, status):
                    _warn_of_namesake(address, read_attribute(file, "source_checksum"), identity)
        except FileError:
            obstacle, values = "is not a result that this voxtool can read", None
    else:
        with open_hdf5(address.file) as file:
            if not _exists(file, address.path):
                return None
            if read_here and not is_result(file.get(address.path)):  # It may be features, or a column.
                raise FileError(f"{address.path} is part of the input.", "Name a new group as the output.")
            if owner := _owner(file, address.path):
                raise FileError(
                    f"{address.path} is part of the result at {owner}.", "Name a new group as the output."
                )
            if overwrite == "always":
                return None
            obstacle, values = _obstacle(file.get(address.path), identity, overwrite)
    if obstacle:
        raise FileError(f"{address} exists, and {obstacle}.", _FORCE)
    return values


def _is_file(address: Address, status: os.stat_result) -> bool:
    return os.path.exists(address.file) and os.path.samestat(status, os.stat(address.file))


def _are_older(inputs: list[Address], output: os.stat_result) -> bool:
    """Whether there are inputs, and none has changed since the output was written."""
    files = [path for file in {given.file for given in inputs} for path in (file, *scene_files(file))]
    try:
        return bool(files) and all(path.stat().st_ctime_ns < output.st_mtime_ns for path in files)
    except OSError:
        return False


def _warn_of_namesake(address: Address, old_checksum: str | None, new: Identity) -> None:
    """A `source` has no folder. If the input is as it was, other data came from another file of its name."""
    if old_checksum and new.source_checksum and old_checksum != new.source_checksum:
        cause = f"This replaces a result of other data, which was also called {new.source}."
        warn(cause, "To keep both, give each input an output of its own.", address)


def check_values(address: Address, required: str | None, checksums: str) -> None:
    """Finish `check_output`, once the new result's checksums are known."""
    if required in (None, checksums):
        return
    older = {path: value for path, value in json.loads(checksums).items() if not _LOOKUP.search(path)}
    if required != json.dumps(older):
        raise FileError(f"{address} exists, and holds other values.", _FORCE)


def _exists(file: h5py.File, path: str) -> bool:
    """Whether anything is at `path`. Every step of the way must be a real group of this file, or absent."""
    group, (*parents, last) = file, path.strip("/").split("/")
    for name in parents:
        if (link := group.get(name, getlink=True)) is None:
            return False
        where = f"{group.name.rstrip('/')}/{name}"
        if not isinstance(link, h5py.HardLink):
            target = f"{link.filename}::{link.path}" if isinstance(link, h5py.ExternalLink) else link.path
            raise FileError(f"{where} is a link to {target}.", "Name the output by its real path.")
        if not isinstance(group := group[name], h5py.Group):
            raise FileError(f"{where} is not a group, so {path} cannot be added.", "Choose another path.")
    return group.get(last, getlink=True) is not None


def _owner(file: h5py.File, path: str) -> str | None:
    """The result above `path` that would be left broken if `path` were replaced."""
    for parent in PurePosixPath(path).parents:
        if is_result(group := file[str(parent)]):
            below = PurePosixPath(path).relative_to(parent)
            if any(PurePosixPath(name).is_relative_to(below) for name in read_checksums(group)):
                return str(parent)
    return None


def _obstacle(node: h5py.HLObject | None, new: Identity, overwrite: Overwrite) -> tuple[str, str | None]:
    """Why `node` may not be replaced, if so; and its checksums, if those must decide."""
    if (old := _identity(node)) is None:
        return "is not a voxtool result", None
    if old.source != new.source:
        return f"was made from {old.source or 'arrays in Python'}", None
    if old.kind != new.kind:
        return f"holds a result of `{old.kind}`", None
    if overwrite != "same-source" and old.options != new.options:
        return f"was made with other options ({_differences(old.options, new.options)})", None
    if added := _added_members(node, list(read_checksums(node))):
        return f"holds more than the result: {', '.join(added[:5])}", None
    return "", read_attribute(node, "checksums") if overwrite == "same-values" else None


def _differences(old: str, new: str) -> str:
    try:
        before, after = dict(json.loads(old or "{}")), dict(json.loads(new or "{}"))
    except (TypeError, ValueError):
        return old
    names = sorted(name for name in before | after if before.get(name) != after.get(name))
    return ", ".join(f"{name} {json.dumps(before[name]) if name in before else 'unset'}" for name in names)


def _added_members(group: h5py.Group, datasets: list[str]) -> list[str]:
    """What was put in a result's group afterwards, and would be lost with it."""
    added = []
    for name in group:
        below = [path.removeprefix(f"{name}/") for path in datasets if path.startswith(f"{name}/")]
        if below and isinstance(inner := group.get(name), h5py.Group):
            added += [f"{name}/{path}" for path in _added_members(inner, below)]
        elif name not in datasets:
            added.append(str(name))
    return added
