"""DataFrames from pandas' `to_hdf`, which stores one block of columns for each type."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import count

import numpy as np

from voxtool.inputs.formats.files import parsing
from voxtool.inputs.tree import Entry


def _labels(entry: Entry | None) -> list[str]:
    labels = entry.read().ravel().tolist() if entry and entry.shape else []
    return [label.decode(errors="replace") if isinstance(label, bytes) else str(label) for label in labels]


def _pickled_labels(holder: Entry, name: str) -> list[str]:
    """The strings in a list that PyTables pickled as text. Nothing is unpickled."""
    return re.findall(r"^a?V(.*)$", str(holder.attribute(name)), re.MULTILINE)


def _column(read: Callable[[], np.ndarray], index: int) -> np.ndarray:
    values = read()
    return values if values.ndim == 1 else values[:, index]


def _level(values: Entry, codes: Entry) -> np.ndarray:
    return values.read()[codes.read()]


def _named_index(group: Entry) -> Iterator[tuple[str, Entry, Callable[[], np.ndarray]]]:
    """The name of each level of the row index, an entry that has its type, and what reads it."""
    if index := group.find("table/index"):
        for name in re.findall(
            r"^\w?Vindex_name\n(?:p\d+\n)?V(.*)$", str(group.attribute("info")), re.MULTILINE
        ):
            yield name, index, index.read
    elif (index := group.find("axis1")) and (name := index.attribute("name")) not in (None, "N."):
        yield str(name), index, index.read  # "N." is a pickled None
    for level in count():
        values, codes = group.find(f"axis1_level{level}"), group.find(f"axis1_label{level}")
        if not (values and codes):
            return
        if (name := values.attribute("name")) not in (None, "N."):
            yield str(name), values, parsing()(partial(_level, values, codes))


def as_data_frame(group: Entry) -> Entry | None:
    """The table that `group` stands for, with any named index last; None if it is not a DataFrame."""
    kind = group.attribute("pandas_type")
    if kind == "frame":
        order, items = _labels(group.find("axis0")), [n for n in group.names() if n.endswith("_items")]
        pairs = ((group.find(name.replace("_items", "_values")), group.member(name)) for name in items)
        blocks = [(block, _labels(names)) for block, names in pairs if block and block.is_numeric]
    elif kind == "frame_table" and (records := group.find("table")):
        order = _pickled_labels(group, "non_index_axes")
        blocks = [(field, _pickled_labels(records, f"{field.name}_kind")) for field in records.members()]
    else:
        return None
    columns = {}
    for block, labels in blocks:
        shape, read = block.shape or (), cache(block.read)
        if block.attribute("shape") is not None:  # no rows: one uninitialised value holds their place
            shape, read = (0, len(labels)), cache(partial(np.empty, (0, len(labels))))
        if shape[1:] == (len(labels),) or len(shape) == len(labels) == 1:
            for index, label in enumerate(labels):
                columns[label] = (shape[:1], block.dtype, partial(_column, read, index))
    table = Entry(group.name, group.parent)
    table.is_table = True
    for label in filter(columns.__contains__, order):
        table.add(label, *columns[label]).is_index = label in _pickled_labels(group, "levels")
    if not table.names():
        return None
    rows = table.members()[0].shape
    for name, stored, load in _named_index(group) if rows != (0,) else ():
        if name not in columns and stored.dtype.kind in "biufS":
            table.add(name, rows, stored.dtype, load).is_index = True
    return table
