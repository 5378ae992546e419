"""Which array in a file is meant."""

from collections.abc import Sequence

from voxtool.core.errors import DataError
from voxtool.inputs.interpret.columns import COORDINATE_NAMES, FEATURE_NAMES, are_numbers, has_columns, length
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Node, listing

VOXEL_WIDTH, ROW_WIDTH, POINT_WIDTH = 5, 9, 64
"""The most columns that a rulebook's voxels, coalesce's rows and points can have."""


def _ambiguous(nodes: Sequence[Node], what: str) -> DataError:
    columns = ", or name the columns with --columns" * nodes[0].is_group  # its address would not settle it
    return DataError(
        f"More than one thing in it could be {what}: {listing(nodes)}.\n"
        f"Name one, as in FILE::{nodes[bool(columns)].path}{columns}."
    )


def _named(groups: Sequence[Node], names: Sequence[str]) -> list[Node]:
    return [group.member(name) for group in groups for name in group.names() if name.lower() in names]


def _is_column(node: Node) -> bool:
    """Whether a 1-D array stands beside others of its length, as SciPy's `data` does."""
    if len(node.shape or ()) != 1 or node.is_table or not node.parent:
        return False
    others = (other for other in node.parent.members() if other.name.lower() not in (*FEATURE_NAMES, "batch"))
    return any(other is not node and length(other) == length(node) for other in others)


def _is_match(node: Node, options: ReadOptions) -> bool:
    """Whether something with a coordinate name is the kind of thing that holds coordinates."""
    if node.is_table:
        return not options.columns or has_columns(node, options)
    if node.is_group:
        return not node.is_result and has_columns(node, options)
    if node.fault:
        return True
    is_array = node.dtype.kind in "iuf" and 1 <= len(node.shape or ()) <= 3 and not _is_column(node)
    return (is_array or node.is_ragged) and are_numbers(options.columns)


def _could_be_read(node: Node, options: ReadOptions, widths: range) -> bool:
    if node.is_table and not options.columns and _named([node], COORDINATE_NAMES):
        return True
    if node.is_table or node.is_group:
        return not node.is_result and has_columns(node, options)
    shape = node.shape or ()
    if node.fault or node.name.lower() in FEATURE_NAMES or not are_numbers(options.columns):
        return False
    if node.is_ragged:
        return not (node.parent and has_columns(node.parent, options))
    if node.dtype.kind not in "iuf" or len(shape) not in (2, 3):
        return False
    return any(size in widths for size in shape[-2:]) and not _goes_with_columns(node, options)


def _goes_with_columns(node: Node, options: ReadOptions) -> bool:
    """Whether an array is one of its group's columns or, like colours or normals, has a row for each z."""
    group = node.parent
    if not group or not has_columns(group, options):
        return False
    return length(node) is not None or (node.shape or ())[0] in map(length, group.called("z"))


def _is_index_table(node: Node) -> bool:
    """The per-voxel coordinates that go with a `[voxels, points, channels]` array."""
    shape = node.shape or ()
    return node.dtype.kind in "iu" and len(shape) == 2 and 1 < shape[1] <= VOXEL_WIDTH


def choose_coordinates(start: Node, options: ReadOptions, widths: range) -> Node:
    """The array or table at or below `start`. Its rows should have one of `widths` columns."""
    if not start.is_group:
        return start
    for level in start.levels():
        matches = [node for node in _named(level, COORDINATE_NAMES) if _is_match(node, options)]
        if len(matches) == 1 and len(matches[0].shape or ()) == 3 and matches[0].parent:
            matches += filter(_is_index_table, matches[0].parent.members())
        if len(matches) > 1:
            raise _ambiguous(matches, "the coordinates")
        if matches:
            return matches[0]
    contents = start.walk()
    found = [node for node in (start, *contents) if _could_be_read(node, options, widths)]
    found = [node for node in found if 0 not in (node.shape or ())] or found
    if not found and 1 in widths and not options.columns:
        lists = [node for node in contents if node.dtype.kind in "iu" and len(node.shape or ()) == 1]
        found = lists if len(lists) == 1 and not _is_column(lists[0]) else []
    if len(found) > 1:
        raise _ambiguous(found, "the coordinates")
    if found:
        return found[0]
    if options.columns:
        problem = f"Nothing in it has the columns {','.join(options.columns)}"
    else:
        problem = "Nothing in it looks like coordinates"
    dense = any(node.is_numeric and len(node.shape or ()) > 1 for node in contents)
    raise DataError(
        f"{problem}. It holds {listing(contents)}.\n"
        "Name a dataset or group with FILE::/path, or 1-D datasets with --columns A,B,C."
        + " For a dense volume, use `voxtool nonzero`."
        * dense
    )


def choose_array(start: Node, names: Sequence[str], what: str) -> Node:
    """The shallowest array with one of `names` at or below `start`, else the only numeric array."""
    if start.is_numeric:
        return start
    if start.is_group:
        for level in start.levels() if names else ():
            if len(matches := [n for n in _named(level, names) if n.is_numeric or n.fault]) == 1:
                return matches[0]
            if matches:
                raise _ambiguous(matches, what)
        arrays = [node for node in start.walk() if node.is_numeric]
        arrays = [node for node in arrays if node.shape] or arrays  # scalars are parameters
        if len(arrays) > 1:
            raise _ambiguous(arrays, what)
        if arrays:
            return arrays[0]
    contents = listing(start.walk()) if start.is_group else start
    raise DataError(f"No numeric array can be {what}: there is {contents}.\nName one with FILE::/path.")
