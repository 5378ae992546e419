"""Some rows of a reading, and what holds of all the pieces of one input."""

from dataclasses import replace
from typing import Any

import numpy as np

from voxtool.inputs import Reading
from voxtool.ops.sources import without_job

PER_ROW = ("coords", "batch", "features", "labels", "core")


def arrays_of(reading: Reading) -> dict[str, np.ndarray]:
    """The arrays that have a row for each point or voxel."""
    return {name: array for name in PER_ROW if (array := getattr(reading, name)) is not None}


def outline_of(reading: Reading, before: Reading | None) -> Reading:
    """A reading with no rows that describes this piece and the `before` ones, in types that hold them all.

    The types may differ, since a missing number makes a column of integers one of floats.
    """
    arrays = {name: array[:0].copy() for name, array in arrays_of(reading).items()}
    stored, categories, precision = reading.stored_columns, reading.categorical, reading.precision
    if before:
        arrays = {name: np.concatenate([array, getattr(before, name)]) for name, array in arrays.items()}
        pairs = zip(stored, before.stored_columns, strict=True)
        stored = tuple((name, np.result_type(ours, theirs)) for (name, ours), (_, theirs) in pairs)
        categories = tuple(column for column in categories if column in before.categorical)
        precision = "float64" if before.precision == "float64" else precision
    fields: dict[str, Any] = {"stored_columns": stored, "categories": categories, "precision": precision}
    fields.update(arrays)
    return replace(reading, attrs=without_job(reading.attrs), **fields)


def finite_rows(points: np.ndarray) -> np.ndarray:
    """Whether each point has a position."""
    return np.isfinite(points[:, 0]) & np.isfinite(points[:, 1]) & np.isfinite(points[:, 2])
