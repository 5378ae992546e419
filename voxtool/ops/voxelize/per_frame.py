"""What frames bring to a batch beside their rows: their names, their values and their columns' names."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from voxtool.core.errors import DataError


def joined_per_frame(frames: Sequence[Any]) -> dict[str, Any]:
    """The `batch_ids` and `frame_values` of results or readings that become one batch."""
    return {
        "batch_ids": _stacked([frame.batch_ids for frame in frames]),
        "frame_values": joined_values(frames) or None,
    }


def joined_values(frames: Sequence[Any]) -> dict[str, Any]:
    """Each frame value as one array; or if its form varies, as a list with None where a frame lacks it."""
    values = [frame.frame_values or {} for frame in frames]
    joined: dict[str, Any] = {}
    for name in dict.fromkeys(name for each in values for name in each):
        parts = [
            each.get(name, [None] * (frame.batch_size or 1))
            for each, frame in zip(values, frames, strict=True)
        ]
        stacked = _stacked(parts)
        joined[name] = [item for part in parts for item in part] if stacked is None else stacked
    return joined


def _stacked(parts: Sequence[Any]) -> np.ndarray | None:
    forms = {(part.shape[1:], part.dtype.kind in "SU") if hasattr(part, "shape") else None for part in parts}
    return np.concatenate(parts) if len(forms) == 1 and None not in forms else None


def check_column_order(frames: Iterable[Any]) -> None:
    """Refuse frames whose columns have different names. A frame whose file names none fits any."""
    named = [
        (number, names) for number, frame in enumerate(frames) if (names := frame.attrs.get("feature_names"))
    ]
    for number, names in named[1:]:
        first, first_names = named[0]
        if [name.lower() for name in names] != [name.lower() for name in first_names]:
            raise DataError(
                f"The frames differ in their columns: {', '.join(first_names)} in frame {first}, "
                f"and {', '.join(names)} in frame {number}.",
                "Name the same features, in one order, for every frame. If the columns mean the same, "
                "rename them, or voxelize each reading's `points`.",
            )
