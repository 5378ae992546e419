"""From points to sorted voxels."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from voxtool.backends.arrays import operands, to_host
from voxtool.backends.dispatch import backend_of
from voxtool.backends.reductions import ReductionOverflowError, reduced_dtype
from voxtool.core.arguments import flag, whole_number
from voxtool.core.dtypes import check_dtype, kind_of
from voxtool.core.errors import DataError
from voxtool.core.geometry import PerAxis, Shape, per_axis
from voxtool.core.limits import check_grid, check_rows, format_shape
from voxtool.core.results import Array, Voxels
from voxtool.ops.voxelize.lattice import Lattice, fitted_lattice, ranged_lattice
from voxtool.ops.voxelize.options import VoxelOptions

__all__ = ["VoxelOptions", "voxelize", "voxelize_with"]


def voxelize(
    points: Array,
    voxel_size: float | Sequence[float],
    range: Sequence[float] | None = None,
    *,
    reduce: str = "mean",
    max_points: int | None = None,
    max_voxels: int | None = None,
    axes: str = "zyx",
    precision: str | None = None,
    batch: Array | None = None,
    batch_size: int | None = None,
    shape: PerAxis | None = None,
    features: bool = True,
) -> Voxels:
    """Find the voxels that points fall in, as sorted rows `(batch, z, y, x)`.

    Args:
        points: Real numbers `[N, C]`, or `[B, N, C]` for B frames: x, y, z, then any features.
        voxel_size: One size, or x, y, z.
        range: `x0, y0, z0, x1, y1, z1`; points outside are dropped. Without it, every finite point is kept.
        reduce: How a voxel's points become its features: `mean`, `sum`, `max`, `min` or `first`.
        max_points: Keep only the first so many points of each voxel.
        max_voxels: Keep only the first so many voxels seen in each frame.
        axes: `zyx` or `xyz`, the order of the output's columns.
        precision: `float32` or `float64`. The default is float32 for floats of up to 32 bits, else float64.
        batch: Integers `[N]`: each point's frame, for frames of different lengths.
        batch_size: The number of frames. The default is the largest of `batch` + 1.
        shape: A larger grid to record as `spatial_shape`, in the order of `axes`.
        features: False skips the features.

    Returns:
        For M voxels: int32 `coords` `[M, 4]`, `inverse` `[N]` (-1 for a dropped point) and `counts` `[M]`;
        `features` `[M, C]` of the points' type; float64 for a mean of integers.
    """
    options = VoxelOptions.create(voxel_size, range, reduce, max_points, max_voxels, axes, precision)
    features = flag("features", features)
    return voxelize_with(points, options, batch=batch, batch_size=batch_size, shape=shape, features=features)


def voxelize_with(
    points: Array,
    options: VoxelOptions,
    *,
    batch: Array | None = None,
    batch_size: int | None = None,
    shape: PerAxis | None = None,
    features: bool = True,
) -> Voxels:
    """`voxelize`, with options that are already checked."""
    with operands(points, batch) as (points, batch):
        _check_arrays(points, batch)
        backend = backend_of(__name__, points)
        frames, frame_rows = _count_frames(backend, points, batch, batch_size), points.shape[-2]
        if points.ndim == 3:
            points = points.reshape(len(points) * frame_rows, points.shape[2])
        lattice, origin = _lattice(backend, points, options)
        spatial_shape = _target_shape(lattice.shape, shape)
        check_grid((frames, *spatial_shape))

        groups, not_finite, out_of_range, bad_batch = backend.group_points(
            points, batch, frames, frame_rows, lattice, options, ordered=features
        )
        if bad_batch:
            raise _bad_batch(batch, frames)
        coords, counts = groups.cells((frames, *lattice.shape))
        return Voxels(
            coords=coords,
            features=_reduce(groups, points, options.reduce) if features else None,
            inverse=groups.inverse,
            counts=counts,
            spatial_shape=spatial_shape,
            batch_size=frames,
            origin=origin,
            voxel_size=options.voxel_size,
            axes=options.axes,
            not_finite=not_finite,
            out_of_range=out_of_range,
            over_cap=len(points) - not_finite - out_of_range - groups.members,
        )


def _check_arrays(points: Array, batch: Array | None) -> None:
    check_dtype(points, "Points", "iuf")
    if points.ndim not in (2, 3) or points.shape[-1] < 3:
        raise DataError(
            f"Points must be [N, C] or [B, N, C], not an array of shape {points.shape}.",
            "Give at least the columns x, y and z.",
        )
    check_rows(points.size // points.shape[-1], "points")
    if batch is not None:
        check_dtype(batch, "batch", "iu")
        if points.ndim != 2 or batch.shape != points.shape[:1]:
            raise DataError(
                f"batch has shape {batch.shape}, but the points have shape {points.shape}.",
                "Give [N, C] points and one frame number for each.",
            )


def _count_frames(backend: ModuleType, points: Array, batch: Array | None, batch_size: int | None) -> int:
    stacked = len(points) if points.ndim == 3 else 1
    if batch_size is not None:
        return whole_number("batch_size", batch_size, stacked if points.size else 0)
    return stacked if batch is None else backend.count_frames(batch)


def _lattice(backend: ModuleType, points: Array, options: VoxelOptions) -> tuple[Lattice, tuple[float, ...]]:
    """The lattice, and its low corner in x, y, z order."""
    narrow = kind_of(points.dtype) == "f" and points.itemsize <= 4
    precision = options.precision or ("float32" if narrow else "float64")
    if options.range:
        return ranged_lattice(options, precision), options.range[:3]
    lattice = fitted_lattice(options, precision, backend.finite_bounds(points))
    corner = zip(options.in_axes(lattice.first), options.voxel_size, strict=True)
    return lattice, tuple(cell * size for cell, size in corner)


def _target_shape(needed: Shape, shape: PerAxis | None) -> Shape:
    if shape is None:
        return needed
    target = per_axis("shape", shape, 3, 0)
    if any(size < least for size, least in zip(target, needed, strict=True)):
        raise DataError(
            f"The voxels need a grid of {format_shape(needed)}, but the grid is {format_shape(target)}.",
            lambda option: f"Give a larger {option('shape')}, a smaller {option('range')} or larger voxels.",
        )
    return target


def _reduce(groups: Any, points: Array, reduce: str) -> Array:
    try:
        return groups.reduce(points, reduce, reduced_dtype(points.dtype, reduce))
    except ReductionOverflowError as error:
        raise error.with_remedy("Use the mean, or store the points in a wider type.") from None


def _bad_batch(batch: Array, frames: int) -> DataError:
    numbers = to_host(batch)
    bad = (numbers < 0) | (numbers >= frames)
    return DataError(
        f"{bad.sum():,} of the points have a batch number outside 0 to {frames - 1}; the first is point "
        f"{bad.argmax()}, with {numbers[bad.argmax()]}.",
        lambda option: f"Number the frames from 0, and give a {option('batch_size')} that covers them.",
    )
