"""The arrays that come with points: labels, further features, and lists of frames."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from voxtool.backends.arrays import beside, empty_beside
from voxtool.core.dtypes import check_dtype, is_bfloat16
from voxtool.core.errors import DataError
from voxtool.core.geometry import Shape
from voxtool.core.results import Array


def _mismatch(name: str, array: Array, stack: Shape) -> DataError:
    points = " x ".join(f"{count:,}" for count in stack)
    found = f"{len(array):,} {name}" if array.ndim == 1 else f"{name} of shape {array.shape}"
    return DataError(
        f"There are {points} points, but {found}.", f"Give the {name} of each point, in their order."
    )


def checked_labels(labels: Array, stack: Shape) -> Array:
    """Integers `[N]`, for points whose leading axes are `stack`."""
    if labels.size:
        check_dtype(labels, "Labels", "iu")
    if labels.shape not in (stack, (*stack, 1), (prod(stack),)):
        raise _mismatch("labels", labels, stack)
    return labels.reshape(prod(stack)).astype(
        labels.dtype if labels.dtype.kind in "iu" else np.int64, copy=False
    )


def _common_dtype(arrays: Sequence[Array]) -> np.dtype:
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return dtypes.pop()
    return np.result_type(*(np.float32 if is_bfloat16(dtype) else dtype for dtype in dtypes))


def with_columns(points: Array, columns: Array, stack: Shape) -> Array:
    """`[N, C + F]`: the points, and `columns` after them, in a dtype that holds both."""
    check_dtype(columns, "Features", "biuf")
    leading = stack if columns.shape[: len(stack)] == stack else (len(points),)
    if columns.shape[: len(leading)] != leading:
        raise _mismatch("features", columns, stack)
    own, more = points.shape[1], prod(columns.shape[len(leading) :])
    table = empty_beside(points, (len(points), own + more), _common_dtype([points, columns]))
    table[:, :own], table[:, own:] = points, columns.reshape(len(points), more)
    return table


def is_frame_list(points: Any) -> bool:
    """Whether `points` is a list of `[N, C]` arrays or of nested lists, and not one frame's rows."""
    if not isinstance(points, (list, tuple)):
        return False
    if not points or hasattr(points[0], "ndim"):
        return not points or points[0].ndim == 2
    return isinstance(points[0], list | tuple) and any(np.ndim(row) for row in points[0][:1])


def join_frames(name: str, frames: Sequence[Array], lengths: Sequence[int]) -> Array:
    """The arrays of several frames, from `operands`, end to end. Each must have its frame's length."""
    if len(frames) != len(lengths):
        raise DataError(
            f"There are {len(lengths):,} frames of points, but {len(frames):,} of {name}.",
            "Give a list with one array for each frame.",
        )
    for number, (frame, length) in enumerate(zip(frames, lengths, strict=True)):
        check_dtype(frame, name.capitalize())
        if frame.shape[:1] != (length,):
            raise _mismatch(name, frame, (length,)).at(f"frame {number}")
        if frame.shape[1:] != frames[0].shape[1:]:
            raise DataError(
                f"The {name} have shape {frames[0].shape} in frame 0, and {frame.shape} in frame {number}.",
                "Give every frame the same columns.",
            )
    dtype = _common_dtype([frame for frame in frames if len(frame)] or frames)
    joined, start = empty_beside(frames[0], (sum(lengths), *frames[0].shape[1:]), dtype), 0
    for frame in frames:
        joined[start : (start := start + len(frame))] = frame
    return joined


def frame_numbers(lengths: Sequence[int], points: Array) -> Array:
    """Each point's frame, where the points are."""
    return beside(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths), points)
