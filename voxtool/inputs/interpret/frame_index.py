"""Which rows belong to which frame, where a column says so."""

from typing import NamedTuple

import numpy as np

from voxtool.core.errors import DataError
from voxtool.core.limits import MAX_ROWS
from voxtool.inputs.interpret.arrangement import Arrangement
from voxtool.inputs.interpret.arrays import is_whole
from voxtool.inputs.interpret.window import Window
from voxtool.inputs.options import advice
from voxtool.inputs.tree import Entry


def read_batch(window: Window, column: Entry, first_row: int = 0) -> np.ndarray:
    """Each row's frame: its name if the user named the column, else its number."""
    is_text, is_named = column.dtype.kind in "SUT", window.plan.options.batch_column
    if column.fault and not (is_text and is_named):
        raise column.fault
    values = window.read(column) if column.is_numeric or column.is_ragged or is_text else None
    if values is None or values.size != len(values) or values.dtype.kind in "cV":
        remedy = advice("Name a column of numbers or text with {batch_column}.")
        raise DataError(f"{column} cannot number frames.", remedy)
    values = values.reshape(-1)
    if is_named and is_text:
        return (np.strings.encode(values) if values.dtype.kind in "UT" else values).astype("S")
    if is_named and (gaps := np.isnan(values)).any():
        row = first_row + gaps.argmax()
        raise DataError(f"{column.path} is NaN in row {row:,}.", "Give every row a frame.")
    if is_named or (
        not is_text
        and is_whole(values)
        and values.min(initial=0) >= 0
        and int(values.max(initial=0)) < MAX_ROWS
    ):
        return values
    cause = f"{column.path} must hold frame numbers from 0."
    raise DataError(cause, lambda option: f"To number it, add {option('batch_column', column.name)}.")


class FrameIndex(NamedTuple):
    """The runs of adjacent rows that have one frame, in order of frames."""

    frames: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    ids: np.ndarray | None
    """Each frame's name, where they are not just numbered."""

    @classmethod
    def scan(cls, plan: Arrangement, column: Entry) -> "FrameIndex":
        """Go through `column` once, holding little of it at a time."""
        starts, values, done = [], [], 0
        for window in Window.steps(plan) if plan.stored[0] else [Window(plan)]:
            batch = read_batch(window, column, done)
            changes = np.flatnonzero(np.append(True, batch[1:] != batch[:-1])[: len(batch)])
            starts.append(changes + done)
            values.append(batch[changes])
            done += len(batch)
        first, frames, ids = np.concatenate(starts), np.concatenate(values), None
        if plan.options.batch_column:
            ids, frames = np.unique(frames, return_inverse=True)
        order = np.argsort(frames, kind="stable")
        return cls(frames[order].astype(np.int64), first[order], np.diff(first, append=done)[order], ids)

    def select(self, wanted: range) -> tuple[slice | np.ndarray, np.ndarray]:
        """The rows of the `wanted` frames, in file order, and their frames counted from the first."""
        low, high = np.searchsorted(self.frames, (wanted.start, wanted.stop))
        runs = low + np.argsort(self.starts[low:high])
        starts, lengths = self.starts[runs], self.lengths[runs]
        batch = np.repeat((self.frames[runs] - wanted.start).astype(np.int32), lengths)
        first = int(starts[0]) if len(runs) else 0
        if not len(runs) or starts[-1] + lengths[-1] - first == len(batch):
            return slice(first, first + len(batch)), batch
        return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(len(batch)), batch
