"""DataFrames from pandas' `to_hdf`, which stores one block of columns for each type."""

import re
from collections.abc import Callable
from functools import cache, partial

import numpy as np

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


def as_data_frame(group: Entry) -> Entry | None:
    """The table that `group` stands for, less its row index; None if it is not a DataFrame."""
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
        table.add(label, *columns[label])
    return table if columns else None
