"""The public `voxelize`, which is here because it takes a network's voxel settings."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from voxtool.backends.arrays import operands
from voxtool.core.arguments import flag, remembered
from voxtool.core.categories import is_categorical
from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import PerAxis
from voxtool.core.results import Array, Voxels
from voxtool.networks.config import load_config
from voxtool.ops.voxelize import VoxelOptions, voxelize_with
from voxtool.ops.voxelize.per_frame import check_column_order, joined_per_frame
from voxtool.ops.voxelize.per_point import frame_numbers, is_frame_list, join_frames

_OPTIONS = (
    *("voxel_size", "range", "reduce", "axes", "max_points", "max_voxels", "precision"),
    *("ignore_label", "padded", "clamp", "cylindrical", "xyz"),
)


@remembered
def _options(*values: Any) -> VoxelOptions:
    given = zip(_OPTIONS, values, strict=True)
    return VoxelOptions.create(**{name: value for name, value in given if value is not None})


def voxelize(
    points: Array | Sequence[Array],
    voxel_size: float | Sequence[float] | None = None,
    range: Sequence[float] | None = None,
    *,
    reduce: str | None = None,
    max_points: int | None = None,
    max_voxels: int | None = None,
    axes: str | None = None,
    precision: str | None = None,
    batch: Array | None = None,
    batch_size: int | None = None,
    shape: PerAxis | None = None,
    features: bool | Array = True,
    labels: Array | None = None,
    ignore_label: int | None = None,
    padded: bool | None = None,
    clamp: bool | None = None,
    cylindrical: bool | None = None,
    xyz: str | None = None,
    preset: str | None = None,
    config: str | os.PathLike[str] | None = None,
) -> Voxels:
    """Find the voxels that points fall in, as sorted rows `(batch, z, y, x)`.

    Args:
        points: Real numbers `[N, C]`: x, y, z, then any features. Several frames are `[B, N, C]`, or a list
            of `[N, C]`, with `features` and `labels` as lists too. A `Reading` will do for either.
        voxel_size: One size, or x, y, z.
        range: `x0, y0, z0, x1, y1, z1`; points outside are dropped. Without it, every finite point is kept.
        reduce: How a voxel's points become its features: `mean`, `sum`, `max`, `min`, `first` or `majority`.
            The default is the mean, but the majority for `features` of bools and for a `Reading`'s classes,
            instance numbers and flags.
        max_points: Keep only the first so many points of each voxel.
        max_voxels: Keep only the first so many voxels seen in each frame. On a GPU, a cap that bites costs
            two more waits.
        axes: `zyx` (the default) or `xyz`, the order of the output's columns.
        precision: `float32` or `float64`. The default is float32 for floats of up to 32 bits, else float64.
        batch: Integers `[N]`: each point's frame, for frames of different lengths.
        batch_size: The number of frames. The default is the largest of `batch` + 1.
        shape: A larger grid to record as `spatial_shape`, in the order of `axes`.
        features: `[N, F]` or `[N]`, which follow the points' own columns. False skips the features.
        labels: Integers `[N]`. Each voxel gets the most frequent among its points, the smallest on a tie.
        ignore_label: This label wins only in a voxel that has no other.
        padded: Also give each voxel's points, as `voxel_points` `[M, max_points, C]`.
        clamp: Points outside the range go to the nearest cell, and keep their features.
        cylindrical: Cells are in radius, angle (-pi to pi) and z, and so are `voxel_size` and `range`.
            The features stay x, y, z, and the default precision is float64. An angle of exactly pi is
            outside the range, unless clamped.
        xyz: What the features hold of x, y and z: their values (`absolute`, the default), their `offset`
            from the voxel's centre, or `none`. `voxel_points` always has their values.
        preset: A preset, such as `second-kitti`, whose voxel settings and grid are then the defaults.
        config: The path of a network TOML, in place of `preset`.

    Returns:
        For M voxels: int32 `coords` `[M, 4]`, `inverse` `[N]` (-1 for a dropped point) and `counts` `[M]`;
        `features` `[M, C]` of the points' type (float64 for a mean of integers); and `labels` `[M]`.
    """
    settings = voxel_size, range, reduce, axes, max_points, max_voxels, precision
    values, network = (*settings, ignore_label, padded, clamp, cylindrical, xyz), None
    if preset is not None or config is not None:
        network = load_config(preset, config).override(shape, **dict(zip(_OPTIONS, values, strict=True)))
        options, shape = network.voxel_options, network.shape
    else:
        options = None if voxel_size is None else _options(*values)
    if options is None:
        raise OptionError(
            "The voxel size takes numbers, not None.", "Give voxel_size, or a preset that has one."
        )
    voxels = voxelize_any(points, options, batch, batch_size, shape, features, labels)
    if network and network.follows_voxels and voxels.spatial_shape and len(voxels.coords):
        return replace(voxels, spatial_shape=network.grid_around(voxels.spatial_shape))
    return voxels


def voxelize_any(
    points: Any,
    options: VoxelOptions,
    batch: Array | None,
    batch_size: int | None,
    shape: PerAxis | None,
    features: Any,
    labels: Any,
    categorical: Sequence[int] = (),
) -> Voxels:
    """`voxelize`, with options that are already checked."""
    if readings := readings_in(points):
        return _of_readings(readings, options, batch, batch_size, shape, features, labels)
    if tables := _data_frames_in(points):
        categorical = sorted(set.intersection(*map(_categorical_in, tables)))
    columns = features if isinstance(features, list | tuple) or getattr(features, "shape", ()) != () else None
    wanted = columns is not None or flag("features", features)
    shared: dict[str, Any] = {"shape": shape, "features": wanted, "categorical": categorical}
    if not is_frame_list(points):
        return voxelize_with(
            points, options, batch=batch, batch_size=batch_size, columns=columns, labels=labels, **shared
        )
    if batch is not None:
        raise OptionError("A list of frames numbers them itself.", "Leave out batch.")
    if not points:
        raise DataError("The list of frames is empty.", "Give at least one.")
    lists = {"points": points, "features": columns, "labels": labels}
    lists = {name: list(frames) for name, frames in lists.items() if frames is not None}
    with operands(*(frame for frames in lists.values() for frame in frames)) as adopted:
        rest, lengths = iter(adopted), [len(frame) for frame in adopted[: len(points)]]
        joined = {
            name: join_frames(name, [next(rest) for _ in each], lengths) for name, each in lists.items()
        }
        return voxelize_with(
            joined["points"],
            options,
            batch=frame_numbers(lengths, joined["points"]),
            batch_size=len(lengths) if batch_size is None else batch_size,
            columns=joined.get("features"),
            labels=joined.get("labels"),
            **shared,
        )


def _data_frames_in(points: Any) -> list[Any]:
    frames = points if isinstance(points, list | tuple) else [points]
    return list(frames) if frames and all(hasattr(frame, "columns") for frame in frames) else []


def _categorical_in(table: Any) -> set[int]:
    """A data frame is taken as an array, so its names must not put x, y and z elsewhere."""
    labels = list(table.column_names if hasattr(table, "column_names") else table.columns)
    names = [str(label).lower() for label in labels]
    if {*"xyz"} <= {*names} and names[:3] != [*"xyz"]:
        raise DataError(
            f"The data frame starts with {', '.join(names[:3])}, and not with x, y and z.",
            "Give voxtool.read(frame), which goes by the names, or frame.to_numpy() to keep this order.",
        )
    columns = ((at, str(label), np.asarray(table[label])) for at, label in enumerate(labels) if at >= 3)
    return {
        at
        for at, name, values in columns
        if values.dtype.kind in "biuf" and is_categorical(name, values.dtype, values)
    }


def readings_in(points: Any) -> Sequence[Any]:
    """What `voxtool.read` or `voxtool.frames` gave, alone or in a list; else nothing."""
    if not isinstance(points, Sequence):
        return [points] if hasattr(points, "is_points") else ()
    return list(points) if points and hasattr(points[0], "is_points") else ()


def _of_readings(
    readings: Sequence[Any],
    options: VoxelOptions,
    batch: Array | None,
    batch_size: int | None,
    shape: PerAxis | None,
    features: Any,
    labels: Any,
) -> Voxels:
    first = readings[0]
    for reading in readings:
        if not hasattr(reading, "is_points"):
            raise DataError("The list mixes readings and arrays.", "Give each reading's `points`.")
        if not reading.is_points:
            raise DataError(f"{reading.source} was read as voxels.", "Read it with as_points=True.")
        if len(readings) > 1 and reading.batch_size != 1:
            raise DataError(f"{reading.source} has {reading.batch_size:,} frames.", "List single frames.")
    if options.precision is None and not options.cylindrical:
        options = replace(options, precision=max(reading.precision for reading in readings))
    check_column_order(readings)
    is_renumbered = batch is not None or batch_size not in (None, sum(each.batch_size for each in readings))
    if len(readings) == 1:
        points, labels = first.coords, first.labels if labels is None else labels
        if batch is None:
            batch, batch_size = first.batch, first.batch_size if batch_size is None else batch_size
    else:
        points = [each.coords for each in readings]
        if labels is None and any(each.labels is not None for each in readings):
            labels = [each.labels for each in readings]
    categorical = [column for column in first.categorical if all(column in r.categorical for r in readings)]
    voxels = voxelize_any(points, options, batch, batch_size, shape, features, labels, categorical)
    names = (first.feature_names or [])[options.first_feature :]
    if names and features is True and all(each.feature_names == first.feature_names for each in readings):
        voxels = replace(voxels, attrs={**voxels.attrs, "feature_names": names})
    return voxels if is_renumbered else replace(voxels, **joined_per_frame(readings))
