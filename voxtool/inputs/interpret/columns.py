"""Named columns: a table's, or the 1-D datasets of a group."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from voxtool.core.errors import DataError
from voxtool.inputs.options import ReadOptions, advice
from voxtool.inputs.tree import Entry, listing

COORDINATE_NAMES = ("coords", "coordinates", "indices", "voxels", "points", "xyz", "data")
FEATURE_NAMES = ("features", "values")
LABEL_NAMES = ("labels", "label", "segment")
PACKED_COLOURS = ("rgb", "rgba")
SCENE_COORDINATES = "coord"
"""Pointcept's name, which counts only where none of `COORDINATE_NAMES` does."""
_UNNAMED_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")
"""What pandas and Dask call an index that has no name of its own."""


def is_row_index(column: Entry) -> bool:
    """Whether a column only numbers a data frame's rows. `reset_index` puts one called `index` first."""
    if column.name == "index" and column.parent and column.parent.is_table:
        return column.is_index or column.parent.names()[0] == "index"
    return column.is_index or bool(_UNNAMED_INDEX.fullmatch(column.name))


def length(entry: Entry) -> int | None:
    """The length of a 1-D array, which MATLAB and others store with a second axis of 1."""
    shape = entry.shape or ()
    if entry.is_table or not (len(shape) == 1 or (len(shape) == 2 and 1 in shape)):
        return None
    return shape[-1] if shape[0] == 1 else shape[0]


def are_numbers(names: Sequence[str]) -> bool:
    """Whether columns are given by position."""
    return all(name.isdecimal() for name in names)


def has_columns(entry: Entry, options: ReadOptions) -> bool:
    """Whether a table or group has the columns that were asked for, or else x and y."""
    if entry.is_table and options.columns and are_numbers(options.columns):
        return True
    found = [entry.called(name) for name in options.columns or ("x", "y")]
    return all(same and (entry.is_table or length(same[0]) is not None) for same in found)


def optional_column(table: Entry, name: str) -> Entry | None:
    """The column with a name, in any letter case."""
    found = table.called(name)
    if len(found) > 1:
        remedy = advice("Rename one, or choose with {columns}, by exact name or by number from 0.")
        raise DataError(f"{table.label} has {len(found)} columns called {name}.", remedy)
    return found[0] if found else None


def column(table: Entry, name: str) -> Entry:
    """The column with a name or, failing that, a number."""
    names = table.names()
    if entry := optional_column(table, name):
        return entry
    if table.is_table and name.isdecimal() and len(name) < 10 and int(name) < len(names):
        return table.member(names[int(name)])
    raise DataError(
        f"There is no column {name} in {table.label}, only {listing(names)}.", "Name one of those."
    )


def default_columns(table: Entry) -> list[Entry]:
    """x, y and z, in file order; or a field that holds them all."""
    found = {name: entry for name in "xyz" if (entry := optional_column(table, name))}
    rest = [name for name in table.names() if name.lower() not in ("batch", *FEATURE_NAMES)]
    others = (table.member(name) for name in rest if name.lower() not in found)
    if {"x", "y"} <= set(found) or (found and all(map(is_row_index, others))):
        return sorted(found.values(), key=lambda entry: rest.index(entry.name))
    packed = [table.member(name) for name in rest if name.lower() in COORDINATE_NAMES]
    if len(packed) == 1 and packed[0].rank > 1:
        return packed
    for name in (*COORDINATE_NAMES, "position"):  # the fields of an Arrow struct
        if len(fields := [entry for axis in "xyz" for entry in table.called(f"{name}.{axis}")]) > 1:
            return fields
    cause = f"There are no columns called x, y, z in {table.label}, only {listing(table.names())}."
    raise DataError(cause, advice("Say which hold the coordinates with {columns}."))


def _colour_bits(values: np.ndarray) -> np.ndarray | None:
    """A packed colour as an integer. A float holds either that number or, as PCL has it, those bits."""
    if values.dtype.itemsize < 4 or values.shape[1] != 1:
        return None
    if values.dtype.kind != "f":
        return values
    with np.errstate(invalid="ignore"):
        if ((values >= 0) & (values < 2**24) & (values == np.floor(values))).all():
            return values.astype(np.uint32)
        if values.dtype == np.float32 or (np.abs(values) < 2.0**-125).all():  # 24 bits, printed as text
            return values.astype(np.float32, copy=False).view(np.uint32)
    return None


def expand(name: str, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """The features in one `[rows, k]` column. The Point Cloud Library packs a colour into 32 bits."""
    if name.lower() in PACKED_COLOURS and (bits := _colour_bits(values)) is not None:
        for channel, shift in (("red", 16), ("green", 8), ("blue", 0), ("alpha", 24))[: len(name)]:
            yield channel, (bits[:, 0] >> shift).astype(np.uint8)
    elif values.shape[1] == 1:
        yield name, values[:, 0]
    else:
        yield from ((f"{name}_{index}", values[:, index]) for index in range(values.shape[1]))
