"""The frames that a pair of graphs can hold, and when and how far that grows."""

from collections import deque
from collections.abc import Mapping
from math import ceil
from operator import le
from typing import NamedTuple

from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_EXTENT, MAX_ROWS

PATIENCE = 3
"""How often something must keep a call out of the graph before new graphs are worth their time."""
_RECENT_CALLS = 100


class Needs(NamedTuple):
    """What one frame needs. On the input level, a row that repeats a cell counts twice."""

    rows: Mapping[int, int]
    extents: Shape
    repeats: bool


class Room(NamedTuple):
    """The most rows on each level, the rows to choose kernels for, and the largest batch size and grid."""

    capacities: Mapping[int, int]
    usual_rows: Mapping[int, int]
    extents: Shape
    takes_repeats: bool

    def has_rows_for(self, needs: Needs) -> bool:
        """Whether every level fits."""
        return all(rows <= self.capacities[level] for level, rows in needs.rows.items())

    def has_grid_for(self, extents: Shape) -> bool:
        """Whether the batch size and the grid fit."""
        return all(map(le, extents, self.extents))


class Growth:
    """Decides on the room, from the frames that the last one did not hold."""

    def __init__(self, headroom: float, most_rows: Mapping[int, int]) -> None:
        self._headroom, self.most_rows = headroom, dict(most_rows)
        self._overflows: deque[int] = deque(maxlen=PATIENCE)

    def room_for(self, needs: Needs, room: Room | None, call: int) -> Room | None:
        """A new room that holds the frame of this call. None if the old one is to stay.

        Repeats and larger grids get room at once, since a dataset that has one has more.
        """
        if room is None or not room.has_rows_for(needs):
            self.most_rows = {
                level: max(rows, self.most_rows.get(level, 0)) for level, rows in needs.rows.items()
            }
        if room is None:
            return Room(self._capacities(), needs.rows, needs.extents, needs.repeats)
        if room.has_grid_for(needs.extents) and needs.repeats <= room.takes_repeats:
            if room.has_rows_for(needs):
                return None
            self._overflows.append(call)
            if len(self._overflows) < PATIENCE or call - self._overflows[0] >= _RECENT_CALLS:
                return None
        self._overflows.clear()
        extents = tuple(
            old if new <= old else min(ceil(new * self._headroom), MAX_EXTENT)
            for new, old in zip(needs.extents, room.extents, strict=True)
        )
        usual_rows = room.usual_rows if room.has_rows_for(needs) else needs.rows
        return Room(self._capacities(), usual_rows, extents, needs.repeats or room.takes_repeats)

    def _capacities(self) -> dict[int, int]:
        return {level: min(ceil(rows * self._headroom), MAX_ROWS) for level, rows in self.most_rows.items()}
