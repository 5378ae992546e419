"""Reading rows from a decoder that can only go forward."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from voxtool.inputs.formats.files import damaged


class ForwardRows:
    """Holds only the runs of rows that were asked for last. Going back starts the decoder again."""

    def __init__(self, decode: Callable[[], Iterator[np.ndarray]]) -> None:
        self._decode = decode
        self._coming: Iterator[np.ndarray] | None = None
        self._held: deque[tuple[int, np.ndarray]] = deque()
        """Each run, after the number of its first row."""
        self._end = 0

    def read(self, rows: range) -> np.ndarray:
        """A copy of one or more adjacent rows."""
        if self._coming is None or rows.start < (self._held[0][0] if self._held else self._end):
            self._coming, self._held, self._end = self._decode(), deque(), 0
        while True:
            while self._held and self._held[0][0] + len(self._held[0][1]) <= rows.start:
                self._held.popleft()
            if self._end >= rows.stop:
                break
            if (run := next(self._coming, None)) is None:
                raise damaged(f"its rows end after {self._end:,}, which is fewer than it states")
            self._held.append((self._end, run))
            self._end += len(run)
        wanted = ((first, run) for first, run in self._held if first < rows.stop)
        return np.concatenate([run[max(rows.start - first, 0) : rows.stop - first] for first, run in wanted])
