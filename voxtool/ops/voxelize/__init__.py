"""From points to sorted voxels."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from types import ModuleType
from typing import Any

import numpy as np

from voxtool.backends.arrays import on_gpu, operands, to_host
from voxtool.backends.dispatch import backend_of
from voxtool.backends.per_column import Reduction, per_column, reduce_groups
from voxtool.backends.reductions import ReductionOverflowError
from voxtool.core.arguments import check_addressable, whole_number
from voxtool.core.dtypes import check_dtype
from voxtool.core.errors import DataError
from voxtool.core.geometry import PerAxis, Shape, per_axis
from voxtool.core.limits import check_grid, check_rows, format_shape
from voxtool.core.results import Array, Voxels
from voxtool.core.warnings import warn
from voxtool.host.memory import check_host_memory
from voxtool.ops.voxelize.lattice import Lattice, fitted_lattice, ranged_lattice
from voxtool.ops.voxelize.options import VoxelOptions, spconv_shape
from voxtool.ops.voxelize.per_point import checked_labels, with_columns
from voxtool.ops.voxelize.positions import with_offsets

__all__ = ["VoxelOptions", "voxelize_with"]

_RECORDED = ("range", "max_points", "max_voxels", "precision", "ignore_label", "xyz")


def voxelize_with(
    points: Array,
    options: VoxelOptions,
    *,
    batch: Array | None = None,
    batch_size: int | None = None,
    shape: PerAxis | None = None,
    features: bool = True,
    columns: Array | None = None,
    labels: Array | None = None,
    categorical: Sequence[int] = (),
    bounds: np.ndarray | None = None,
) -> Voxels:
    """`voxtool.voxelize`, with options that are already checked.

    `columns` are further per-point features. Unless a reduction was asked for, the points' `categorical`
    columns get their majority, and so do `columns` of bools. Without a range, the grid is fitted to the
    `bounds` of the scene that these points are a part of, or else to their own.
    """
    with operands(points, batch, columns, labels) as (points, batch, columns, labels):
        check_points(points, batch)
        backend = backend_of(__name__, points)
        frames, stack = _count_frames(backend, points, batch, batch_size), points.shape[:-1]
        if points.ndim == 3:
            points = points.reshape(prod(stack), points.shape[2])
        labels = None if labels is None else checked_labels(labels, stack)
        table = points if columns is None else with_columns(points, columns, stack)
        if columns is not None and columns.dtype.kind == "b":
            categorical = [*categorical, *range(points.shape[1], table.shape[1])]
        values = table
        if first := options.first_feature:
            values, categorical = table[:, first:], [column - first for column in categorical]
            features = features and table.shape[1] > first
        reduction = per_column(
            options.reduce, values, categorical if features and options.keeps_categories else ()
        )
        positions = backend.cylindrical(points) if options.cylindrical else points
        lattice, origin = _lattice(backend, positions, options, bounds)
        spatial_shape = _target_shape(lattice.shape, shape)
        check_grid((frames, *spatial_shape))

        ordered = features or options.padded or labels is not None
        groups, not_finite, out_of_range, bad_batch = backend.group_points(
            positions, batch, frames, stack[-1], lattice, options, ordered
        )
        if bad_batch:
            raise _bad_batch(batch, frames)
        coords, counts = groups.cells((frames, *lattice.shape))
        if labels is None and options.ignore_label is not None:
            warn(lambda option: f"There are no labels, so {option('ignore_label')} had no effect.")
        if features and options.xyz == "offset":
            values = with_offsets(table, coords, groups.inverse, origin, options)
        return Voxels(
            coords=coords,
            features=_reduce(groups, values, reduction) if features else None,
            labels=None if labels is None else groups.vote(labels, options.ignore_label),
            voxel_points=_padded(groups, table, options.max_points or 0) if options.padded else None,
            inverse=groups.inverse,
            point_voxels=groups.row_groups if options.max_points else None,
            point_batch=_point_batch(backend, batch, stack) if frames > 1 else None,
            counts=counts,
            spatial_shape=spatial_shape,
            batch_size=frames,
            origin=origin,
            voxel_size=options.voxel_size,
            axes=options.axes,
            not_finite=not_finite,
            out_of_range=out_of_range,
            over_cap=len(points) - not_finite - out_of_range - groups.members,
            attrs=_recorded(options, shape) | {"reduce": reduction},
        )


def _recorded(options: VoxelOptions, shape: PerAxis | None) -> dict[str, Any]:
    attrs = {name: value for name in _RECORDED if (value := getattr(options, name)) is not None}
    if options.clamp or options.cylindrical:
        attrs |= {name: True for name in ("clamp", "cylindrical") if getattr(options, name)}
    if not options.range:  # What followed the points, and so may move when frames are joined.
        attrs["fitted"] = "grid" if shape is None else "origin"
    return attrs


def _point_batch(backend: ModuleType, batch: Array | None, stack: Shape) -> Array:
    return backend.frame_numbers(prod(stack[:-1]), stack[-1]) if batch is None else backend.as_int32(batch)


def _padded(groups: Any, table: Array, slots: int) -> Array:
    nbytes, what = (
        groups.size * slots * table.shape[1] * table.itemsize,
        f"Padding to {slots:,} points a voxel",
    )
    check_addressable(nbytes, what)
    if not on_gpu(table):
        check_host_memory(nbytes, what, lambda option: f"Use a smaller {option('max_points')}.")
    return groups.padded(table, slots)


def check_points(points: Array, batch: Array | None) -> None:
    """Refuse arrays of the wrong type or shape."""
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


def _lattice(
    backend: ModuleType, points: Array, options: VoxelOptions, bounds: np.ndarray | None
) -> tuple[Lattice, tuple[float, ...]]:
    """The lattice, and its low corner in x, y, z order."""
    if options.range:
        lattice, is_as_in_spconv = _ranged(options, points.dtype)
        if not is_as_in_spconv:
            _warn_of_half_cells(options)
        return lattice, options.range[:3]
    precision = options.precision_for(points.dtype)
    lattice = fitted_lattice(options, precision, backend.finite_bounds(points) if bounds is None else bounds)
    corner = zip(options.in_axes(lattice.first), options.voxel_size, strict=True)
    return lattice, tuple(cell * size for cell, size in corner)


@lru_cache(maxsize=64)
def _ranged(options: VoxelOptions, dtype: np.dtype) -> tuple[Lattice, bool]:
    """The lattice of options that have a range, and whether spconv's has as many cells."""
    assert options.range
    agrees = options.cylindrical or options.xyz_shape == spconv_shape(options.range, options.voxel_size)
    return ranged_lattice(options, options.precision_for(dtype)), agrees


def _warn_of_half_cells(options: VoxelOptions) -> None:
    assert options.range
    shapes = options.xyz_shape or (), spconv_shape(options.range, options.voxel_size)
    ours, theirs = (format_shape(options.in_axes(shape)) for shape in shapes)
    if max(shapes[0]) < 1 << 20:  # In a larger grid float32 itself is the cause, and spconv of no use.
        warn(
            f"The range ends in the middle of a voxel: the grid is {ours} here, and {theirs} in spconv.",
            lambda option: f"Make {option('range')} a whole number of voxels for the two to agree.",
        )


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


def _reduce(groups: Any, points: Array, reduction: Reduction) -> Array:
    try:
        return reduce_groups(groups, points, reduction)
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
