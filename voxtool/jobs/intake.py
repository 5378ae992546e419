"""From a file to distinct voxels on a device: reading, then voxelizing, shifting and merging."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from voxtool.backends.arrays import to_host
from voxtool.backends.device import Device
from voxtool.backends.reductions import ReductionOverflowError
from voxtool.core.errors import OptionError
from voxtool.core.geometry import Shape
from voxtool.core.limits import check_grid
from voxtool.core.results import VOXEL_ATTRS, Array
from voxtool.core.warnings import warn
from voxtool.inputs import PresetGrid, Reading, ReadOptions, count_frames, read_coordinates
from voxtool.inputs.address import Address
from voxtool.jobs.coordinates import CoordinatesJob
from voxtool.jobs.job import Outcome
from voxtool.jobs.voxelize import VoxelFlags, voxelize_reading
from voxtool.ops.coalesce import NegativeRowsError, coalesce


@dataclass(frozen=True)
class Prepared:
    """Voxels on the device, and how they came from the input."""

    coords: Array
    features: Array | None
    spatial_shape: Shape
    batch_size: int
    inverse: Array | None = None
    """Each point's or row's voxel, after voxelizing or merging."""
    batch_ids: Array | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    summary: Mapping[str, Any] = field(default_factory=dict)

    def outcome(self, result: Any, summary: Mapping[str, Any]) -> Outcome:
        """The outcome of a rulebook or network that was built on these voxels."""
        stored = {"features": self.features, "input_inverse": self.inverse, "batch_ids": self.batch_ids}
        result = replace(result, attrs={**result.attrs, **self.attrs}, **stored)
        grid = {"grid": list(result.spatial_shape), "frames": result.batch_size}
        facts = {**self.summary, **grid, "voxels_in": len(self.coords), **summary}
        return Outcome(result, facts)


@dataclass(frozen=True)
class Intake:
    """The input options of `rulebook`, `network` and `stats`."""

    reading: ReadOptions = field(default_factory=ReadOptions)
    voxels: VoxelFlags = field(default_factory=VoxelFlags)
    merge: bool = False
    shift: bool = False

    def options(self) -> dict[str, Any]:
        """What to record, apart from the reading options and the voxel settings."""
        return {"merge": self.merge or None, "shift": self.shift or None}

    def _idle_flags(self, *used: str) -> list[str]:
        """The given voxel flags that do nothing to an input of voxels, apart from the `used` ones."""
        used += ("reduce",) * self.merge
        return [f"--{name.replace('_', '-')}" for name in self.voxels.given() if name not in used]

    def voxel_options(self) -> dict[str, Any]:
        """The voxel settings to record, where no network has any. Refuses those that nothing would use."""
        if self.voxels.voxel_size is not None:
            return self.voxels.checked()
        if flags := self._idle_flags():
            raise OptionError(f"{flags[0]} applies to points only.", "Add --voxel-size, or leave it out.")
        return self.voxels.given()

    def read(
        self,
        address: Address,
        per_axis: Mapping[str, Shape] | None = None,
        preset: PresetGrid | None = None,
        with_features: bool = True,
    ) -> Reading:
        """Read points or voxels. `per_axis` holds the flags that may settle the number of axes."""
        return read_coordinates(
            address,
            self.reading,
            as_points=self.voxels.voxel_size is not None,
            per_axis=per_axis,
            preset=preset,
            with_features=with_features,
        )

    def count_frames(self, address: Address, **purpose: Any) -> int:
        """How many frames `read` would find with these keywords, if it took them all."""
        return count_frames(address, self.reading, as_points=self.voxels.voxel_size is not None, **purpose)

    def prepare(
        self,
        reading: Reading,
        device: Device,
        settings: Mapping[str, Any] | None = None,
        with_features: bool = True,
    ) -> Prepared:
        """Call inside `device.current()`. A network's voxel `settings` stand in for `self.voxels`."""
        if reading.is_points:
            settings = self.voxels.given() if settings is None else settings
            voxels = _voxelized(voxelize_reading(reading, device, settings, with_features))
            fixed_grid = reading.spatial_shape is not None or voxels.attrs["range"] is not None
        else:
            voxels = _as_read(reading, self._idle_flags("range", "axes"))  # Those two set a network's grid.
            fixed_grid = reading.grid_source != "inferred"
        if self.shift:
            voxels = _shifted(voxels, fixed_grid)
        coords, features = (_on(device, array) for array in (voxels.coords, voxels.features))
        voxels = replace(voxels, coords=coords, features=features)
        if self.merge and not reading.is_points:
            return _merged(voxels, self.voxels.reduce or "sum")
        return voxels


def _on(device: Device, array: Array | None) -> Array | None:
    return device.put(array) if isinstance(array, np.ndarray) else array


def _as_read(reading: Reading, idle_flags: list[str]) -> Prepared:
    assert reading.spatial_shape is not None
    assert reading.batch_size is not None
    if idle_flags:
        warn(f"The input holds voxels, so {', '.join(idle_flags)} had no effect.")
    return Prepared(
        reading.coords,
        reading.features,
        reading.spatial_shape,
        reading.batch_size,
        batch_ids=reading.batch_ids,
        attrs=reading.attrs,
    )


def _voxelized(outcome: Outcome) -> Prepared:
    voxels: Any = outcome.result
    return Prepared(
        voxels.coords,
        voxels.features,
        voxels.spatial_shape,
        voxels.batch_size,
        voxels.inverse,
        voxels.batch_ids,
        {**voxels.attrs, **{name: getattr(voxels, name) for name in VOXEL_ATTRS}},
        {name: outcome.summary[name] for name in ("points", "dropped")},
    )


def _shifted(voxels: Prepared, fixed_grid: bool) -> Prepared:
    """Each axis's minimum moved to 0. This runs on the host, before int64 coordinates are narrowed."""
    coords, shape = to_host(voxels.coords), voxels.spatial_shape
    low = (0,) * len(shape)
    if len(coords):
        low, high = zip(*((int(axis.min()), int(axis.max())) for axis in coords.T[1:]), strict=True)
        extents = tuple(last - first + 1 for first, last in zip(low, high, strict=True))
        check_grid(extents)
        coords = coords - np.array([0, *low], coords.dtype)
        shape = shape if fixed_grid else extents
    earlier = voxels.attrs.get("shift", [0] * len(shape))
    shift = [int(first + second) for first, second in zip(earlier, low, strict=True)]
    attrs, summary = {**voxels.attrs, "shift": shift}, {**voxels.summary, "shift": shift}
    return replace(voxels, coords=coords, spatial_shape=shape, attrs=attrs, summary=summary)


def _merged(voxels: Prepared, reduce: str) -> Prepared:
    grid = (voxels.batch_size, *voxels.spatial_shape) if len(voxels.coords) else None
    try:
        merged = coalesce(voxels.coords, voxels.features, shape=grid, reduce=reduce)
    except ReductionOverflowError as error:
        raise error.with_remedy("Choose another --reduce, or run `voxtool coalesce --dtype` first.") from None
    except NegativeRowsError as error:
        raise error.with_remedy("Move the coordinates to zero with --shift.") from None
    return replace(
        voxels,
        # The paddle layout takes its dtype from the coordinates.
        coords=merged.coords.astype(voxels.coords.dtype, copy=False),
        features=merged.features,
        inverse=merged.inverse,
        attrs={**voxels.attrs, "reduce": reduce},
        summary={**voxels.summary, "merged": len(voxels.coords) - len(merged.coords)},
    )


@dataclass(frozen=True, kw_only=True)
class IntakeJob(CoordinatesJob):
    """A job that takes voxels or points."""

    intake: Intake = field(default_factory=Intake)

    @property
    def read_options(self) -> ReadOptions:
        return self.intake.reading

    def of_frames(self, frames: tuple[int, int]) -> Self:
        job = copy(self)  # `replace` would load a network's file again.
        vars(job)["intake"] = replace(self.intake, reading=replace(self.intake.reading, frames=frames))
        return job
