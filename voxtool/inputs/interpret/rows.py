"""Coordinates in memory, one point or voxel to a row, before it is known which."""

from collections.abc import Iterator
from functools import cached_property
from math import prod

import numpy as np

from voxtool.core.limits import check_rows
from voxtool.host.memory import check_host_memory
from voxtool.inputs.interpret.arrangement import Arrangement, not_numbers
from voxtool.inputs.interpret.arrays import is_whole
from voxtool.inputs.interpret.columns import PACKED_COLOURS
from voxtool.inputs.interpret.frame_index import FrameIndex, read_batch
from voxtool.inputs.interpret.window import Window
from voxtool.inputs.tree import ALL, Entry

_STREAMED_ROWS = 1 << 16


def read_column(window: Window, entry: Entry) -> np.ndarray:
    """A column's values as `[N, k]`."""
    values = window.read(entry)
    return values.reshape(len(values), prod(values.shape[1:]))


def read_blocks(window: Window) -> list[np.ndarray]:
    """The coordinate columns, in `[N, k]` blocks of their stored types."""
    parts = window.plan.parts
    check_rows(count := window.count)
    check_host_memory(count * sum(part.dtype.itemsize for part in parts), f"Reading {count:,} rows")
    blocks = [read_column(window, part) for part in parts]
    for part, block in zip(parts, blocks, strict=True):
        if block.dtype.kind not in "biuf" or (block.shape[1] != 1 and part.name.lower() in ("x", "y", "z")):
            raise not_numbers(part)
    return blocks or [window.array]


def _used(plan: Arrangement) -> tuple[Entry, ...]:
    return *plan.parts, *plan.others, *plan.features


def has_packed_colour(plan: Arrangement) -> bool:
    """Whether a column must be read whole, since only all of a colour's values show how it is packed."""
    used = plan.features if plan.options.features is not None else _used(plan)
    return any(
        each.name.lower() in PACKED_COLOURS and prod((each.shape or ())[len(plan.stored) :]) == 1
        for each in used
    )


class Rows:
    """The rows of the `wanted` frames, or of all. An `index` finds those that are not stacked.

    Or else a `piece` of the rows, whatever their frames, in a file that is not stacked.
    """

    batch: np.ndarray | None = None
    """Each row's frame, counted from the first that was wanted."""
    batch_ids: np.ndarray | None = None
    frames: int | None = None
    """How many there are, where the file's shape, `batch_ids` or `wanted` says so."""

    def __init__(
        self,
        plan: Arrangement,
        wanted: range | None = None,
        index: FrameIndex | None = None,
        piece: slice = ALL,
    ) -> None:
        self.plan, self.wanted, self.piece = plan, wanted, piece
        self.part = ALL if wanted is None else slice(wanted.start, wanted.stop)
        """`wanted`, for cutting arrays that have a value for each frame."""
        if wanted is not None and index:
            rows, batch = index.select(wanted)
            self.window, self.frames = Window(plan, rows=rows), len(wanted)
            self.batch = batch if plan.batch else None  # else it is the first coordinate column
            self.batch_ids = None if index.ids is None else index.ids[self.part].copy()
        else:
            self.window = Window(plan, self.part, piece)
        self.count = self.window.count
        # Another file may hold wider types.
        are_plain = all(each.parent is plan.entry for each in _used(plan)) and not has_packed_colour(plan)
        self.is_streamed = (
            plan.entry.is_streamed
            and wanted is None
            and piece is ALL
            and self.count > _STREAMED_ROWS
            and are_plain
        )
        """Whether the points are put together from `pieces`, so that no column is held twice."""
        self.width = plan.width if self.is_streamed else sum(block.shape[1] for block in self.blocks)
        if not index:
            self._number_frames()

    @cached_property
    def blocks(self) -> list[np.ndarray]:
        """`read_blocks` of these rows."""
        return read_blocks(self.window)

    def pieces(self) -> Iterator[tuple[Window, list[np.ndarray]]]:
        """These rows and their `blocks`: a few at a time if they are streamed, and else all at once."""
        if self.is_streamed:
            return ((window, read_blocks(window)) for window in Window.steps(self.plan))
        return iter([(self.window, self.blocks)])

    def _number_frames(self) -> None:
        plan = self.plan
        if plan.batch:
            batch = read_batch(self.window, plan.batch)
            if plan.options.batch_column:
                self.batch_ids, batch = np.unique(batch, return_inverse=True)
                self.frames = len(self.batch_ids)
            self.batch = batch.astype(np.int32)
        elif plan.is_stacked:
            self.frames = len(range(plan.stored[0])[self.part])
            check_rows(self.frames, "frames")
            if plan.ragged:
                self.batch = np.repeat(np.arange(self.frames, dtype=np.int32), self.window.lengths)
            else:
                self.batch = (np.arange(self.count) // max(plan.stored[1], 1)).astype(np.int32)

    @property
    def are_whole(self) -> bool:
        """Whether every coordinate is a whole number."""
        return all(is_whole(block) for _, blocks in self.pieces() for block in blocks)
