"""Grouping rows that have equal keys."""

from collections.abc import Sequence

import numpy as np

from voxtool.backends.cpu.keys import run_starts, sort_keys, unflatten
from voxtool.backends.cpu.reduce import reduce_rows


class Groups:
    """Rows grouped by int64 key, in ascending key order. Rows with a negative key are in no group."""

    def __init__(self, keys: np.ndarray, max_rows: int | None = None) -> None:
        """Only the first `max_rows` rows of each key join its group."""
        if keys.min(initial=0) < 0:
            rows = np.flatnonzero(keys >= 0)
            ordered, order = sort_keys(keys[rows])
            order = rows[order]
        else:
            ordered, order = sort_keys(keys)
        starts = np.flatnonzero(run_starts(ordered))
        counts = np.diff(starts, append=len(order))
        groups = np.repeat(np.arange(len(starts), dtype=np.int32), counts)
        if max_rows is not None:
            groups[np.arange(len(order)) - np.repeat(starts, counts) >= max_rows] = -1
            np.minimum(counts, max_rows, out=counts)

        self.size = len(starts)
        self.members = int(counts.sum())
        self.keys, self.first_rows, self.counts = ordered[starts], order[starts], counts.astype(np.int32)
        self.inverse = np.full(len(keys), -1, np.int32)
        self.inverse[order] = groups

    def cells(self, extents: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each group's coordinates in a row-major grid, and its number of rows."""
        return unflatten(self.keys, extents), self.counts

    def reduce(self, features: np.ndarray, reduce: str, dtype: np.dtype) -> np.ndarray:
        """Each group's features, reduced in row order."""
        return reduce_rows(features, self.inverse, self.first_rows, self.counts, reduce, dtype)
