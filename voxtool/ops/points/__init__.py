"""Moving features between points and voxels, and interpolating them at points.

Results have the widest float type among the features and gradients, or float64 if none has one. Weights and
positions have no say in that. One kind of device gives the same bits on every run.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from voxtool.backends.arrays import operands, to_host
from voxtool.core.arguments import check_choice, whole_number
from voxtool.core.dtypes import check_dtype, float_dtype
from voxtool.core.errors import DataError
from voxtool.core.geometry import PerAxis
from voxtool.core.limits import check_rows
from voxtool.core.results import Array
from voxtool.ops.cells import level_beside, voxels_in
from voxtool.ops.features import Backend, as_floats, as_int32, check_features
from voxtool.ops.rulebook.level import Level

REDUCTIONS = ("sum", "mean", "max")
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Corners(NamedTuple):
    """The cells around each of Q points, with the last axis running fastest."""

    rows: Array
    """int32 `[2**D, Q]`: each cell's voxel, or -1."""
    weights: Array
    """`[2**D, Q]`. A point's add up to 1, with those of its missing cells."""


def _real(array: Array) -> Array:
    """Weights or positions as float32, if they are floats that this holds, or else as float64."""
    return (
        array
        if array is None
        else as_floats(array, _FLOAT32 if float_dtype(array).itemsize <= 4 else _FLOAT64)
    )


def _check_positions(positions: Array) -> None:
    frames = (positions := to_host(positions))[:, 0]
    if not (
        is_good := np.isfinite(positions).all(axis=1) & (frames >= 0) & (frames == np.floor(frames))
    ).all():
        row = int(is_good.argmin())
        raise DataError(
            f"{np.count_nonzero(~is_good):,} positions are not finite, or do not begin with a frame. "
            f"The first is row {row}, {tuple(positions[row].tolist())}.",
            "Give rows (batch, c1 .. cD) in cells, with the axes in the voxels' order.",
        )


def _check_links(rows: Array, voxels: int) -> None:
    rows = to_host(rows)
    if rows.size and (rows.min() < -1 or rows.max() >= voxels):
        bad = (rows < -1) | (rows >= voxels)
        raise DataError(
            f"{np.count_nonzero(bad):,} of the rows are out of range for {voxels:,} voxels; "
            f"the first is {rows[bad][0]}.",
            "Give each point a row from 0 to the number of voxels - 1, or -1 for none.",
        )


def _placed(
    voxels: Any, coords: Array, positions: Array, shape: PerAxis | None, batch_size: int | None
) -> tuple[Level, Backend, Array]:
    """The voxels' level, a backend that checks the positions, and those as it takes them."""
    check_dtype(positions, "Positions", "iuf")
    level, positions = (
        level_beside(voxels, coords, positions, "positions", shape, batch_size),
        _real(positions),
    )
    return level, Backend(__name__, positions, partial(_check_positions, positions)), positions


def _corners(backend: Backend, level: Level, positions: Array) -> Corners:
    return Corners(*backend.call("corners", level, *backend.typed(positions), **backend.watch))


def corners(
    coords: Any, positions: Array, *, shape: PerAxis | None = None, batch_size: int | None = None
) -> Corners:
    """The rows and weights with which `to_points` does what `interpolate` does. They serve any features.

    `to_voxels` with them spreads the points' values over their corners, which is also known as splatting.
    """
    voxels = voxels_in(coords)
    with operands(voxels.coords, positions) as (coords, positions):
        level, backend, positions = _placed(voxels, coords, positions, shape, batch_size)
        with backend:
            return _corners(backend, level, positions)


def interpolate(
    coords: Any,
    positions: Array,
    features: Any = None,
    *,
    shape: PerAxis | None = None,
    batch_size: int | None = None,
) -> Array:
    """`[Q, C]`: the voxels' features at some points, linear along each axis: trilinear in three dimensions.

    A corner that is no voxel counts as 0, and the others are not scaled up.

    Args:
        coords: Distinct integer rows `[N, 1 + D]`, or a result or a sparse tensor, as for `rulebook`.
        positions: `[Q, 1 + D]`, in cells and with the columns of `coords`, the batch first. The value of the
            cell c lies at the position c.
        features: `[N, C]`. The default is those of `coords`.
        shape, batch_size: The grid of `coords`. On a GPU, inferring it costs a pass and a wait.
    """
    voxels = voxels_in(coords, features)
    with operands(voxels.coords, positions, voxels.features) as (coords, positions, features):
        level, backend, positions = _placed(voxels, coords, positions, shape, batch_size)
        check_features(
            features, "The features", (len(coords), None), "[voxels, channels], a row for each of coords"
        )
        with backend:
            features = as_floats(features, float_dtype(features))
            return backend.call("gather_rows", *backend.typed(features), *_corners(backend, level, positions))


def interpolate_gradient(
    coords: Any,
    positions: Array,
    output_gradient: Array,
    *,
    shape: PerAxis | None = None,
    batch_size: int | None = None,
) -> Array:
    """`[N, C]`: a loss's gradient with respect to the features, from that of `interpolate`'s result."""
    voxels = voxels_in(coords)
    with operands(voxels.coords, positions, output_gradient) as (coords, positions, gradient):
        level, backend, positions = _placed(voxels, coords, positions, shape, batch_size)
        check_features(gradient, "The output gradient", (len(positions), None), "a row for each position")
        with backend:
            (rows, weights), gradient = (
                _corners(backend, level, positions),
                as_floats(gradient, float_dtype(gradient)),
            )
            return backend.call("scatter_rows", *backend.typed(gradient), rows, len(coords), weights)


def _linked(
    rows: Array, weights: Array | None, voxels: int, channels: int
) -> tuple[Backend, Array, Array | None]:
    """A backend that checks the rows, and they and the weights as it takes them."""
    if rows is None or rows.size or rows.dtype != float:  # An empty list has no integer type.
        check_dtype(rows, "The rows", "iu")
    if rows.ndim not in (1, 2) or (rows.ndim == 2 and not len(rows)):
        raise DataError(
            f"The rows have the shape {list(rows.shape)}, not [points] or [links, points].",
            "Give each point's voxel, such as a result's inverse, or the rows of voxtool.corners.",
        )
    check_rows(rows.shape[-1], "points")
    check_rows(voxels, "voxels")
    if weights is not None:
        check_features(weights, "The weights", rows.shape, "one for each of the rows")
    check = partial(_check_links, rows, voxels)
    if not channels:  # No kernel would look at them.
        check()
    narrowed = as_int32(rows.reshape(-1, 1) if rows.size else rows.reshape(0, 1).astype(np.int32))
    return Backend(__name__, rows, check), narrowed.reshape(rows.shape), _real(weights)


def to_points(features: Array, rows: Array, weights: Array | None = None) -> Array:
    """`[Q, C]`: for each point, the `features` `[N, C]` of its voxel, or the weighted sum of several voxels'.

    Args:
        rows: Integers `[Q]`, such as a result's `inverse`, or `[K, Q]`, as `corners` gives. -1 adds nothing.
        weights: One for each of the rows. The default is 1.

    The gradient with respect to the features is `to_voxels(output_gradient, rows, N, weights)`. For labels,
    or another value than 0 where a point has no voxel, use a result's own `to_points`.
    """
    with operands(features, rows, weights) as (features, rows, weights):
        check_features(features, "The features", (None, None), "[voxels, channels]")
        backend, rows, weights = _linked(rows, weights, *features.shape)
        with backend:
            features = as_floats(features, float_dtype(features))
            return backend.call("gather_rows", *backend.typed(features), rows, weights, **backend.watch)


def _check_values(values: Array, rows: Array) -> None:
    points = rows.shape[-1] if rows is not None and rows.ndim else None
    check_features(values, "The values", (points, None), "[points, channels], a row for each point")


def to_voxels(
    values: Array, rows: Array, count: int, weights: Array | None = None, *, reduce: str = "sum"
) -> Array:
    """`[count, C]`: for each voxel, the `sum`, `mean` or `max` of its points' weighted `values` `[Q, C]`.

    `rows` and `weights` are as for `to_points`. A voxel with no point gets zeros, and a NaN wins a maximum.
    The gradient of a sum is `to_points(output_gradient, rows, weights)`.
    """
    check_choice("reduction", reduce, REDUCTIONS)
    count = whole_number("count", count, 0)
    with operands(values, rows, weights) as (values, rows, weights):
        _check_values(values, rows)
        backend, rows, weights = _linked(rows, weights, count, values.shape[1])
        with backend:
            typed = backend.typed(as_floats(values, float_dtype(values)))
            return backend.call("scatter_rows", *typed, rows, count, weights, reduce, **backend.watch)


def to_voxels_gradient(values: Array, rows: Array, output_gradient: Array, *, reduce: str = "sum") -> Array:
    """`[Q, C]`: a loss's gradient with respect to the values, from that of `to_voxels`' result.

    `rows` is `[Q]`, with no weights. The points that tie for a maximum share its gradient evenly.
    """
    check_choice("reduction", reduce, REDUCTIONS)
    with operands(values, rows, output_gradient) as (values, rows, gradient):
        _check_values(values, rows)
        check_features(gradient, "The output gradient", (None, values.shape[1]), "a row for each voxel")
        backend, rows, _ = _linked(rows, None, *gradient.shape)
        if rows.ndim != 1:
            raise DataError("Each point must have one row.", "For a sum over several, use to_points.")
        values, gradient = (as_floats(each, float_dtype(values, gradient)) for each in (values, gradient))
        with backend:
            if reduce == "sum":
                return backend.call("gather_rows", *backend.typed(gradient), rows, **backend.watch)
            typed, maxima = backend.typed(values), None
            if reduce == "max":
                maxima = backend.call("scatter_rows", *typed, rows, len(gradient), None, reduce)
            return backend.call("share_gradient", *typed, rows, maxima, gradient, **backend.watch)
