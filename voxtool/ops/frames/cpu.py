"""Work on whole frames with NumPy. Each function does what the one of its name in cuda.py does."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from voxtool.backends.cpu.keys import run_starts, sort_keys
from voxtool.backends.cpu.steps import VALUES_PER_STEP, rows_per_step
from voxtool.core.dtypes import sum_type
from voxtool.host.memory import check_host_memory

_ROWS_PER_SUM = 32
"""So many are added in their own type, and those sums in float64."""


class FrameRows(NamedTuple):
    """Each row's frame, each frame's number of rows, and the rows by frame unless they come so."""

    frame_of: np.ndarray
    counts: np.ndarray
    order: np.ndarray | None


def frame_rows(coords: np.ndarray, frames: int, ordered: bool = True) -> FrameRows:
    """For rows whose first column is a frame below `frames`. `broadcast` does not need them `ordered`."""
    check_host_memory(16 * frames, f"Working on {frames:,} frames")
    frame_of = coords[:, 0].astype(np.int64)
    order = sort_keys(frame_of)[1] if ordered and (frame_of[1:] < frame_of[:-1]).any() else None
    return FrameRows(frame_of, np.bincount(frame_of, minlength=frames), order)


def _steps(array: np.ndarray, counts: np.ndarray) -> Iterator[slice]:
    """Runs of rows. If the frames are long, each run ends with its frame, since one frame is quicker."""
    step = rows_per_step(array.shape[1])
    are_long = array.size >= VALUES_PER_STEP // 16 * len(counts)
    for start, end in pairwise([0, *counts.cumsum().tolist()] if are_long else [0, len(array)]):
        yield from (slice(first, min(first + step, end)) for first in range(start, end, step))


def _widened(values: np.ndarray) -> np.ndarray:
    return values if values.itemsize > 2 else values.astype(np.float32)


def _reduced(ufunc: np.ufunc, values: np.ndarray) -> np.ndarray:
    """`ufunc.reduce` in float64. NumPy is slow on narrow rows, so they are first folded as wide ones."""
    if (folds := len(values) // _ROWS_PER_SUM) < 2:
        return ufunc.reduce(values, dtype=np.float64)
    whole = values[: folds * _ROWS_PER_SUM].reshape(_ROWS_PER_SUM, folds, values.shape[1])
    rest = np.concatenate([ufunc.reduce(whole), values[folds * _ROWS_PER_SUM :]])
    return ufunc.reduce(rest, dtype=np.float64)


def _frames_of(rows: FrameRows, chosen: slice | np.ndarray) -> np.ndarray:
    """The frames of some rows, as one number if all are the same."""
    frames = rows.frame_of[chosen]
    return frames[0] if frames[0] == frames[-1] and (frames == frames[0]).all() else frames


@np.errstate(all="ignore")
def _by_frame(
    ufunc: np.ufunc, rows: FrameRows, term: Callable[..., np.ndarray], *arrays: np.ndarray
) -> np.ndarray:
    """float64 `[B, C]`: the reduction of `term(frames, *rows of the arrays)`, and 0 for a frame with no rows.

    `frames` indexes an array `[B, C]` so that it goes with those rows.
    """
    shape = len(rows.counts), arrays[0].shape[1]
    check_host_memory(16 * shape[0] * shape[1], f"Reducing {shape[0]:,} frames")
    results = np.full(shape, -np.inf if ufunc is np.maximum else 0.0)
    for step in _steps(arrays[0], rows.counts):
        chosen = step if rows.order is None else rows.order[step]
        frames = _frames_of(rows, chosen)
        parts = (each[chosen] if isinstance(chosen, slice) else each.take(chosen, axis=0) for each in arrays)
        values = term(frames, *map(_widened, parts))
        if frames.ndim:
            starts = np.flatnonzero(run_starts(frames))
            frames, found = frames[starts], ufunc.reduceat(values, starts, dtype=np.float64)
        else:
            found = _reduced(ufunc, values)
        results[frames] = ufunc(results[frames], found)
    results[rows.counts == 0] = 0
    return results


@np.errstate(all="ignore")
def _by_row(rows: FrameRows, formula: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """`formula(frames, *rows of the arrays)`, in the type of the first array."""
    check_host_memory(arrays[0].nbytes, "The result")
    result = np.empty(arrays[0].shape, arrays[0].dtype)
    for step in _steps(result, rows.counts):
        result[step] = formula(_frames_of(rows, step), *(_widened(each[step]) for each in arrays))
    return result


def _shares(values: np.ndarray, rows: FrameRows) -> np.ndarray:
    return values / np.maximum(rows.counts, 1)[:, None]


@np.errstate(over="ignore")
def pool(features: np.ndarray, rows: FrameRows, reduce: str) -> np.ndarray:
    results = _by_frame(np.maximum if reduce == "max" else np.add, rows, lambda _, x: x, features)
    return (_shares(results, rows) if reduce == "mean" else results).astype(features.dtype)


@np.errstate(over="ignore")
def pool_products(features: np.ndarray, rows: FrameRows, others: np.ndarray) -> np.ndarray:
    return _by_frame(np.add, rows, lambda _, x, y: x * y, features, others).astype(features.dtype)


def pool_gradient(
    features: np.ndarray, rows: FrameRows, reduce: str, pooled: np.ndarray | None, dy: np.ndarray
) -> np.ndarray:
    if reduce != "max":
        shares = _shares(_widened(dy), rows).astype(dy.dtype) if reduce == "mean" else dy
        check_host_memory(features.nbytes, "The gradient")
        return shares.take(rows.frame_of, axis=0)
    assert pooled is not None
    maxima = _widened(pooled)
    ties = _by_frame(
        np.add, rows, lambda frames, x: (x == maxima.take(frames, axis=0)).astype(x.dtype), features
    )
    shares = (_widened(dy) / np.maximum(ties, 1)).astype(maxima.dtype)
    return _by_row(
        rows,
        lambda frames, x: np.where(x == maxima.take(frames, axis=0), shares.take(frames, axis=0), 0),
        features,
    )


def broadcast(features: np.ndarray, rows: FrameRows, per_frame: np.ndarray, operation: str) -> np.ndarray:
    own, ufunc = _widened(per_frame), getattr(np, operation)
    return _by_row(rows, lambda frames, x: ufunc(x, own.take(frames, axis=0)), features)


@np.errstate(all="ignore")
def moments_of(features: np.ndarray, rows: FrameRows, eps: float) -> np.ndarray:
    kind = sum_type(features.dtype.name)
    mean = _shares(_by_frame(np.add, rows, lambda _, x: x, features), rows).astype(kind)
    squares = _by_frame(np.add, rows, lambda frames, x: np.square(x - mean.take(frames, axis=0)), features)
    return np.stack([mean, 1 / np.sqrt(_shares(squares, rows) + eps)], axis=1, dtype=kind)


@np.errstate(all="ignore")
def normalize(
    features: np.ndarray, rows: FrameRows, weight: np.ndarray | None, bias: np.ndarray | None, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    moments = moments_of(features, rows, eps)
    mean, scale = moments[:, 0].copy(), moments[:, 1] * (1 if weight is None else weight)

    def normalized(frames: np.ndarray, x: np.ndarray) -> np.ndarray:
        y = x - mean.take(frames, axis=0)
        y *= scale.take(frames, axis=0)
        return y if bias is None else np.add(y, bias, out=y)

    return _by_row(rows, normalized, features), moments


@np.errstate(all="ignore")
def normalize_gradients(
    features: np.ndarray, rows: FrameRows, weight: np.ndarray | None, moments: np.ndarray, dy: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    (mean, scale), kind = np.ascontiguousarray(moments.swapaxes(0, 1)), moments.dtype
    scale = np.where(rows.counts[:, None], scale, 0)
    totals = _by_frame(np.add, rows, lambda _, y: y, dy)
    slopes = scale * _by_frame(
        np.add, rows, lambda frames, x, y: (x - mean.take(frames, axis=0)) * y, features, dy
    )
    level, tilt = _shares(totals, rows).astype(kind), (_shares(slopes, rows) * scale).astype(kind)
    gain = scale * (1 if weight is None else weight)

    def gradient(frames: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        dx = mean.take(frames, axis=0) - x
        dx *= tilt.take(frames, axis=0)
        dx += y
        dx -= level.take(frames, axis=0)
        return np.multiply(dx, gain.take(frames, axis=0), out=dx)

    return _by_row(rows, gradient, features, dy), slopes.sum(0).astype(kind), totals.sum(0).astype(kind)
