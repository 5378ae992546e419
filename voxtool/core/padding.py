"""What is known about rows in a buffer of fixed capacity, on any device."""

from enum import IntEnum
from typing import NamedTuple


class Fault(IntEnum):
    """Why a buffer was left empty."""

    NONE = 0
    TOO_MANY = 1
    BAD_COUNT = 2
    """The caller's count was negative, or more than the rows of its array."""
    BAD_ROWS = 3
    """Voxels repeat or lie outside the grid, or points lie outside the batch."""


class Occupancy(NamedTuple):
    """One row of a status array, as in occupancy.cuh."""

    rows: int
    """0 after a fault."""
    dirty: int
    needed: int
    """The rows, had there been no fault."""
    fault: int
