"""DataFrames from pandas' `to_hdf`, which stores one block of columns for each type."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from voxtool.inputs.tree import Node

_Blocks = Iterator[tuple[Node, list[str]]]


def _labels(node: Node | None) -> list[str]:
    labels = node.read().ravel().tolist() if node and node.shape else []
    return [label.decode(errors="replace") if isinstance(label, bytes) else str(label) for label in labels]


def _pickled_labels(holder: Node, name: str) -> list[str]:
    """The strings in a list that PyTables pickled as text. Nothing is unpickled."""
    return re.findall(r"^a?V(.*)$", str(holder.attribute(name)), re.MULTILINE)


def _fixed_blocks(group: Node) -> _Blocks:
    for name in group.names():
        block = group.find(name.replace("_items", "_values"))
        if name.endswith("_items") and block and block.is_numeric:
            yield block, _labels(group.member(name))


def _appendable_blocks(records: Node) -> _Blocks:
    return ((field, _pickled_labels(records, f"{field.name}_kind")) for field in records.members())


def _column(read: Callable[[], np.ndarray], index: int) -> np.ndarray:
    values = read()
    return values if values.ndim == 1 else values[:, index]


def as_data_frame(group: Node) -> Node | None:
    """The table that `group` stands for, less its row index; None if it is not a DataFrame."""
    kind = group.attribute("pandas_type")
    if kind == "frame":
        blocks, order = _fixed_blocks(group), _labels(group.find("axis0"))
    elif kind == "frame_table" and (records := group.find("table")):
        blocks, order = _appendable_blocks(records), _pickled_labels(group, "non_index_axes")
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
    table = Node(group.name, group.parent)
    table.is_table = True
    for label in filter(columns.__contains__, order):
        table.add(label, *columns[label])
    return table if columns else None
