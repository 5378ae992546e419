"""Which array in a file is meant, and which way round it lies."""

from collections.abc import Sequence

from voxtool.core.errors import DataError
from voxtool.inputs.interpret.columns import (
    COORDINATE_NAMES,
    FEATURE_NAMES,
    SCENE_COORDINATES,
    are_numbers,
    has_columns,
    length,
)
from voxtool.inputs.names import starred
from voxtool.inputs.options import ReadOptions, advice
from voxtool.inputs.tree import Entry, listing

VOXEL_WIDTH, ROW_WIDTH, POINT_WIDTH = 5, 9, 64
"""The most columns that a rulebook's voxels, coalesce's rows and points can have."""
_COORDINATES = "the coordinates"
_DENSE = " For a dense volume, use `voxtool nonzero`."
_COLUMN_LAYOUTS = ("paddle", "columns", "column", "by_column", "by-column", "channels_first")
_ROW_LAYOUTS = ("pairs", "spconv", "table", "rows", "row", "by_row", "by-row", "channels_last")


class ManyFramesError(DataError):
    """A file has a dataset or group for each frame, and no pattern was given for them."""

    pattern = ""


def _shared_pattern(entries: Sequence[Entry]) -> str | None:
    """A pattern for entries that lie in a series, or whose paths differ only in their numbers."""
    patterns = {entry.pattern for entry in entries}
    if len(entries) > 1 and patterns == {entry.path for entry in entries}:
        patterns = set(map(starred, patterns))
    return patterns.pop() if len(patterns) == 1 and patterns != {entries[0].path} else None


def _only(entries: Sequence[Entry], what: str) -> Entry:
    pattern = _shared_pattern(entries)
    if len(entries) == 1 and not pattern:
        return entries[0]
    found = listing(entries) + (" and others like it" if len(entries) == 1 else "")
    cause = f"More than one thing in it could be {what}: {found}."
    is_group = entries[0].is_group and not pattern  # its address would not settle it
    remedy = f"Name one, as in FILE::{entries[is_group].path}"
    if what != _COORDINATES:
        raise DataError(cause, f"{remedy}.")
    if pattern:
        error = ManyFramesError(cause, f"{remedy}, or make each a frame with 'FILE::{pattern}'.")
        error.pattern = pattern
        raise error
    raise DataError(
        cause, lambda option: remedy + f", or name the columns with {option('columns')}" * is_group + "."
    )


def _named(groups: Sequence[Entry], names: Sequence[str]) -> list[Entry]:
    return [group.member(name) for group in groups for name in group.names() if name.lower() in names]


def _is_column(entry: Entry) -> bool:
    """Whether a 1-D array stands beside others of its length, as SciPy's `data` does."""
    if entry.rank != 1 or entry.is_table or not entry.parent:
        return False
    others = (other for other in entry.parent.sample() if other.name.lower() not in (*FEATURE_NAMES, "batch"))
    return any(other is not entry and length(other) == length(entry) for other in others)


def _is_match(entry: Entry, options: ReadOptions) -> bool:
    """Whether something with a coordinate name is the kind of thing that holds coordinates."""
    if entry.is_table:
        return not options.columns or has_columns(entry, options)
    if entry.is_group:
        return not entry.is_result and has_columns(entry, options)
    if entry.fault:
        return True
    is_array = entry.dtype.kind in "iuf" and 1 <= entry.rank <= 3 and not _is_column(entry)
    return (is_array or entry.is_ragged) and are_numbers(options.columns)


def _could_be_read(entry: Entry, options: ReadOptions, widths: range) -> bool:
    if entry.is_table and not options.columns and _named([entry], COORDINATE_NAMES):
        return True
    if entry.is_table or entry.is_group:
        return not entry.is_result and has_columns(entry, options)
    shape = entry.shape or ()
    if entry.fault or entry.name.lower() in FEATURE_NAMES or not are_numbers(options.columns):
        return False
    if entry.is_ragged:
        return not (entry.parent and has_columns(entry.parent, options))
    if entry.dtype.kind not in "iuf" or len(shape) not in (2, 3):
        return False
    return any(size in widths for size in shape[-2:]) and not _goes_with_columns(entry, options)


def _goes_with_columns(entry: Entry, options: ReadOptions) -> bool:
    """Whether an array is one of its group's columns or, like colours or normals, has a row for each z."""
    group = entry.parent
    if not group or not has_columns(group, options):
        return False
    return length(entry) is not None or (entry.shape or ())[0] in map(length, group.called("z"))


def _is_index_table(entry: Entry) -> bool:
    """The per-voxel coordinates that go with a `[voxels, points, channels]` array."""
    return entry.dtype.kind in "iu" and entry.rank == 2 and 1 < (entry.shape or ())[1] <= VOXEL_WIDTH


def choose_coordinates(start: Entry, options: ReadOptions, widths: range) -> Entry:
    """The array or table at or below `start`. Its rows should have one of `widths` columns."""
    if start.is_table and start.shape is None and not (options.columns or has_columns(start, options)):
        # In a table with a frame in each row, one column holds the points.
        frames = [entry for entry in _named([start], COORDINATE_NAMES) if entry.is_ragged or entry.rank == 3]
        return _only(frames, _COORDINATES) if frames else start
    if not start.is_group:
        return start
    if start.is_result and start.attribute("kind") == "model":
        raise DataError("This is a saved model, and holds no points or voxels.", "Give it to --model.")
    for level in start.levels():
        matches = [entry for entry in _named(level, COORDINATE_NAMES) if _is_match(entry, options)]
        if len(matches) == 1 and matches[0].rank == 3 and matches[0].parent:
            matches += filter(_is_index_table, matches[0].parent.sample())
        if matches:
            return _only(matches, _COORDINATES)
    contents = start.walk()
    found = [entry for entry in (start, *contents) if _could_be_read(entry, options, widths)]
    found = [entry for entry in found if 0 not in (entry.shape or ())] or found
    if not found and (options.width or (1 in widths and not options.columns)):
        kinds = "iuf" if options.width else "iu"
        lists = [entry for entry in contents if entry.dtype.kind in kinds and entry.rank == 1]
        found = lists if len(lists) == 1 and not _is_column(lists[0]) else []
    if found:
        return _only([entry for entry in found if entry.name == SCENE_COORDINATES] or found, _COORDINATES)
    problem = f"has the columns {','.join(options.columns)}" if options.columns else "looks like coordinates"
    dense = _DENSE * any(entry.is_numeric and entry.rank > 1 for entry in contents)
    remedy = advice("Name a dataset or group with FILE::/path, or 1-D datasets with {columns}." + dense)
    raise DataError(f"Nothing in it {problem}. It holds {listing(contents)}.", remedy)


def choose_array(start: Entry, names: Sequence[str], what: str) -> Entry:
    """The shallowest array with one of `names` at or below `start`, else the only numeric array."""
    if start.is_numeric:
        return start
    if start.is_group:
        for level in start.levels() if names else ():
            if matches := [entry for entry in _named(level, names) if entry.is_numeric or entry.fault]:
                return _only(matches, what)
        if arrays := [entry for entry in start.walk() if entry.is_numeric]:
            # Scalars are parameters, and netCDF keeps each axis's positions beside a volume.
            return _only([entry for entry in arrays if entry.shape and not entry.is_index] or arrays, what)
    contents = listing(start.walk()) if start.is_group else start
    raise DataError(f"No numeric array can be {what}: there is {contents}.", "Name one with FILE::/path.")


def check_array(entry: Entry) -> None:
    """Refuse, before reading it, an array that cannot be coordinates."""
    if entry.fault and entry.is_broken:
        raise entry.fault
    if entry.dtype.kind not in "iuf" or not 1 <= entry.rank <= 3:
        remedy = "Name another dataset." + _DENSE * entry.is_numeric
        raise DataError(f"{entry} is not rows of coordinates.", remedy)
    if entry.parent and entry.parent.is_result and entry.parent.find("input_count"):
        raise DataError(f"{entry} is padded to a capacity.", "Use the input that it was made from.")


def stored_orientation(entry: Entry) -> bool | None:
    """Whether the file says that rows run along the last axis."""
    group = entry.parent
    if entry.by_column is not None:
        return entry.by_column
    if group and group.is_result and entry.attribute("layout") is None:
        return group.attribute("kind") == "triu-indices" if entry.name != "rulebook" else True
    for holder in filter(None, (entry, group)):
        if (layout := str(holder.attribute("layout")).lower()) in _COLUMN_LAYOUTS + _ROW_LAYOUTS:
            return layout in _COLUMN_LAYOUTS
    return None


def orient(entry: Entry, widest: int, options: ReadOptions, features: Entry | None) -> bool:
    """Whether an array is `[columns, N]`, as Paddle, PyTorch and MATLAB store them."""
    shape = entry.shape or ()
    if entry.rank == 1:
        return False
    decided = True if options.by_column else stored_orientation(entry)
    sizes = {False: shape[-2:], True: shape[:-3:-1]}
    tried = [False, True] if decided is None else [decided]
    fitting = [way for way in tried if 0 < sizes[way][1] <= widest or sizes[way] == (0, 0)]
    if not fitting:
        remedy = "Choose some by number with {columns}, or give {voxel_size} if they are points."
        if decided is not None and entry.by_column is None:
            remedy = "Check {by_column} and the file's `layout`."
        cause = f"{entry} has {sizes[tried[0]][1]:,} columns, but 1 to {widest} can be read."
        raise DataError(cause, advice(remedy + _DENSE * (min(shape) > POINT_WIDTH or entry.rank == 3)))
    if entry.is_from_matlab:
        return fitting[-1]
    lengths = (features.shape or ())[len(shape) - 2 : len(shape) - 1] if features else ()
    return next((way for way in fitting if sizes[way][0] in lengths), fitting[0])
