"""Every layer's rulebook of a whole network."""

import os
from collections.abc import Sequence
from dataclasses import replace

from voxtool.backends.arrays import operands
from voxtool.core.arguments import check_choice
from voxtool.core.dtypes import check_dtype, kind_of
from voxtool.core.errors import DataError, OptionError, VoxtoolError
from voxtool.core.geometry import LAYOUTS, PerAxis
from voxtool.core.results import VOXEL_ATTRS, Array
from voxtool.networks.config import Config, load_config
from voxtool.networks.levels import first_level, steps_from
from voxtool.ops.rulebook import Network, Rulebook, build
from voxtool.ops.voxelize import voxelize_with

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
) -> Network:
    """Build the rulebook of every layer of a network, from voxels or points.

    Args:
        coords: Integers are voxels, `[N, 1 + D]` with the batch column first. Floats are points, `[N, C]` or
            `[B, N, C]` as `voxelize` takes them, and so are any numbers if `voxel_size` is given.
        features: `[N, ...]` of any type, kept in the result. Points carry theirs as columns after x, y, z.
        preset: A preset's name, such as `second-kitti`.
        config: The path of a network TOML, in place of `preset`.
        layout: `pairs`, `paddle`, `spconv` or `table`.
        shape: The grid, in place of the network's.
        batch_size: The number of frames. The default is the largest batch number + 1.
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
    )
    with operands(coords, features, batch) as (coords, features, batch):
        check_dtype(coords, "Coordinates", "iuf")
        if voxel_size is not None or kind_of(coords.dtype) == "f":
            if features is not None:
                raise OptionError(
                    "Points carry their features as columns after x, y, z.", "Join the two arrays."
                )
            return _from_points(settings, coords, batch, batch_size, layout)
        if batch is not None:
            raise OptionError("batch is for points; voxels have theirs in the first column.", "Leave it out.")
        if features is not None and features.shape[:1] != coords.shape[:1]:
            raise DataError(
                f"The features have shape {features.shape}, but the coordinates have shape {coords.shape}.",
                "Give one row of features for each voxel.",
            )
        return build_network(settings, coords, None, batch_size, layout, features)


def _from_points(config: Config, points: Array, batch: Array, batch_size: int | None, layout: str) -> Network:
    if config.voxel_options is None:
        raise DataError(
            f"Floats are points, but {config.name} has no voxel_size.", "Give one, or give integer voxels."
        )
    voxels = voxelize_with(
        points, config.voxel_options, batch=batch, batch_size=batch_size, shape=config.shape
    )
    result = build_network(
        config, voxels.coords, voxels.spatial_shape, voxels.batch_size, layout, voxels.features
    )
    return replace(
        result, input_inverse=voxels.inverse, attrs={name: getattr(voxels, name) for name in VOXEL_ATTRS}
    )


def build_network(
    config: Config,
    coords: Array,
    shape: PerAxis | None = None,
    batch_size: int | None = None,
    layout: str = "pairs",
    features: Array | None = None,
) -> Network:
    """The rulebooks of voxels on the current device. `shape` is their grid if the network sets none."""
    check_choice("layout", layout, LAYOUTS)
    first = first_level(config, coords, shape, batch_size)
    levels = {0: first}
    books: list[Rulebook] = []
    for step in steps_from(config, first, layout):
        try:
            if step.inverse_of is None:
                book, levels[step.target] = build(levels[step.source], step.geometry, layout, step.keep_index)
            else:
                book = books[step.inverse_of].inverse()
        except VoxtoolError as error:
            raise error.at(step.place) from None
        books.append(book)
    return Network(
        coords=first.coords,
        features=features,
        spatial_shape=first.shape,
        batch_size=first.batch_size,
        layers={layer.name: books[layer.step] for layer in config.chain.layers},
    )
