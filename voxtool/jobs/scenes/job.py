"""The jobs that can work on a part of a scene: what lies in the range, or one tile."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from voxtool.backends.arrays import to_host
from voxtool.backends.device import Call
from voxtool.core.geometry import Shape
from voxtool.core.results import PER_POINT, Result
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

    def halo(self, dims: int) -> Shape:
        """The cells that a tile needs around it on each axis, for its own voxels' results to be right."""
        raise NotImplementedError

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

    def compute_through(self, loaded: Loaded[Reading], call: Call, to_compress: bool = False) -> Outcome:
        outcome = super().compute_through(loaded, call, to_compress)
        if loaded.data.excerpt is None:
            return outcome
        return replace(outcome, result=replace(outcome.result, **_in_scene(outcome.result, loaded.data)))


def _in_scene(result: Result, reading: Reading) -> dict[str, Any]:
    """The fields that tie the result of an excerpt to its whole input."""
    arrays, excerpt = vars(result), reading.excerpt
    assert excerpt
    if excerpt.tile is None:
        names = (name for name in PER_POINT if arrays.get(name) is not None)
        return {name: scattered(to_host(arrays[name]), excerpt.rows, excerpt.total) for name in names}
    core = (to_host(arrays["coords"])[:, 1:] // reading.attrs["tile"] == excerpt.tile).all(axis=1)
    if arrays["core"] is not None:  # The input was a tile itself.
        core &= to_host(arrays["core"])
    return {"core": core, "source_rows": excerpt.rows}
