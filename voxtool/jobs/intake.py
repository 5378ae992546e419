"""From a file to distinct voxels on a device: reading, then voxelizing, shifting and merging."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

from voxtool.backends.device import Device
from voxtool.core.errors import OptionError
from voxtool.core.geometry import Shape
from voxtool.core.results import Prepared
from voxtool.core.warnings import warn
from voxtool.inputs import PresetGrid, Reading, ReadOptions, count_frames, read_coordinates
from voxtool.inputs.address import Address
from voxtool.jobs.coordinates import majority
from voxtool.jobs.job import Outcome
from voxtool.jobs.scenes.job import SceneJob
from voxtool.jobs.voxelize import VoxelFlags, voxelize_reading
from voxtool.ops.rulebook.onto import OntoCells
from voxtool.ops.rulebook.preparing import adopted, merged, shifted
from voxtool.ops.sources import has_inferred_grid, unpack
from voxtool.ops.voxelize.options import check_suits_voxels


@dataclass(frozen=True)
class Taken:
    """Voxels on the device, and how they came from the input."""

    voxels: Prepared
    inferred: bool
    """Whether the grid is only what the voxels span."""
    summary: Mapping[str, Any]

    def outcome(self, result: Any, summary: Mapping[str, Any]) -> Outcome:
        """The outcome of a rulebook or network that was built on these voxels."""
        grid = {"grid": list(result.spatial_shape), "frames": result.batch_size}
        return Outcome(result, {**self.summary, **grid, "voxels_in": len(self.voxels.coords), **summary})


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

    def majority(self, reading: Reading, settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """`coordinates.majority`, if `prepare` will reduce any features."""
        if reading.is_points and settings is not None:
            return majority(reading, settings.get("reduce"))
        return majority(reading, self.voxels.reduce) if reading.is_points or self.merge else {}

    def _idle_flags(self, *used: str) -> list[str]:
        """The given voxel flags that do nothing to an input of voxels, apart from the `used` ones."""
        used += ("reduce", "ignore_label") * self.merge
        return [name for name in self.voxels.given() if name not in used]

    def voxel_options(self) -> dict[str, Any]:
        """The voxel settings to record, where no network has any. Refuses those that nothing would use."""
        if self.voxels.voxel_size is not None:
            return self.voxels.checked()
        if flags := self._idle_flags():
            raise OptionError(
                lambda option: f"{option(flags[0])} applies to points only.",
                lambda option: f"Add {option('voxel_size')}, or leave it out.",
            )
        return self.voxels.given()

    def read(
        self,
        address: Address,
        preset: PresetGrid | None = None,
        with_features: bool = True,
    ) -> Reading:
        """Read points or voxels."""
        return read_coordinates(
            address,
            self.reading,
            as_points=self.voxels.voxel_size is not None,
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
        onto: OntoCells | None = None,
        *,
        period: Callable[[int], Shape | None],
    ) -> Taken:
        """Call inside `device.current()`. A network's voxel `settings` stand in for `self.voxels`.

        Any shift moves the cells `onto` too, or else is a multiple of the `period` for so many axes.
        """
        summary: dict[str, Any] = {}
        if reading.is_points:
            settings = self.voxels.given() if settings is None else settings
            outcome = voxelize_reading(reading, device, settings, with_features)
            summary = {name: outcome.summary[name] for name in ("points", "dropped")}
            voxels = unpack(outcome.result)
            assert voxels
            inferred = has_inferred_grid(outcome.result, voxels)
        else:
            check_suits_voxels(self.voxels.given())
            if idle := self._idle_flags("range", "axes"):  # Those two set a network's grid.
                warn(
                    lambda option: f"The input holds voxels, so {', '.join(map(option, idle))} had no effect."
                )
            voxels = unpack(reading)
            assert voxels
            inferred = has_inferred_grid(reading, voxels)
        if self.shift:
            bounds = reading.excerpt.cell_bounds if reading.excerpt else None
            fixed, step = not inferred, period(voxels.coords.shape[1] - 1)
            voxels = onto.shifted(voxels, fixed) if onto else shifted(voxels, fixed, bounds, step)
            summary["shift"] = voxels.attrs["shift"]
        if not reading.is_points:
            arrays = voxels.coords, voxels.features, voxels.labels
            voxels = adopted(voxels, [array if array is None else device.put(array) for array in arrays])
            if self.merge:
                voxels = merged(voxels, self.voxels.reduce, reading.categorical, self.voxels.ignore_label)
                summary["merged"] = len(reading.coords) - len(voxels.coords)
        return Taken(voxels, inferred, summary)


@dataclass(frozen=True, kw_only=True)
class IntakeJob(SceneJob):
    """A job that takes voxels or points."""

    intake: Intake = field(default_factory=Intake)

    @property
    def read_options(self) -> ReadOptions:
        return self.intake.reading

    @property
    def purpose(self) -> dict[str, Any]:
        return {"as_points": self.intake.voxels.voxel_size is not None}

    @property
    def voxel_settings(self) -> Mapping[str, Any]:
        return self.intake.voxels.given()

    @property
    def shifts(self) -> bool:
        return self.intake.shift

    def of_frames(self, frames: tuple[int, int]) -> Self:
        job = copy(self)  # `replace` would load a network's file again.
        vars(job)["intake"] = replace(self.intake, reading=replace(self.intake.reading, frames=frames))
        return job
