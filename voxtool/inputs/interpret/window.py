"""Reading some of a file's rows, from any array that has a value for each of them."""

from collections.abc import Iterator
from functools import cached_property
from math import prod

import numpy as np

from voxtool.core.errors import DataError, FileError
from voxtool.core.geometry import Shape
from voxtool.core.limits import format_shape
from voxtool.host.memory import available_host_bytes
from voxtool.inputs.formats.files import reading
from voxtool.inputs.interpret.arrangement import RAGGED_STEP, Arrangement, Column
from voxtool.inputs.interpret.arrays import as_value_type
from voxtool.inputs.options import advice
from voxtool.inputs.tree import ALL, Entry, counted

_STEP_ROWS = 1 << 16
_GAP_ROWS = 1 << 10
"""Wanted rows that are closer than this are read in one piece."""
_MOST_WASTE = 4
"""Rather than read this many times the rows that are wanted, an array is read once and kept."""
_SHARE_OF_MEMORY = 64


def _read_rows(entry: Entry, rows: slice | np.ndarray) -> np.ndarray:
    if isinstance(rows, slice):
        return entry.read() if rows is ALL else entry.read_part(rows)
    breaks = np.flatnonzero((np.diff(rows) > _GAP_ROWS) | (np.diff(rows // _STEP_ROWS) > 0)) + 1
    cost = np.minimum(np.diff(rows), _GAP_ROWS).sum()
    if cost > _MOST_WASTE * len(rows) + _GAP_ROWS:  # as where frames are interleaved
        values = entry.remember(("values", entry.shape, str(entry.missing)), lambda: _all_if_room(entry))
        if values is not None:
            return values[rows]
    pieces = np.split(rows, breaks)
    return np.concatenate([entry.read_part(slice(p[0], p[-1] + 1))[p - p[0]] for p in pieces])


def _all_if_room(entry: Entry) -> np.ndarray | None:
    """All the values, unless they are a large share of memory: every worker may hold several such arrays."""
    nbytes, room = prod(entry.shape or ()) * entry.dtype.itemsize, available_host_bytes()
    return entry.read() if room is None or nbytes < room // _SHARE_OF_MEMORY else None


def _join(entry: Entry, frames: slice) -> tuple[np.ndarray, np.ndarray]:
    """Variable-length rows end to end, and their lengths."""
    if (dtype := entry.frame_type).hasobject:
        raise DataError(f"{entry} is not rows of numbers.", "Name another dataset.")
    if not dtype.isnative:
        cause = f"{entry.path} has big-endian variable-length rows, which h5py reads wrongly."
        raise FileError(cause, "Save it in little-endian order.")
    rows = _read_rows(entry, frames)
    parts = [np.empty(0, dtype), *(row for row in rows if len(row))]
    return np.concatenate(parts), np.fromiter(map(len, rows), np.int64, len(rows))


class Window:
    """Some `frames` of a stacked file, or else some `rows`, ascending. By default, everything."""

    def __init__(self, plan: Arrangement, frames: slice = ALL, rows: slice | np.ndarray = ALL) -> None:
        self.plan, self.frames, self._rows = plan, frames, rows

    @classmethod
    def steps(cls, plan: Arrangement) -> Iterator["Window"]:
        """The whole file, a little at a time."""
        size = plan.stored[0]
        step = RAGGED_STEP if plan.ragged else max(_STEP_ROWS // max(prod(plan.stored[1:]), 1), 1)
        for start in range(0, size, step):
            part = slice(start, min(start + step, size))
            yield cls(plan, part) if plan.is_stacked else cls(plan, rows=part)

    @cached_property
    def _ragged(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.plan.ragged
        return _join(self.plan.ragged, self.frames)

    @cached_property
    def lengths(self) -> np.ndarray:
        """The rows in each of `frames`, where they are of variable length."""
        lengths, rest = np.divmod(self._ragged[1], width := self.plan.stored_width or 1)
        if rest.any():
            cause = f"The frames of {self.plan.entry.path} are not whole rows of {width} values."
            raise DataError(cause, advice("Give a row's length with {width}."))
        return lengths

    def _start(self, frame: int) -> int:
        """The number of a frame's first row."""
        if not (plan := self.plan).ragged:
            return frame * prod(plan.stored[1:])
        lengths = (window.lengths for window in Window.steps(plan))
        return int(plan.ragged.remember("starts", lambda: np.cumsum(np.concatenate([[0], *lengths])))[frame])

    @property
    def total(self) -> int:
        """The number of rows in the file."""
        if self.plan.ragged and self.frames is ALL:
            return int(self.lengths.sum())
        return self._start(self.plan.stored[0])

    @property
    def rows(self) -> slice | np.ndarray:
        """Which of them are in the window."""
        frames = self.frames
        return self._rows if frames is ALL else slice(self._start(frames.start), self._start(frames.stop))

    @cached_property
    def count(self) -> int:
        """How many that is."""
        if self.plan.ragged and self._rows is ALL:
            return int(self.lengths.sum())
        return len(range(self.total)[rows] if isinstance(rows := self.rows, slice) else rows)

    @cached_property
    def array(self) -> np.ndarray:
        """The coordinates' array as `[count, width]`, or their variable-length records as `[count, 1]`."""
        plan = self.plan
        if plan.entry.is_ragged:
            return self._ragged[0].reshape(int(self.lengths.sum()), plan.stored_width or 1)[self._rows]
        order = tuple(range(plan.entry.rank))
        order = (*order[:-2], *order[:-3:-1]) if plan.by_column else order
        values = self._read_turned(plan.entry, order, len(plan.stored)).reshape(self.count, plan.stored_width)
        return values if values.dtype.kind in "iuf" else values.astype(np.float32)  # bfloat16

    def read(self, entry: Entry) -> np.ndarray:
        """`entry`'s values for these rows, as `[count, ...]`."""
        if entry.fault and (entry.is_broken or isinstance(entry, Column)):
            raise entry.fault
        if isinstance(entry, Column):
            return self.array[entry.key][:, 0] if isinstance(entry.key, str) else self.array[:, entry.key]
        with reading(entry.root.file):
            values = self._read_ragged(entry) if entry.is_ragged else self._read_array(entry)
        if values is None:
            raise self._mismatch(entry)
        return values

    def _orders(self, entry: Entry) -> Iterator[Shape]:
        """How `entry`'s axes may be turned. Those beside `[columns, N]` coordinates may lie the same way."""
        axes, lead = tuple(range(entry.rank)), len(self.plan.stored)
        if entry.is_from_matlab and entry.rank > 1:
            yield (*axes[: lead - 1], *axes[lead - 1 :][::-1])
        yield axes
        if entry.rank == lead + 1 and (self.plan.by_column or (entry.shape or ())[0] == 1):
            yield (*axes[:-2], *axes[:-3:-1])

    def _read_array(self, entry: Entry) -> np.ndarray | None:
        plan, shape = self.plan, entry.shape or ()
        if plan.ragged and shape == plan.stored and entry in (plan.batch, *plan.parts):
            return np.repeat(_read_rows(entry, self.frames), self.lengths)[self._rows]  # one for each frame
        for order in self._orders(entry):
            turned = tuple(shape[axis] for axis in order)
            if not plan.ragged and turned[: len(plan.stored)] == plan.stored:
                return self._read_turned(entry, order, len(plan.stored))
            if turned[:1] == (self.total,):
                return self._read_turned(entry, order, 1)
        return None

    def _read_turned(self, entry: Entry, order: Shape, lead: int) -> np.ndarray:
        """An array whose first `lead` axes, once they are in `order`, run over the rows."""
        is_direct = order[0] == 0 and (lead == 1 or self._rows is ALL)
        if order == (1, 0) and lead == 1 and entry.root.in_pieces and isinstance(self.rows, slice):
            return as_value_type(entry, entry.read_across(self.rows).T)
        if is_direct or self.rows is ALL:
            values = _read_rows(entry, self.rows if lead == 1 else self.frames)
        else:
            values = entry.kept
        values = values.transpose(order)
        values = values.reshape(prod(values.shape[:lead]), *values.shape[lead:])
        return as_value_type(entry, values if is_direct or self.rows is ALL else values[self.rows].copy())

    def _read_ragged(self, entry: Entry) -> np.ndarray | None:
        plan = self.plan
        is_framed = plan.is_stacked and entry.shape == plan.stored[:1]
        values, lengths = (
            self._ragged if entry is plan.ragged else _join(entry, self.frames if is_framed else ALL)
        )
        rows = self.count if is_framed and self._rows is ALL else self.total
        width = len(values) // rows if rows else 1
        if not rows and self.frames is not ALL:  # an empty frame is as wide as the others
            width = next((step.read(entry).shape[1] for step in Window.steps(plan) if step.count), 1)
        expected = self.lengths * width if plan.ragged and is_framed else lengths
        if len(values) != rows * width or not np.array_equal(lengths, expected):
            return None
        return values.reshape(rows, width)[self._rows if is_framed else self.rows]

    def _mismatch(self, entry: Entry) -> DataError:
        plan = self.plan
        rows = format_shape((self.total,) if plan.ragged else plan.stored)
        named = str(entry) if entry.root is plan.entry.root else f"{entry.address} ({entry.size_text})"
        if entry is plan.labels:
            points = counted(self.total, "point")
            cause = f"It has {points}, but its labels, {named}, are not one to each."
            if entry.rank and not entry.is_ragged:
                found = prod(entry.shape or ())
                if found == self.total or sum(size > 1 for size in entry.shape or ()) > 1:
                    cause = f"It has {rows} points, but its labels, {named}, have another shape."
                else:
                    cause = f"It has {points}, but {entry.address} has {counted(found, 'label')}."
            return DataError(cause, advice("Check that {labels} names the labels of this input."))
        if entry in plan.features:
            return DataError(
                f"The features, {named}, do not have the coordinates' {rows} rows.",
                lambda option: (
                    f"Name others with {option('features')}, or none with {option('features', '')}."
                ),
            )
        if entry.is_ragged:
            cause = f"The frames of {entry.path} differ in length from the other columns'."
            return DataError(cause, "Check the file.")
        cause = f"{entry} does not have the {rows} rows of the other columns."
        return DataError(cause, advice("Choose columns of one length with {columns}."))
