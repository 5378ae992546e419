"""Grouping rows that have equal keys."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from voxtool.backends.cpu.keys import run_numbers, runs_of, sort_keys, unflatten
from voxtool.backends.cpu.majority import majority
from voxtool.backends.cpu.reduce import Members, reduce_rows


class Groups:
    """Rows grouped by int64 key, in ascending key order."""

    def __init__(self, keys: np.ndarray, rows: np.ndarray | None = None, total: int = 0) -> None:
        """`keys` are those of the ascending `rows` among `total` rows, or else of every row."""
        ordered, self._order = sort_keys(keys, rows)
        self._total = len(keys) if rows is None else total
        self._starts, self._counts = runs_of(ordered)
        self.keys = ordered.take(self._starts)
        self._late: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def size(self) -> int:
        """The number of groups."""
        return len(self.keys)

    @property
    def members(self) -> int:
        """The number of rows that are in a group."""
        return len(self._order)

    @property
    def first_rows(self) -> np.ndarray:
        """Each group's first row."""
        return self._order.take(self._starts)

    def _leave_out(self, places: np.ndarray) -> None:
        """Remove these places of the sorted order, which the counts no longer include."""
        kept = np.ones(len(self._order), bool)
        kept[places] = False
        self._order, self._starts = self._order[kept], np.cumsum(self._counts) - self._counts

    def drop(self, groups: np.ndarray) -> None:
        """Remove these groups. Call it before `cap`."""
        places, kept = _ranges(self._starts[groups], self._counts[groups]), np.ones(self.size, bool)
        kept[groups] = False
        self.keys, self._counts = self.keys[kept], self._counts[kept]
        self._leave_out(places)

    def cap(self, max_rows: int) -> None:
        """Keep only the first `max_rows` rows of each group as its members."""
        if len(full := np.flatnonzero(self._counts > max_rows)):
            extra = self._counts[full] - max_rows
            places = _ranges(self._starts[full] + max_rows, extra)
            self._late, self._counts[full] = (self._order[places], np.repeat(full, extra)), max_rows
            self._leave_out(places)

    @cached_property
    def _members(self) -> Members:
        return Members(self._order, run_numbers(self._starts, self.members), self._starts, self._counts)

    @cached_property
    def inverse(self) -> np.ndarray:
        """Each row's group, or -1 unless it is a member."""
        inverse = np.full(self._total, -1, np.int32)
        inverse[self._order] = self._members.groups
        return inverse

    @property
    def row_groups(self) -> np.ndarray:
        """`inverse`, with the group of each row that `cap` left out."""
        found = self.inverse.copy()
        if self._late:
            found[self._late[0]] = self._late[1]
        return found

    def cells(self, extents: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each group's coordinates in a row-major grid, and its number of members."""
        return unflatten(self.keys, extents), self._counts.astype(np.int32)

    def reduce(self, features: np.ndarray, reduce: str, dtype: np.dtype) -> np.ndarray:
        """Each group's features, reduced in row order."""
        return reduce_rows(features, self._members, reduce, dtype)

    def vote(self, labels: np.ndarray, ignored: int | None) -> np.ndarray:
        """Each group's most frequent label, the smallest on a tie. `ignored` wins only alone."""
        return majority(labels.take(self._order), self._members.groups, self._starts, ignored)

    def padded(self, table: np.ndarray, slots: int) -> np.ndarray:
        """`[groups, slots, C]`: each group's rows of `table` in their order, and then zeros."""
        rows, groups, starts, _ = self._members
        padded = np.zeros((self.size, slots, table.shape[1]), table.dtype)
        places = (np.arange(self.size) * slots - starts).take(groups)
        places += np.arange(len(rows))
        whole_row = np.dtype((np.void, table.shape[1] * table.itemsize))  # Far quicker to scatter.
        padded.view(whole_row).put(places, table.take(rows, axis=0).view(whole_row))
        return padded


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The numbers of several ranges, one range after another."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
