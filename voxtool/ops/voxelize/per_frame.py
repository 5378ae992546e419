"""What frames bring to a batch beside their rows: their names, their values and their columns' names."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from voxtool.core.errors import DataError


def joined_per_frame(frames: Sequence[Any]) -> dict[str, Any]:
    """`batch_ids` and `frame_values`, but for what some frame lacks or has in another form, such as boxes."""
    values = [frame.frame_values or {} for frame in frames]
    joined = {name: _stacked([each.get(name) for each in values]) for name in values[0]}
    return {
        "batch_ids": _stacked([frame.batch_ids for frame in frames]),
        "frame_values": {name: array for name, array in joined.items() if array is not None} or None,
    }


def _stacked(parts: Sequence[Any]) -> np.ndarray | None:
    forms = {None if part is None else (part.shape[1:], part.dtype.kind in "SU") for part in parts}
    return np.concatenate(parts) if len(forms) == 1 and None not in forms else None


def check_column_order(frames: Iterable[Any]) -> None:
    """Refuse frames that have a named column in different places. Other names may well mean the same."""
    seen: dict[str, tuple[int, int, Sequence[str]]] = {}
    for number, frame in enumerate(frames):
        names = frame.attrs.get("feature_names") or ()
        for name, place in {name.lower(): place for place, name in enumerate(names)}.items():
            first_place, first, first_names = seen.setdefault(name, (place, number, names))
            if place != first_place:
                raise DataError(
                    f"The frames differ in their columns: {', '.join(first_names)} in frame {first}, "
                    f"and {', '.join(names)} in frame {number}.",
                    "Name the same features, in one order, for every frame.",
                )
