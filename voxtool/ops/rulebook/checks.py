"""What is wrong with a level's rows. A GPU only detects a fault; these describe it, so messages agree."""

from typing import NoReturn

import numpy as np

from voxtool.backends.cpu.keys import flatten, infer_extents, run_starts, sort_keys
from voxtool.core.errors import DataError, DeviceError, LimitError, Text, worded
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_ROWS, format_shape
from voxtool.core.results import Array

_SHIFT = worded(
    lambda option: f"Subtract each axis's minimum ({option('shift', True)}). Batch numbers start at 0."
)
_MERGE = worded(lambda option: f"Coalesce the rows first ({option('merge', True)}).")
_ENLARGE = worded(lambda option: f"Check the order of the axes, or give a larger grid ({option('shape')}).")


def _refuse(coords: np.ndarray, bad: Array, problem: str, remedy: Text) -> NoReturn:
    first = int(bad.argmax())
    raise DataError(
        f"Rows {problem}: {np.count_nonzero(bad):,} of {len(coords):,}. "
        f"The first is row {first}, {tuple(coords[first].tolist())}.",
        remedy,
    )


def check_inside(coords: np.ndarray, extents: Shape) -> None:
    """Refuse negative and out-of-grid rows, whatever their integer type."""
    if not len(coords):
        return
    if coords.min() < 0:
        _refuse(coords, (coords < 0).any(axis=1), "with a negative coordinate", _SHIFT)
    if any(found > extent for found, extent in zip(infer_extents(coords), extents, strict=True)):
        outside = np.any([column >= extent for column, extent in zip(coords.T, extents, strict=True)], axis=0)
        problem = f"outside the grid {format_shape(extents[1:])} (batch size {extents[0]})"
        _refuse(coords, outside, problem, _ENLARGE)


def check_distinct(coords: np.ndarray, ordered_keys: np.ndarray, order: np.ndarray) -> None:
    """Refuse repeated rows, given the result of `sort_keys`."""
    starts = run_starts(ordered_keys)
    if not starts.all():
        repeated = np.zeros(len(coords), bool)
        repeated[order] = ~starts
        _refuse(coords, repeated, "that duplicate an earlier row", _MERGE)


def explain_fault(coords: np.ndarray, extents: Shape) -> NoReturn:
    """Raise the error for rows that a GPU has rejected."""
    check_inside(coords, extents)
    check_distinct(coords, *sort_keys(flatten(coords, extents)))
    raise DeviceError("The GPU rejected rows that are now valid.", "Do not change them while a call runs.")


def check_paddle_offsets(pairs: int) -> None:
    """Refuse more pairs than Paddle's int32 offsets can count."""
    if pairs > MAX_ROWS:
        raise LimitError(
            f"{pairs:,} pairs overflow the paddle layout's int32 offsets.", "Use another layout."
        )
