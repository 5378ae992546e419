"""The jobs that can work on a part of a scene: what lies in the range, or one tile."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from voxtool.backends.arrays import to_host
from voxtool.backends.device import Call
from voxtool.core.geometry import Shape
from voxtool.core.results import PER_POINT, TILE_ATTRS
from voxtool.inputs import Reading, count_frames, read_coordinates, read_pieces
from voxtool.inputs.address import Address
from voxtool.jobs.coordinates import CoordinatesJob
from voxtool.jobs.job import Loaded, Outcome
from voxtool.jobs.scenes.cropping import can_crop, cropped
from voxtool.ops.voxelize import VoxelOptions
from voxtool.store.scattered import scattered


@dataclass(frozen=True, kw_only=True)
class SceneJob(CoordinatesJob):
    """A job on points or voxels, whose result at one place depends only on what lies near it."""

    @property
    def purpose(self) -> dict[str, Any]:
        """The keywords of `read_coordinates`."""
        raise NotImplementedError

    @property
    def voxel_settings(self) -> Mapping[str, Any]:
        """The keywords of `voxelize` that are set."""
        raise NotImplementedError

    @property
    def shifts(self) -> bool:
        """Whether each axis's minimum is moved to 0."""
        return False

    def period(self, dims: int) -> Shape | None:
        """What a shift must be a multiple of on each axis, if anything."""
        return None

    def halo(self, dims: int) -> Shape:
        """The cells that a tile needs around it on each axis, for its own voxels' results to be right."""
        raise NotImplementedError

    def check_tiles(self) -> None:
        """Refuse a job that cannot give a result for each tile."""

    def identified(self, reading: Reading) -> Loaded[Reading]:
        """What was read, with the options that its result will record."""
        raise NotImplementedError

    def count_frames(self, address: Address) -> int:
        return count_frames(address, self.read_options, **self.purpose)

    def read(self, address: Address) -> Loaded[Reading]:
        settings = self.voxel_settings
        options = VoxelOptions.create(**settings) if "range" in settings else None
        if not (options and can_crop(options)):
            return self.identified(read_coordinates(address, self.read_options, **self.purpose))
        with closing(read_pieces(address, self.read_options, only_a_cloud=True, **self.purpose)) as pieces:
            return self.identified(cropped(pieces, options))

    def can_deflate(self, loaded: Loaded[Reading]) -> bool:
        """The host still works on an excerpt's result."""
        return super().can_deflate(loaded) and loaded.data.excerpt is None

    def compute_through(self, loaded: Loaded[Reading], call: Call) -> Outcome:
        outcome = super().compute_through(loaded, call)
        if loaded.data.excerpt is None:
            return outcome
        return replace(outcome, result=self._in_scene(outcome.result, loaded.data))

    def _in_scene(self, result: Any, reading: Reading) -> Any:
        """A result on the voxels of an excerpt, tied to the whole input."""
        arrays, excerpt = vars(result), reading.excerpt
        assert excerpt
        if excerpt.tile is None:
            kept = {name: to_host(arrays[name]) for name in PER_POINT if arrays.get(name) is not None}
            return replace(
                result, **{name: scattered(each, excerpt.rows, excerpt.total) for name, each in kept.items()}
            )
        core = (to_host(result.coords)[:, 1:] // reading.attrs["tile"] == excerpt.tile).all(axis=1)
        if result.core is not None:  # The input was a tile itself.
            core &= to_host(result.core)
        attrs = {name: reading.attrs[name] for name in TILE_ATTRS if name in reading.attrs}
        return replace(result, core=core, source_rows=excerpt.rows, attrs={**result.attrs, **attrs})

    def _scene_span(self, reading: Reading) -> Shape | None:
        """For a tile: the cells that the whole scene's voxels span, where a grid may be fitted to them."""
        if not reading.excerpt or (bounds := reading.excerpt.cell_bounds) is None:
            return None
        return tuple((bounds[1] + 1 - bounds[0] * self.shifts).tolist())
