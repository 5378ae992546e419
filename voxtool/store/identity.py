"""Which job wrote an output, and so whether another may replace it."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import h5py

from voxtool.core.errors import FileError, OptionError, worded
from voxtool.inputs.address import Address
from voxtool.inputs.formats.checksums import read_checksums
from voxtool.inputs.formats.hdf5 import open_hdf5, read_attribute
from voxtool.inputs.links import with_sources
from voxtool.remote import paths
from voxtool.store.origins import has_origin
from voxtool.store.safe import check_target
from voxtool.store.schema import GENERATOR, of_values
from voxtool.store.stored import is_result, open_group, result_type

Overwrite = Literal["same-values", "same-job", "same-source", "always"]
"""Which existing output may be replaced. Each asks less than the one before: the same source, options and
values; the same options, on the same data or on the same files; the same source's name; nothing."""

_FORCE = worded(lambda option: f"Choose another output, or replace it with {option('force', True)}.")
_LONGEST_SHOWN = 80
_OTHER_FORMATS = re.compile(
    r"\.(np[yz]|pth?|pkl|pickle|safetensors|zarr|parquet|feather|arrow|bin|ply|pcd|la[sz]|txt|[ct]sv|xyz|pts"
    r"|jsonl?|gz|zip|zst|png)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Identity:
    """The attributes that say where a result came from. A result made in Python has no options."""

    kind: str
    source: str
    options: str
    source_checksum: str = ""
    compression: str = "none"
    generator: str = field(default=GENERATOR, compare=False)
    model_checksum: str = field(default="", compare=False)
    """That of the model that made the result, which `source_checksum` covers too."""

    @classmethod
    def of(cls, attrs: Mapping[str, Any]) -> "Identity":
        """From a result group's attributes."""
        return cls(*(str(attrs.get(item.name) or "") for item in fields(cls)))

    def differences(self, new: "Identity", ignoring: Iterable[str] = ()) -> str:
        """This stored result's options where they differ from a `new` one's, in words; "" if none do."""
        try:
            before, after = _parsed(self.options), _parsed(new.options)
        except (TypeError, ValueError):
            return self.options
        # Version 0.1.0 did not record whether the reduction had been left to the default.
        ignored = {*ignoring, *["majority"] * (self.generator == "voxtool 0.1.0")}
        names = sorted(
            name for name in (before | after).keys() - ignored if before.get(name) != after.get(name)
        )
        shown = {name: json.dumps(before[name]) if name in before else "unset" for name in names}
        return ", ".join(
            name if len(value) > _LONGEST_SHOWN else f"{name} {value}" for name, value in shown.items()
        )


def _parsed(options: str) -> dict[str, Any]:
    """At any depth, an option that is null is the same as one that is left out."""
    return dict(json.loads(options or "{}", object_hook=_without_unset))


def _without_unset(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def source_name(path: str | os.PathLike[str], dataset: str | None = None) -> str:
    """The `source` attribute: the input's base name, and the dataset's path where it has one."""
    name = os.path.basename(path)
    return f"{name}::{dataset}" if dataset and dataset != "/" else name


def options_text(options: Mapping[str, Any]) -> str:
    """The `options` attribute: JSON that is equal for equal options. Unset ones are left out."""
    return json.dumps(_without_unset(options), sort_keys=True, separators=(",", ":"), default=_plain)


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
    other_files: Iterable[Address] = (),
) -> dict[str, str] | None:
    """Refuse an output that a job with this identity must not write. It also reads the `other_files`.

    For "same-values", this returns the checksums that the new result must have: see `check_values`.
    """
    address = Address.parse(output)
    if address.path.encode(errors="replace").decode() != address.path:
        raise OptionError("The group's name is not UTF-8.", "Choose another name.", address)
    if (status := check_target(address.file)) is None:
        if overwrite != "always":
            _check_suffix(address.file)
        return None
    inputs = list(inputs)
    is_same_input = overwrite == "same-job" and bool(inputs) and has_origin(address, inputs)
    read_here = [given for given in with_sources([*inputs, *other_files]) if _is_file(given, status)]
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
                obstacle, values = _obstacle(file, identity, overwrite, is_same_input)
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
            obstacle, values = _obstacle(file.get(address.path), identity, overwrite, is_same_input)
    if obstacle:
        raise FileError(f"{address} exists, and {obstacle}.", _FORCE)
    return values


def _is_file(address: Address, status: os.stat_result) -> bool:
    return paths.exists(address.file) and os.path.samestat(status, paths.stat(address.file))


def _check_suffix(file: Path) -> None:
    if _OTHER_FORMATS.fullmatch(file.suffix):
        raise OptionError(
            f"{file} would be an HDF5 file, although its name ends in {file.suffix}.",
            lambda option: f"End the name in .h5, or keep it with {option('force', True)}.",
        )


def check_values(address: Address, required: Mapping[str, str] | None, checksums: Mapping[str, str]) -> None:
    """Finish `check_output`, once the new result's checksums are known."""
    if required is not None and of_values(required) != of_values(checksums):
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


def _obstacle(
    node: h5py.HLObject | None, new: Identity, overwrite: Overwrite, is_same_input: bool
) -> tuple[str, dict[str, str] | None]:
    """Why `node` may not be replaced, if so; and its checksums, if those must decide."""
    if (old := _identity(node)) is None:
        return "is not a voxtool result", None
    if old.source != new.source:
        return f"was made from {old.source or 'arrays in Python'}", None
    if old.kind != new.kind:
        return f"holds a result of `{old.kind}`", None
    if overwrite != "same-source" and (changes := old.differences(new)):
        return f"was made with other options ({changes})", None
    is_other_data = new.source_checksum not in ("", old.source_checksum)
    if overwrite == "same-job" and is_other_data and not is_same_input:
        return f"was made from other data, which was also called {old.source}", None
    if added := _added_members(node, list(checksums := read_checksums(node))):
        return f"holds more than the result: {', '.join(added[:5])}", None
    return "", checksums if overwrite == "same-values" else None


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
