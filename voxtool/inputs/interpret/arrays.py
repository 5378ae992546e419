"""Whole arrays that are not coordinates: features and weights."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import xxhash

from voxtool.core.dtypes import bfloat16
from voxtool.core.errors import DataError
from voxtool.inputs.address import Address
from voxtool.inputs.formats import open_node
from voxtool.inputs.formats.files import reading
from voxtool.inputs.interpret.choose import choose_array
from voxtool.inputs.interpret.columns import FEATURE_NAMES
from voxtool.inputs.options import NO_OPTIONS, ReadOptions
from voxtool.inputs.tree import Node, listing


@dataclass(frozen=True, eq=False)
class NamedArray:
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


def source_of(file: Path, node: Node) -> str:
    """The `source` attribute: no folders, so that a result does not depend on where its input lay."""
    return str(Address(Path(file.name), node.path))


def value_type(node: Node) -> np.dtype:
    """The type of a numeric array's values in memory."""
    dtype = node.dtype.newbyteorder("=")
    if dtype.kind in "iu" and dtype.itemsize == 2 and node.attribute("dtype") == "bfloat16":
        return bfloat16()
    return np.dtype(dtype.name) if dtype.metadata else dtype


def read_numbers(node: Node) -> np.ndarray:
    """A numeric array's values; or a table's numeric columns, side by side."""
    is_flat_table = node.is_table and (node.shape is None or len(node.shape) == 1)
    if is_flat_table and (parts := [member.read() for member in node.members() if member.is_numeric]):
        return np.hstack([part.reshape(len(part), prod(part.shape[1:])) for part in parts])
    if not node.is_numeric:
        raise DataError(node.fault or f"{node} is not numbers.\nName another array.")
    values = node.read()
    return values.view(value_type(node)) if node.dtype.kind in "iu" else values


def stored_batch_ids(coordinates: Node) -> np.ndarray | None:
    """The frames' names, where the coordinates belong to a voxtool result that has them."""
    group = coordinates.parent
    outer = group and group.parent and group.parent.parent
    if outer and outer.attribute("kind") == "network":  # it keeps them once, for all its layers
        group = outer
    if not (group and group.is_result and (stored := group.find("batch_ids"))):
        return None
    return stored.read().astype("S") if stored.dtype.kind == "S" else read_numbers(stored)


def _array_in(start: Node, names: Sequence[str]) -> Node:
    return start if start.is_table else choose_array(start, names, f"the {names[0]}")


def read_array(address: "Address | str | Path", names: Sequence[str] = ("weights", "weight")) -> NamedArray:
    """The named array; else the one called one of `names`; else the file's only numeric array."""
    address = Address.parse(address)
    with reading(address.file), ExitStack() as stack:
        node = _array_in(open_node(address, NO_OPTIONS, stack), names)
        array = read_numbers(node)
        array = np.asarray(array.T if node.is_from_matlab else array, order="C")
        where = Address(address.file, node.path)
        return NamedArray(array, where, source_of(address.file, node), fingerprint(array))


def find_features(
    coordinates: Node, file: Path, options: ReadOptions, stack: ExitStack
) -> tuple[Path, Node] | None:
    """The features that go with `coordinates`, and their file."""
    holder = coordinates if coordinates.is_table or coordinates.is_group else coordinates.parent
    if options.features is None:
        if holder and holder.is_result and coordinates.name != "coords":
            return None
        beside = [holder, coordinates.parent] if coordinates.is_table else [holder]
        found = (node for group in beside if group for name in FEATURE_NAMES for node in group.called(name))
        usable = (node for node in found if node.is_numeric or node.is_ragged or node.is_broken)
        return next(((file, node) for node in usable if node is not coordinates), None)
    if not options.features or (options.features.isdecimal() and options.columns and coordinates.is_numeric):
        return None  # none, or a column that is found with the rows
    starts = [coordinates.root] if options.features.startswith("/") else [holder, coordinates.root]
    for start in starts:
        if start and (node := start.find(options.features)):
            return file, node if node.is_ragged else _array_in(node, FEATURE_NAMES)
    address = Address.parse(options.features)
    if not address.file.exists():
        raise DataError(
            f"--features {options.features} is neither a file nor in the input, which holds "
            f"{listing(coordinates.root.walk())}.\nWrite /path for the input's own, or FILE::/path."
        )
    with reading(address.file):
        return address.file, _array_in(open_node(address, NO_OPTIONS, stack), FEATURE_NAMES)
