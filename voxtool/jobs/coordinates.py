"""What the jobs that read coordinates share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from voxtool.inputs import Reading, ReadOptions
from voxtool.jobs.job import Job, Loaded
from voxtool.ops.voxelize import VoxelOptions


@dataclass(frozen=True, kw_only=True)
class CoordinatesJob(Job[Reading]):
    """A job whose input is rows of coordinates."""

    def frames(self, loaded: Loaded[Reading]) -> int | None:
        reading = loaded.data
        return (
            1
            if reading.batch_size is None and reading.is_points and reading.batch is None
            else reading.batch_size
        )

    def _loaded(self, reading: Reading, asked: ReadOptions, options: Mapping[str, Any]) -> Loaded[Reading]:
        """`reading`, identified by `options` and by the reading options that were given."""
        # Features and labels are recorded as found, and not as typed, which may hold a folder.
        given = asked.given() | {name: found for name, found in reading.found.items() if getattr(asked, name)}
        given |= {name: reading.attrs[name] for name in ("tile", "halo") if name in reading.attrs}
        identity = self._identify(reading.source, reading.source_checksum, {**given, **options})
        return Loaded(reading, identity, reading.description, reading.inputs)


def voxel_options_for(reading: Reading, settings: Mapping[str, Any]) -> VoxelOptions:
    """From `voxelize`'s keywords, in the precision that the points call for unless those name one."""
    precision = None if settings.get("cylindrical") else reading.precision
    return VoxelOptions.create(**{"precision": precision, **settings})


def majority(reading: Reading, reduce: str | None) -> dict[str, Any]:
    """The option to record if some columns get their majority, since asking for a reduction changes that."""
    return {"majority": True} if reduce is None and reading.categorical else {}
