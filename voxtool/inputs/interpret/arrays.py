"""Whole arrays that are not coordinates: features and weights."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import xxhash

from voxtool.core.dtypes import bfloat16
from voxtool.core.errors import DataError
from voxtool.inputs.address import Address, AddressLike
from voxtool.inputs.formats import opened
from voxtool.inputs.interpret.choose import choose_array
from voxtool.inputs.interpret.columns import is_row_index
from voxtool.inputs.options import NO_OPTIONS, ReadOptions
from voxtool.inputs.tree import Entry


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


def as_value_type(entry: Entry, values: np.ndarray) -> np.ndarray:
    """Some of `entry`'s values, in their type in memory."""
    return (
        values.view(value_type(entry)) if entry.dtype.kind in "iu" and values.dtype.kind in "iu" else values
    )


def is_whole(values: np.ndarray) -> bool:
    """Whether every value is a whole number. Points show what they are in their first few."""
    if values.dtype.kind != "f":
        return True
    step = max((1 << 16) // max(prod(values.shape[1:]), 1), 1)
    parts = (values[start : start + step] for start in range(0, len(values), step))
    with np.errstate(invalid="ignore"):
        return all((part - np.floor(part) == 0).all() for part in parts)


def read_numbers(entry: Entry) -> np.ndarray:
    """A numeric array's values; or a table's numeric columns, side by side."""
    is_flat_table = entry.is_table and (entry.shape is None or entry.rank == 1)
    members = [member for member in entry.members() if not is_row_index(member)] if is_flat_table else []
    if parts := [member.read() for member in members if member.is_numeric]:
        return np.hstack([part.reshape(len(part), prod(part.shape[1:])) for part in parts])
    if not entry.is_numeric:
        raise entry.fault or DataError(f"{entry} is not numbers.", "Name another array.")
    return as_value_type(entry, entry.read())


def result_of(coordinates: Entry) -> Entry | None:
    """The voxtool result that the coordinates belong to. One with layers or outputs speaks for them."""
    group = coordinates.parent
    outer = group and group.parent and group.parent.parent
    if outer and outer.attribute("kind") in ("network", "infer"):
        group = outer
    return group if group and group.is_result else None


def stored_batch_ids(coordinates: Entry) -> np.ndarray | None:
    """The frames' names, where the coordinates belong to a voxtool result that has them."""
    if not ((result := result_of(coordinates)) and (stored := result.find("batch_ids"))):
        return None
    return stored.read().astype("S") if stored.dtype.kind == "S" else read_numbers(stored)


def read_array(
    address: AddressLike, names: Sequence[str] = ("weights", "weight"), options: ReadOptions = NO_OPTIONS
) -> NamedArray:
    """The named array; else the one called one of `names`; else the file's only numeric array."""
    with opened(address, options) as start:
        array = read_numbers(
            entry := start if start.is_table else choose_array(start, names, f"the {names[0]}")
        )
        array = np.asarray(array.T if entry.is_from_matlab else array, order="C")
        return NamedArray(array, entry.address, entry.source, fingerprint(array))
