"""The `stats` command's job: a network's counts over a dataset, with no rulebook written."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from voxtool.backends.arrays import to_host
from voxtool.backends.cores import usable_cores
from voxtool.backends.device import Device, choose_device
from voxtool.core.errors import DataError, DeviceError, VoxtoolError
from voxtool.core.progress import report
from voxtool.io.address import Address
from voxtool.io.readers import Reading
from voxtool.jobs.failures import blaming
from voxtool.jobs.intake import Intake
from voxtool.jobs.network import preset_grid
from voxtool.jobs.stats_reading import read_all
from voxtool.networks.config import Config
from voxtool.networks.counting import Frames, Placement, count_alone, count_together, place
from voxtool.networks.statistics import Failure, Statistics, Tally, merge, summarize

COUNTING = "Counting"
_GPU_ROWS, _CPU_ROWS = 1 << 20, 1 << 16
"""Voxels that are worth one launch. NumPy gains from joining small frames only."""
_MOST_FRAMES = 256
_READERS_PER_GPU = 6


@dataclass(frozen=True)
class StatsJob:
    """Counts a group of files. A bad file fails alone."""

    config: Config
    intake: Intake = field(default_factory=Intake)

    def __call__(self, addresses: Sequence[Address], device: Device) -> Tally:
        counter = _Counter(self.config, device)
        readers = min(usable_cores() - 1, 1 if device.gpu is None else _READERS_PER_GPU)
        with closing(read_all(self._read, addresses, readers)) as arrivals:
            for done, (address, reading) in enumerate(arrivals):
                report(COUNTING, done, len(addresses))
                with counter.failing_alone(file := str(address)):
                    if isinstance(reading, VoxtoolError):
                        raise reading
                    counter.add(file, self._frames(reading, device))
                if counter.is_full:
                    counter.flush()
        counter.flush()
        report(COUNTING, len(addresses), len(addresses))
        return counter.tally

    def _read(self, address: Address) -> Reading:
        return self.intake.read(address, preset=preset_grid(self.config), with_features=False)

    def _frames(self, reading: Reading, device: Device) -> Frames:
        if reading.is_points or self.intake.merge or self.intake.shift:
            with device.current():
                voxels = self.intake.prepare(reading, device, self.config.voxels, with_features=False)
                return Frames(to_host(voxels.coords), voxels.spatial_shape, voxels.batch_size)
        assert reading.spatial_shape is not None
        assert reading.batch_size is not None
        return Frames(reading.coords, reading.spatial_shape, reading.batch_size)


class _Counter:
    """Holds files back until there are enough for a launch."""

    def __init__(self, config: Config, device: Device) -> None:
        self.tally = Tally()
        self._config, self._device = config, device
        self._groups: dict[object, dict[str, tuple[Frames, Placement]]] = defaultdict(dict)
        self._rows = self._frames = 0
        self._room = np.empty(8 * _GPU_ROWS, np.int32)

    @property
    def is_full(self) -> bool:
        enough_rows = _CPU_ROWS if self._device.gpu is None else _GPU_ROWS
        return self._rows >= enough_rows or self._frames >= _MOST_FRAMES

    @contextmanager
    def failing_alone(self, file: str) -> Iterator[None]:
        try:
            with blaming(file):
                yield
        except DeviceError:
            raise
        except VoxtoolError as error:
            self.tally.failures.append(Failure(file, str(error)))

    def add(self, file: str, frames: Frames) -> None:
        placement = place(self._config, frames) if frames.batch_size < _MOST_FRAMES else None
        if placement is None:
            self._count_alone(file, frames)
            return
        self._groups[placement.group][file] = frames, placement
        self._rows, self._frames = self._rows + len(frames.coords), self._frames + frames.batch_size

    def flush(self) -> None:
        groups, self._groups, self._rows, self._frames = self._groups, defaultdict(dict), 0, 0
        for group in groups.values():
            files, placements = zip(*group.values(), strict=True)
            if len(group) > 1:
                shape = tuple(map(max, *(placement.shape for placement in placements)))
                # If anything is wrong, counting one by one finds the file, and its own row numbers.
                with suppress(VoxtoolError, MemoryError):
                    counts = count_together(self._config, files, shape, self._device, self._room)
                    self.tally.counts.update(zip(group, counts, strict=True))
                    continue
            for file, frames in zip(group, files, strict=True):
                with self.failing_alone(file):
                    self._count_alone(file, frames)

    def _count_alone(self, file: str, frames: Frames) -> None:
        self.tally.counts[file] = count_alone(self._config, frames, self._device)


def collect(
    job: StatsJob,
    addresses: Sequence[Address],
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
) -> Statistics:
    """The statistics of `addresses`, counted here or on a Dask cluster."""
    if workers is None and scheduler is None:
        tally = merge([job(addresses, choose_device(device))])
    else:
        tally = _on_cluster(job, addresses, device, workers, scheduler)
    if not any(map(len, tally.counts.values())):
        if not tally.failures:
            raise DataError("The inputs hold no frames.\nCheck them with `voxtool info`.")
        others = f"\nAll {len(addresses):,} inputs failed or are empty." if len(addresses) > 1 else ""
        raise DataError(tally.failures[0].error + others)
    return summarize(job.config, tally)


def _on_cluster(
    job: StatsJob, addresses: Sequence[Address], device: str, workers: int | None, scheduler: str | None
) -> Tally:
    from voxtool.jobs.batch.cluster import Cluster

    absolute = [replace(address, file=address.file.absolute()) for address in addresses]
    names = {str(full): str(address) for full, address in zip(absolute, addresses, strict=True)}
    tallies, done = [], 0
    with Cluster(workers, scheduler, device) as cluster:
        for group, tally in cluster.map(job, absolute):
            counts = {names[file]: counts for file, counts in tally.counts.items()}
            tallies.append(Tally(counts, [replace(item, file=names[item.file]) for item in tally.failures]))
            done += len(group)
            report(COUNTING, done, len(addresses))
    return merge(tallies)
