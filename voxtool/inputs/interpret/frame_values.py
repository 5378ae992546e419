"""What lies beside the frames with one value for each, such as a shape's class or a scan's pose."""

import re
from collections.abc import Iterable
from contextlib import suppress
from math import prod

import numpy as np

from voxtool.core.dtypes import DTYPE_NAMES
from voxtool.core.errors import FileError
from voxtool.inputs.formats import packing
from voxtool.inputs.interpret.arrangement import Arrangement
from voxtool.inputs.interpret.arrays import as_value_type, result_of
from voxtool.inputs.interpret.rows import Rows
from voxtool.inputs.tree import ALL, Entry

_MOST_VALUES = 256
"""With more than this to a frame, an array is data of its own, such as an image."""
_GRID_NAMES = ("shape", "spatial_shape", "batch_size", "origin", "voxel_size", "axes", "layout", "dtype")
_PACKING_NAMES = tuple(map(str.lower, packing.ATTRIBUTES))
_NOT_A_VALUE = re.compile(
    r"MATLAB_.*|CLASS|FLAVOR|TITLE|VERSION|FIELD_\d.*|NROWS|EXTDIM|DIMENSION_.*|_Netcdf4.*|.*/.*|\.?"
)
"""The attributes that libraries keep for themselves, and names that no dataset can have."""


def _can_be_stored(dtype: np.dtype) -> bool:
    return dtype.kind in "SU" or (dtype.kind in "biufc" and dtype.name in DTYPE_NAMES)


def _spare(plan: Arrangement, group: Entry | None) -> list[Entry]:
    """The arrays in `group` that are no part of the input."""
    used = (plan.entry, plan.batch, plan.labels, *plan.parts, *plan.others, *plan.features)
    arrays = (entry for entry in (group.sample() if group else ()) if entry not in used and not entry.series)
    plain = (entry for entry in arrays if _can_be_stored(entry.dtype))
    return [entry for entry in plain if not entry.fault and entry.name.lower() not in _GRID_NAMES]


def _plain(entry: Entry, values: np.ndarray) -> np.ndarray:
    if entry.dtype.kind in "SU":
        return np.strings.encode(values) if values.dtype.kind == "U" else values.astype("S")
    return as_value_type(entry, values)


def _read_each(entries: Iterable[Entry], part: slice) -> dict[str, np.ndarray]:
    found = {}
    for entry in entries:
        with suppress(FileError):  # nobody asked for it, so one that was never written is no fault
            found[entry.name] = _plain(entry, entry.read() if part is ALL else entry.read_part(part))
    return found


def stacked_values(rows: Rows, frames: int) -> dict[str, np.ndarray]:
    """The `[frames, ...]` arrays beside a dataset of that many frames, cut to those in `rows`."""
    plan = rows.plan
    group = plan.entry if plan.entry.is_group else plan.entry.parent
    if result := result_of(plan.entry):
        kept = result.find("frame_values")
        return (
            _read_each((e for e in kept.members() if (e.shape or ())[:1] == (frames,)), rows.part)
            if kept
            else {}
        )
    is_numbered = not plan.options.batch_column if plan.batch else plan.is_stacked
    if not is_numbered or not group:  # nothing says how named frames are ordered there
        return {}
    shapes = ((entry, entry.shape or ()) for entry in _spare(plan, group))
    fitting = [
        entry
        for entry, shape in shapes
        if shape[:1] == (frames,)
        and prod(shape[1:]) <= _MOST_VALUES
        and (plan.ragged or shape[: len(plan.stored)] != plan.stored)
    ]
    return _read_each(fitting, rows.part)


def own_value_names(plan: Arrangement, group: Entry | None, count: int) -> list[str]:
    """The small arrays in a frame's own `group` that do not have a row for each of its `count` points."""
    shapes = ((entry.name, entry.shape or ()) for entry in _spare(plan, group))
    return [name for name, shape in shapes if prod(shape) <= _MOST_VALUES and shape[:1] != (count,)]


def own_values(entry: Entry, group: Entry | None, names: list[str]) -> dict[str, np.ndarray]:
    """One frame's values as `[1, ...]`: the `names` in its `group`, and both their attributes."""
    found = {}
    for holder in filter(None, (group, entry)):
        for name in holder.attribute_names():
            if name.lower() not in (*_GRID_NAMES, *_PACKING_NAMES) and not _NOT_A_VALUE.fullmatch(name):
                value = np.asarray(holder.attribute(name))
                if _can_be_stored(value.dtype) and value.size <= _MOST_VALUES:
                    found[name] = np.strings.encode(value) if value.dtype.kind == "U" else value
    arrays = filter(None, (group.find(name) for name in names)) if group else ()
    found |= _read_each((array for array in arrays if array.shape is not None and not array.is_table), ALL)
    return {name: value[None] for name, value in found.items()}
