"""A class for each point of a scene, which come a tile at a time and are read in the file's order."""

from collections import defaultdict
from itertools import pairwise
from typing import IO

import numpy as np

from voxtool.inputs.formats.numpy_files import read_values

KEEP_CLASS = -1
"""In place of a class: the point keeps the one that it has."""
_RECORD = np.dtype([("row", np.int32), ("class", np.int32)])


class PointClasses:
    """They are appended to `store`, and only where each step's lie is kept in memory."""

    STEP = 1 << 18

    def __init__(self, count: int, store: IO[bytes], default: int | None = None) -> None:
        self._default = KEEP_CLASS if default is None else default
        self.count = self.missing = count
        self.largest, self._store, self._end = 0, store, 0
        self._runs: dict[int, list[tuple[int, int]]] = defaultdict(list)
        """By each step's number: the first record and the length of the runs that have its points."""

    def add(self, rows: np.ndarray, classes: np.ndarray) -> None:
        """The classes of the points at these ascending rows. A negative one is no class."""
        has_class = classes >= 0
        records = np.empty(np.count_nonzero(has_class), _RECORD)
        records["row"], records["class"] = rows[has_class], classes[has_class]
        self._store.write(records.view(np.uint8).data)
        steps, firsts = np.unique(records["row"] // self.STEP, return_index=True)
        for step, (first, end) in zip(
            steps.tolist(), pairwise([*firsts.tolist(), len(records)]), strict=True
        ):
            self._runs[step].append((self._end + first, end - first))
        self._end += len(records)
        self.missing -= len(records)
        self.largest = max(self.largest, int(classes.max(initial=0)))

    def of_step(self, step: int) -> np.ndarray:
        """Those of `STEP` points, or of the last few, with the default where none was added."""
        classes = np.full(min(self.STEP, self.count - step * self.STEP), self._default, np.int32)
        for first, length in self._runs[step]:
            self._store.seek(first * _RECORD.itemsize)
            records = read_values(self._store, (length,), _RECORD, None)
            classes[records["row"] - step * self.STEP] = records["class"]
        return classes

    def close(self) -> None:
        """Free the store."""
        self._store.close()
