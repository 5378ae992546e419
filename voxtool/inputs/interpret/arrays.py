"""Whole arrays that are not coordinates: features and weights."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import xxhash

from voxtool.core.dtypes import bfloat16
from voxtool.core.errors import DataError
from voxtool.inputs.address import Address, AddressLike
from voxtool.inputs.formats import open_entry, opened
from voxtool.inputs.formats.files import reading
from voxtool.inputs.interpret.choose import choose_array
from voxtool.inputs.interpret.columns import FEATURE_NAMES
from voxtool.inputs.options import NO_OPTIONS, ReadOptions
from voxtool.inputs.tree import Entry, listing


class NamedArray(NamedTuple):
    """An array, and where it came from."""

    array: np.ndarray
    address: Address
    source: str
    checksum: str


def fingerprint(*parts: object) -> str:
    """A checksum of arrays, with their types and shapes, and of plain values."""
    digest = xxhash.xxh3_64()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype.name}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            digest.update(ascii(part).encode())
    return digest.hexdigest()


def value_type(entry: Entry) -> np.dtype:
    """The type of a numeric array's values in memory."""
    dtype = entry.dtype.newbyteorder("=")
    if dtype.kind in "iu" and dtype.itemsize == 2 and entry.attribute("dtype") == "bfloat16":
        return bfloat16()
    return np.dtype(dtype.name) if dtype.metadata else dtype


def read_numbers(entry: Entry) -> np.ndarray:
    """A numeric array's values; or a table's numeric columns, side by side."""
    is_flat_table = entry.is_table and (entry.shape is None or entry.rank == 1)
    if is_flat_table and (parts := [member.read() for member in entry.members() if member.is_numeric]):
        return np.hstack([part.reshape(len(part), prod(part.shape[1:])) for part in parts])
    if not entry.is_numeric:
        raise entry.fault or DataError(f"{entry} is not numbers.", "Name another array.")
    values = entry.read()
    return values.view(value_type(entry)) if entry.dtype.kind in "iu" else values


def stored_batch_ids(coordinates: Entry) -> np.ndarray | None:
    """The frames' names, where the coordinates belong to a voxtool result that has them."""
    group = coordinates.parent
    outer = group and group.parent and group.parent.parent
    if outer and outer.attribute("kind") == "network":  # it keeps them once, for all its layers
        group = outer
    if not (group and group.is_result and (stored := group.find("batch_ids"))):
        return None
    return stored.read().astype("S") if stored.dtype.kind == "S" else read_numbers(stored)


def _array_in(start: Entry, names: Sequence[str]) -> Entry:
    return start if start.is_table else choose_array(start, names, f"the {names[0]}")


def read_array(
    address: AddressLike, names: Sequence[str] = ("weights", "weight"), options: ReadOptions = NO_OPTIONS
) -> NamedArray:
    """The named array; else the one called one of `names`; else the file's only numeric array."""
    with opened(address, options) as start:
        array = read_numbers(entry := _array_in(start, names))
        array = np.asarray(array.T if entry.is_from_matlab else array, order="C")
        return NamedArray(array, entry.address, entry.source, fingerprint(array))


def find_features(coordinates: Entry, options: ReadOptions) -> Entry | None:
    """The features that go with `coordinates`, which may be in another file."""
    holder = coordinates if coordinates.is_table or coordinates.is_group else coordinates.parent
    root, named = coordinates.root, options.features
    if named is None:
        if holder and holder.is_result and coordinates.name != "coords":
            return None
        beside = filter(None, [holder, coordinates.parent] if coordinates.is_table else [holder])
        found = (entry for group in beside for name in FEATURE_NAMES for entry in group.called(name))
        usable = (entry for entry in found if entry.is_numeric or entry.is_ragged or entry.is_broken)
        return next((entry for entry in usable if entry is not coordinates), None)
    if not named or (named.isdecimal() and options.columns and coordinates.is_numeric):
        return None  # none, or a column that is found with the rows
    for start in [root] if named.startswith("/") else [holder, root]:
        if start and (entry := start.find(named)):
            return entry if entry.is_ragged else _array_in(entry, FEATURE_NAMES)
    if not (address := Address.parse(named)).file.exists():
        cause = f"is neither a file nor in the input, which holds {listing(root.walk())}."
        remedy = "Write /path for the input's own, or FILE::/path."
        raise DataError(lambda option: f"{option('features', named)} {cause}", remedy)
    with reading(address.file):
        start = open_entry(address, ReadOptions(encoding=options.encoding), root.stack)
        return _array_in(start, FEATURE_NAMES)
