"""Where each frame begins in a result's arrays. A file of many frames stores that, as `frame_starts`."""

import numpy as np

from voxtool.backends.arrays import to_host
from voxtool.core.results import Array, FromPoints, Result
from voxtool.ops.rulebook import Rulebook
from voxtool.ops.rulebook.layouts import layout_named

GROUP = "frame_starts"
PARTS = ("coords", "out_indices", "points")
_FEWEST_FRAMES = 64
"""With fewer, finding the frames when a file is first read costs too little to be worth a dataset."""


def frame_column(result: Result, part: str) -> Array | None:
    """The frame of each of the result's voxels, output voxels or points; None if it does not record that."""
    if part == "coords":
        return vars(result)["coords"][:, 0]
    if part == "points":
        return getattr(result, "point_batch", None)
    if not isinstance(result, Rulebook):
        return None
    return result.out_indices[0] if layout_named(result.layout).by_column else result.out_indices[:, 0]


def starts_of(column: np.ndarray, frames: int) -> np.ndarray | None:
    """int64 `[frames + 1]`: where each frame's run begins. None unless the frames come one after another."""
    if (column[1:] < column[:-1]).any():
        return None
    return np.ascontiguousarray(column).searchsorted(np.arange(frames + 1, dtype=np.int32)).astype(np.int64)


def frame_starts(result: Result) -> dict[str, np.ndarray]:
    """The index to store with `result`, by dataset path."""
    frames = getattr(result, "batch_size", None) or 0
    if hasattr(result, "input_count") or vars(result).get("coords") is None:  # Padding is in no frame.
        return {}
    # Far more frames than voxels would make the index the largest array.
    if not isinstance(result, FromPoints) or not _FEWEST_FRAMES <= frames <= 16 * len(vars(result)["coords"]):
        return {}
    columns = {part: column for part in PARTS if (column := frame_column(result, part)) is not None}
    found = {f"{GROUP}/{part}": starts_of(to_host(column), frames) for part, column in columns.items()}
    return {path: starts for path, starts in found.items() if starts is not None}
