"""Whether an array holds rows, or `[columns, N]` as Paddle, PyTorch and MATLAB store them."""

from math import prod

from voxtool.core.errors import DataError, FileError
from voxtool.core.limits import check_rows
from voxtool.inputs.interpret.choose import POINT_WIDTH
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Node

_COLUMN_LAYOUTS = ("paddle", "columns", "column", "by_column", "by-column", "channels_first")
_ROW_LAYOUTS = ("pairs", "spconv", "table", "rows", "row", "by_row", "by-row", "channels_last")


def _stored_orientation(node: Node) -> bool | None:
    """Whether the file says that rows run along the last axis."""
    group = node.parent
    if node.by_column is not None:
        return node.by_column
    if group and group.is_result and node.attribute("layout") is None:
        return group.attribute("kind") == "triu-indices" if node.name != "rulebook" else True
    for holder in filter(None, (node, group)):
        if (layout := str(holder.attribute("layout")).lower()) in _COLUMN_LAYOUTS + _ROW_LAYOUTS:
            return layout in _COLUMN_LAYOUTS
    return None


def orient(node: Node, widest: int, options: ReadOptions, features: Node | None) -> bool:
    """Whether an array of rank 2 or 3 is `[columns, N]`."""
    shape = node.shape or ()
    decided = True if options.by_column else _stored_orientation(node)
    sizes = {False: shape[-2:], True: shape[:-3:-1]}
    tried = [False, True] if decided is None else [decided]
    fitting = [way for way in tried if 0 < sizes[way][1] <= widest or sizes[way] == (0, 0)]
    if not fitting:
        dense = " For a dense volume, use `voxtool nonzero`." * (min(shape) > POINT_WIDTH or len(shape) == 3)
        hint = "Choose some with --columns 0,1,2, or give --voxel-size if they are points."
        if decided is not None and node.by_column is None:
            hint = "Check --by-column and the file's `layout`."
        raise DataError(
            f"{node} has {sizes[tried[0]][1]:,} columns, but 1 to {widest} can be read.\n{hint}{dense}"
        )
    if node.is_from_matlab:
        return fitting[-1]
    lengths = (features.shape or ())[len(shape) - 2 : len(shape) - 1] if features else ()
    return next((way for way in fitting if sizes[way][0] in lengths), fitting[0])


def check_array(node: Node, widest: int, options: ReadOptions) -> None:
    """Refuse, before reading it, an array that cannot be coordinates."""
    shape = node.shape or ()
    if node.is_broken:
        raise FileError(node.fault)
    if node.is_ragged:
        return
    if node.dtype.kind not in "iuf" or not 1 <= len(shape) <= 3:
        raise DataError(
            f"{node} is not rows of coordinates.\nName another dataset."
            + " For a dense volume, use `voxtool nonzero`." * node.is_numeric
        )
    if len(shape) > 1:
        orient(node, widest, options, None)
    check_rows(prod(shape[:-2]) * max(shape[-2:]))
