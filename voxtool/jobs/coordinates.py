"""What the jobs that read coordinates share."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from voxtool.inputs import Reading, ReadOptions
from voxtool.jobs.devices import PER_POINT, ROW_BYTES, VOXELS_PER_POINT
from voxtool.jobs.job import Job, Loaded
from voxtool.store.identity import source_name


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

    def gpu_saving(self, loaded: Loaded[Reading]) -> float:
        rows, width = loaded.data.coords.shape[:2]
        if loaded.data.is_points:
            return rows * PER_POINT + self._saving(rows * VOXELS_PER_POINT, 3)
        return self._saving(rows, width - 1)

    def likely_gpu_saving(self, nbytes: int) -> float:
        return self._saving(nbytes / ROW_BYTES, None)

    @abstractmethod
    def _saving(self, rows: float, dims: int | None) -> float:
        """`gpu_saving` on so many voxels. Their axes are unknown until they are read."""

    def _loaded(self, reading: Reading, asked: ReadOptions, options: Mapping[str, Any]) -> Loaded[Reading]:
        """`reading`, identified by `options` and by the reading options that were given."""
        given = {name: value for name, value in asdict(asked).items() if value not in ((), False)}
        if asked.features:  # Recorded as found, and not as typed, which may hold a folder.
            coords, features = reading.inputs[0], reading.inputs[-1]
            beside = features.file == coords.file
            given["features"] = features.path if beside else source_name(features.file, features.path)
        identity = self._identify(reading.source, reading.source_checksum, {**given, **options})
        return Loaded(reading, identity, reading.description, reading.inputs)
