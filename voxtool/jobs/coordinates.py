"""What the jobs that read coordinates share."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from voxtool.inputs import Reading, ReadOptions
from voxtool.jobs.job import Job, Loaded
from voxtool.store.identity import source_name


@dataclass(frozen=True, kw_only=True)
class CoordinatesJob(Job[Reading]):
    """A job whose input is rows of coordinates."""

    def _loaded(self, reading: Reading, asked: ReadOptions, options: Mapping[str, Any]) -> Loaded[Reading]:
        """`reading`, identified by `options` and by the reading options that were given."""
        given = {name: value for name, value in asdict(asked).items() if value not in ((), False)}
        if asked.features:  # Recorded as found, and not as typed, which may hold a folder.
            coords, features = reading.inputs[0], reading.inputs[-1]
            beside = features.file == coords.file
            given["features"] = features.path if beside else source_name(features.file, features.path)
        identity = self._identify(reading.source, reading.source_checksum, {**given, **options})
        return Loaded(reading, identity, reading.description, reading.inputs)
