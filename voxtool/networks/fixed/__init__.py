"""A network's rulebooks in buffers that are allocated once, with their counts left on the device."""

import os
from collections.abc import Sequence
from typing import Any

from voxtool.backends.arrays import on_gpu, operands
from voxtool.backends.device import Device, choose_device
from voxtool.backends.dispatch import backend_on
from voxtool.core.arguments import check_choice, whole_number
from voxtool.core.dtypes import check_dtype, kind_of
from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import LAYOUTS, PerAxis
from voxtool.core.limits import check_grid
from voxtool.core.results import Array
from voxtool.networks.config import Config, load_config
from voxtool.networks.fixed.capacity import CapacityLike, checked_rows, load_capacity
from voxtool.networks.fixed.plan import FixedPlan, FixedResult, bad_count
from voxtool.ops.voxelize import check_points

__all__ = ["FixedNetwork", "FixedResult", "fixed_network"]


def fixed_network(
    preset: str | None = None,
    config: str | os.PathLike[str] | None = None,
    *,
    points: int,
    capacity: CapacityLike,
    batch_size: int = 1,
    layout: str = "table",
    device: str = "auto",
    shape: PerAxis | None = None,
    voxel_size: float | Sequence[float] | None = None,
    range: Sequence[float] | None = None,
    reduce: str | None = None,
    max_points: int | None = None,
    max_voxels: int | None = None,
    axes: str | None = None,
    precision: str | None = None,
    clamp: bool | None = None,
) -> "FixedNetwork":
    """Allocate the buffers for every layer's rulebook, and compile. Call the result on each input.

    Args:
        preset: A preset's name, such as `second-kitti`.
        config: The path of a network TOML, in place of `preset`.
        points: The most input rows, be they points or voxels.
        capacity: The most voxels in the whole batch: one number, or one for each layer name and `input`.
            Or the path of a file from `voxtool stats --write-capacity`, whose numbers are per frame.
            Layers that share their voxels need only one entry. If they have several, the smallest holds.
        batch_size: The number of frames.
        layout: `table`, `pairs`, `paddle` or `spconv`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    The other keywords are those of `network`. The grid must not depend on the data, so a network with no
    range needs `range` for points, or `shape` for voxels.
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
        clamp=clamp,
    )
    check_choice("layout", layout, LAYOUTS)
    rows, frames = checked_rows("points", points), whole_number("batch_size", batch_size, 1)
    rooms = load_capacity(capacity, settings.chain).rooms(settings.chain, frames, rows)
    if settings.shape is None or not settings.dims:
        raise OptionError(
            f"The grid of {settings.name} follows the data, so its buffers cannot be planned.",
            "Give a range for points, or for voxels a shape with a size for each axis.",
        )
    check_grid(extents := (frames, *settings.shape), "grid (batch first)")
    return FixedNetwork(FixedPlan(settings, extents, rooms, layout), rows, choose_device(str(device)))


def why_not_points(config: Config) -> DataError | None:
    """What to raise if this network is given points."""
    options = config.voxel_options
    if not options or not options.range:
        return DataError(
            f"Floats are points, but {config.name} has no voxel_size and range.",
            "Give both, or give integer voxels.",
        )
    if options.cylindrical or options.padded or options.xyz or options.reduce == "majority":
        return DataError(
            "A fixed network cannot voxelize with cylindrical, padded, xyz or the majority.",
            "Voxelize first, and give it the voxels.",
        )
    needed = options.in_axes(options.xyz_shape or ())
    if any(size < cells for size, cells in zip(config.shape or (), needed, strict=True)):
        return DataError("The range needs a larger grid than shape.", "Enlarge the shape, or leave it out.")
    return None


class FixedNetwork:
    """See `fixed_network`. Its calls share the buffers, so they must come one after another."""

    def __init__(self, plan: FixedPlan, input_rows: int, device: Device) -> None:
        self.device, self._plan, self._made_from = device.name, plan, (plan, input_rows, device)
        self._refusal = why_not_points(plan.config)
        with backend_on(__name__, device) as backend:
            self._builder = backend.Builder(plan, input_rows, self._refusal is None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy allocates anew: copied results would no longer be views of the buffers."""
        return FixedNetwork, self._made_from

    def __call__(
        self, points: Array, count: int | Array | None = None, *, batch: Array | None = None
    ) -> FixedResult:
        """Fill the buffers. On a GPU this neither waits nor allocates, and a CUDA graph can capture it.

        Args:
            points: Floats are points, `[N, C]` or `[B, N, C]`, with x, y and z first. Integers are voxels,
                `[N, 1 + D]` with the batch column first.
            count: Use only the first so many rows. It may be an int32 or int64 scalar on the GPU.
            batch: Integer `[N]`: each point's frame.

        The result has int32 `coords` `[capacity, 1 + D]` and a `PaddedRulebook` by name in `layers`; from
        points, also `features` `[capacity, C]` and int32 `input_inverse` `[points]`. Call its `check`.

        Lists of pairs have room for K pairs a row, and are always int32. A `table` also has int32
        `mask_argsort` `[M]`: its rows in a stable sort by ascending mask, whose last word is the highest.
        """
        builder, on_host = self._builder, not hasattr(count, "__dlpack_device__")
        with operands(points, batch, None if on_host else count, builder.status) as (
            points,
            batch,
            scalar,
            status,
        ):
            if on_gpu(status) and self.device == "cpu":
                raise DataError(
                    "The input is on a GPU, but this network is on the CPU.", "Make it with device='cuda'."
                )
            check_dtype(points, "Coordinates", "iuf")
            are_points = kind_of(points.dtype) == "f"
            frame_rows = (self._check_points if are_points else self._check_voxels)(points, batch)
            if points.ndim == 3:
                points = points.reshape(len(points) * frame_rows, points.shape[2])
            count = _host_count(count, len(points)) if on_host else _checked_scalar(scalar)
            if are_points:
                return builder.from_points(points, batch, max(frame_rows, 1), count)
            return builder.from_voxels(points, count)

    def _check_voxels(self, coords: Array, batch: Array | None) -> int:
        columns = len(self._plan.extents[0])
        if coords.shape[1:] != (columns,):
            raise DataError(
                f"The voxels have the shape {list(coords.shape)}, not [N, {columns}].",
                "Give one row per voxel, with the batch number first.",
            )
        if batch is not None:
            raise OptionError("batch is for points; voxels have theirs in the first column.", "Leave it out.")
        return len(coords)

    def _check_points(self, points: Array, batch: Array | None) -> int:
        if self._refusal:
            raise self._refusal.at("")
        check_points(points, batch)
        if points.ndim == 3 and len(points) > (frames := self._plan.extents[0][0]):
            raise DataError(
                f"There are {len(points):,} frames, but batch_size is {frames:,}.",
                "Give a larger batch_size.",
            )
        return points.shape[-2]


def _host_count(count: Any, rows: int) -> int:
    if (used := rows if count is None else whole_number("count", count)) < 0 or used > rows:
        raise bad_count()
    return used


def _checked_scalar(count: Array) -> Array:
    if count.size != 1 or count.dtype.name not in ("int32", "int64"):
        raise DataError(f"count is {count.dtype} {list(count.shape)}.", "Give an int, or one int32 or int64.")
    return count
