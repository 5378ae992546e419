"""Every layer's rulebook of a whole network."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from voxtool.backends.arrays import operands
from voxtool.core.arguments import check_choice
from voxtool.core.dtypes import check_dtype, kind_of
from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import LAYOUTS, PerAxis
from voxtool.core.results import Array, Prepared
from voxtool.networks.config import Config, load_config
from voxtool.networks.levels import build_steps, first_level, steps_from
from voxtool.networks.points import readings_in, voxelize_any
from voxtool.ops.rulebook import Level, Network
from voxtool.ops.rulebook.preparing import adopted, built_on, check_not_xyz, with_batch
from voxtool.ops.sources import has_inferred_grid, unpack
from voxtool.ops.voxelize.options import check_suits_voxels
from voxtool.ops.voxelize.per_point import is_frame_list

__all__ = ["build_network", "network"]


def network(
    coords: Array,
    features: Array | None = None,
    *,
    preset: str | None = None,
    config: str | os.PathLike[str] | None = None,
    layout: str = "pairs",
    shape: PerAxis | None = None,
    batch_size: int | None = None,
    batch: Array | None = None,
    voxel_size: float | Sequence[float] | None = None,
    range: Sequence[float] | None = None,
    reduce: str | None = None,
    max_points: int | None = None,
    max_voxels: int | None = None,
    axes: str | None = None,
    precision: str | None = None,
    labels: Array | None = None,
    ignore_label: int | None = None,
    padded: bool | None = None,
    clamp: bool | None = None,
    cylindrical: bool | None = None,
    xyz: str | None = None,
) -> Network:
    """Build the rulebook of every layer of a network, from voxels or points.

    Args:
        coords: Integers are voxels, `[N, 1 + D]` with the batch column first. Floats are points, `[N, C]` or
            `[B, N, C]` as `voxelize` takes them, and so are any numbers if `voxel_size` is given.
            Results and sparse tensors are voxels, as for `rulebook`.
        features: `[N, ...]` of any type, kept in the result. For points, further columns.
        preset: A preset's name, such as `second-kitti`.
        config: The path of a network TOML, in place of `preset`.
        layout: `pairs`, `paddle`, `spconv` or `table`.
        shape: The grid, in place of the network's. One that follows the data is enlarged to lose no voxel.
        batch_size: The number of frames. The default is the largest batch number + 1. Several frames of
            `[N, 3]` voxels need it, unless the network is 2-D, since the columns could be x, y and z.
        batch: Integer `[N]`: each point's frame, for frames of different lengths.

    The other keywords are those of `voxelize`, and override the network's settings.
    The result has int32 `coords` `[M, 1 + D]`, their `features`, and a `Rulebook` by name in `layers`.
    From points, int32 `input_inverse` `[N]` gives each one's voxel, or -1.
    """
    settings = load_config(preset, config).override(
        shape,
        voxel_size=voxel_size,
        range=range,
        reduce=reduce,
        max_points=max_points,
        max_voxels=max_voxels,
        axes=axes,
        precision=precision,
        ignore_label=ignore_label,
        padded=padded,
        clamp=clamp,
        cylindrical=cylindrical,
        xyz=xyz,
    )
    if (readings := readings_in(coords)) and readings[0].is_points:
        return _from_points(settings, readings, batch, batch_size, features, labels, layout)
    if is_frame_list(coords):
        if voxel_size is None and any(map(_holds_integers, coords)):
            raise DataError(
                "A list of frames is for points, but these hold integers.",
                "Join voxels into one array with the batch number first, or give voxel_size for points.",
            )
        return _from_points(settings, coords, batch, batch_size, features, labels, layout)
    source = unpack(coords)
    inferred = has_inferred_grid(coords, source)
    if source:
        check_same_cells(settings, source)
        coords, features = source.coords, source.features if features is None else features
        labels = source.labels if labels is None else labels
    with operands(coords, features, labels, batch) as (coords, features, labels, batch):
        check_dtype(coords, "Coordinates", "iuf")
        if source is None and (voxel_size is not None or kind_of(coords.dtype) == "f"):
            return _from_points(settings, coords, batch, batch_size, features, labels, layout)
        if batch is not None:
            raise OptionError("batch is for points; voxels have theirs in the first column.", "Leave it out.")
        for name, array in (("features", features), ("labels", labels)):
            if array is not None and array.shape[:1] != coords.shape[:1]:
                raise DataError(
                    f"The {name} have shape {array.shape}, but the coordinates have shape {coords.shape}.",
                    f"Give one row of {name} for each voxel.",
                )
        check_suits_voxels(
            {
                "max_voxels": max_voxels,
                "padded": padded,
                "clamp": clamp,
                "cylindrical": cylindrical,
                "xyz": xyz,
            }
        )
        is_unsettled = settings.dims is None and batch_size is None and (source and source.batch_size) is None
        if is_unsettled and coords.shape[1:] == (3,):
            check_not_xyz(Level.of(coords))
        if source is None and labels is None and settings.shape:  # There is nothing to keep with the voxels.
            return build_network(settings, first_level(settings, coords, None, batch_size), layout, features)
        if source is None:
            voxels = Prepared(coords=coords, features=features, labels=labels, batch_size=batch_size)
        else:
            voxels = with_batch(adopted(source, [coords, features, labels]), settings.dims)
            voxels = voxels if batch_size is None else replace(voxels, batch_size=batch_size)
        return network_on(settings, voxels, layout, inferred)


def check_same_cells(config: Config, voxels: Prepared) -> None:
    """Voxels that were made for another grid would fit silently."""
    options = config.voxel_options
    expected = {"voxel_size": options and options.voxel_size, "origin": config.origin, "axes": config.axes}
    for name, wanted in expected.items():
        if wanted and (found := voxels.attrs.get(name, wanted)) != wanted:
            raise DataError(
                f"The voxels have the {name} {found}, but {config.name} has {wanted}.",
                "Voxelize with the same preset, or give the network the points.",
            )


def _holds_integers(frame: Any) -> bool:
    with operands(frame[:1]) as (row,):
        return bool(row.size) and row.dtype.kind in "iu"


def _from_points(
    config: Config, points: Any, batch: Array, batch_size: int | None, features: Any, labels: Any, layout: str
) -> Network:
    if config.voxel_options is None:
        raise DataError(
            f"Floats are points, but {config.name} has no voxel_size.", "Give one, or give integer voxels."
        )
    columns = True if features is None else features
    voxels = unpack(
        voxelize_any(points, config.voxel_options, batch, batch_size, config.shape, columns, labels)
    )
    assert voxels
    with operands(voxels.coords):
        return network_on(config, voxels, layout, has_inferred_grid(None, voxels))


def network_on(config: Config, voxels: Prepared, layout: str, inferred: bool) -> Network:
    """The rulebooks, with what came with the voxels. `inferred` says that their grid only fits them."""
    first = first_level(config, voxels.coords, voxels.spatial_shape, voxels.batch_size, inferred)
    follows_data = config.follows_voxels or (inferred and config.shape is None)
    return built_on(voxels, build_network(config, first, layout), follows_data)


def build_network(config: Config, first: Level, layout: str, features: Array | None = None) -> Network:
    """The rulebooks of a network's `first_level`, on the current device."""
    check_choice("layout", layout, LAYOUTS)
    books, _ = build_steps(steps_from(config, first, layout), first, layout)
    return Network(
        coords=first.coords,
        features=features,
        spatial_shape=first.shape,
        batch_size=first.batch_size,
        layers={layer.name: books[layer.step] for layer in config.chain.layers},
    )
