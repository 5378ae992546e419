"""Between points and voxels with NumPy. Each function does what the one of its name in cuda.py does."""

from functools import reduce as fold
from itertools import product

import numpy as np

from voxtool.backends.cpu.keys import run_starts, sort_keys
from voxtool.backends.cpu.steps import rows_per_step
from voxtool.core.dtypes import sum_type
from voxtool.host.memory import check_host_memory
from voxtool.ops.cells.cpu import find_rows
from voxtool.ops.rulebook.level import Level

_CROWD = 128
"""A voxel with so many links is summed by itself, in float64."""


def corners(level: Level, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    dims = len(level.shape)
    check_host_memory((len(positions) << dims) * (4 + positions.itemsize), "The points' corners")
    is_finite = np.isfinite(positions).all(axis=1)
    positions = np.where(is_finite[:, None], positions, -2)
    low = np.floor(positions)
    upper = np.ascontiguousarray((positions - low).T[1:])
    low, shares = low.clip(-2, 2**31).astype(np.int64), (1 - upper, upper)
    moves = list(product((0, 1), repeat=dims))
    weights = np.empty((len(moves), len(positions)), positions.dtype)
    for move, line in zip(moves, weights, strict=True):
        line[:] = fold(np.multiply, (shares[high][axis] for axis, high in enumerate(move)), is_finite)
    return find_rows(level, low, moves), weights


@np.errstate(all="ignore")
def gather_rows(features: np.ndarray, rows: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    (voxels, channels), rows, kind = features.shape, np.atleast_2d(rows), sum_type(features.dtype.name)
    check_host_memory(rows.shape[1] * channels * features.itemsize, "The points' features")
    shape = rows.shape[1], channels
    if not voxels:
        return np.zeros(shape, features.dtype)
    features = np.ascontiguousarray(features)
    if weights is None and len(rows) == 1:
        result = features.take(rows[0], axis=0)
        result[rows[0] < 0] = 0
        return result
    result, step = np.empty(shape, features.dtype), rows_per_step(channels * len(rows))
    weights = (
        np.ones(rows.shape, kind) if weights is None else weights.reshape(rows.shape).astype(kind, copy=False)
    )
    for first in range(0, len(result), step):
        links, shares = rows[:, first : first + step].T, weights[:, first : first + step].T
        taken = features.take(links, axis=0).astype(kind, copy=False)
        taken[links < 0] = 0
        result[first : first + step] = np.einsum("qk,qkc->qc", np.where(links < 0, 0, shares), taken)
    return result


@np.errstate(all="ignore")
def scatter_rows(
    values: np.ndarray, rows: np.ndarray, count: int, weights: np.ndarray | None = None, reduce: str = "sum"
) -> np.ndarray:
    """Voxels go in the order of their numbers of links, so that those with an nth link are a prefix."""
    (points, channels), kind = values.shape, np.dtype(sum_type(values.dtype.name))
    check_host_memory(count * channels * values.itemsize + 48 * rows.size, "The voxels' features")
    values, result = np.ascontiguousarray(values), np.zeros((count, channels), values.dtype)
    linked = np.flatnonzero(rows >= 0)
    voxels, links = sort_keys(rows.take(linked).astype(np.int64), linked)
    starts = np.flatnonzero(run_starts(voxels))
    sizes = np.diff(starts, append=len(voxels))
    order = np.argsort(-sizes.clip(max=_CROWD).astype(np.int16), kind="stable")
    starts, sizes, sources = starts.take(order), sizes.take(order), links % points if rows.ndim > 1 else links
    shares = None if weights is None else weights.take(links).astype(kind, copy=False)[:, None]
    ufunc, step = np.maximum if reduce == "max" else np.add, rows_per_step(channels)

    def terms(places: np.ndarray) -> np.ndarray:
        taken = values.take(sources.take(places), axis=0).astype(kind, copy=False)
        return taken if shares is None else np.multiply(taken, shares.take(places, axis=0), out=taken)

    def store(own: slice, totals: np.ndarray) -> None:
        result[voxels.take(starts[own])] = (
            totals / sizes[own, None].astype(kind) if reduce == "mean" else totals
        )

    crowded = int(np.count_nonzero(sizes >= _CROWD))
    for voxel in range(crowded):
        places = np.arange(starts[voxel], starts[voxel] + sizes[voxel])
        parts = [
            ufunc.reduce(terms(places[first : first + step]), dtype=float)
            for first in range(0, len(places), step)
        ]
        store(slice(voxel, voxel + 1), ufunc.reduce(parts))
    for first in range(crowded, len(starts), step):
        own = slice(first, first + step)
        totals = terms(starts[own])
        for rank, prefix in enumerate((-sizes[own]).searchsorted(-np.arange(1, sizes[first])).tolist(), 1):
            ufunc(totals[:prefix], terms(starts[first : first + prefix] + rank), out=totals[:prefix])
        store(own, totals)
    return result


@np.errstate(all="ignore")
def share_gradient(
    values: np.ndarray, rows: np.ndarray, maxima: np.ndarray | None, dy: np.ndarray
) -> np.ndarray:
    kind = sum_type(values.dtype.name)
    takes_part = np.ones((len(rows), 1), bool) if maxima is None else values == gather_rows(maxima, rows)
    shares = dy.astype(kind) / scatter_rows(takes_part.astype(kind), rows, len(dy))
    return np.where(takes_part, gather_rows(shares, rows), 0).astype(values.dtype, copy=False)
