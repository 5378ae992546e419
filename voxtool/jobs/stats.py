"""The `stats` command's job: a network's counts over a dataset, with no rulebook written."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import islice

from voxtool.backends.arrays import to_host
from voxtool.backends.device import Device, choose_device
from voxtool.core.errors import DataError, DeviceError, VoxtoolError
from voxtool.core.progress import report
from voxtool.io.address import Address
from voxtool.io.readers import Reading
from voxtool.jobs.failures import blaming
from voxtool.jobs.intake import Intake
from voxtool.jobs.network import preset_grid
from voxtool.networks.config import Config
from voxtool.networks.counting import Frames, Placement, count_alone, count_together, place
from voxtool.networks.statistics import Failure, Statistics, Tally, merge, summarize

COUNTING = "Counting"
_GPU_ROWS, _CPU_ROWS = 1 << 20, 1 << 16
"""Voxels that are worth one launch. NumPy gains from joining small frames only."""
_MOST_FRAMES = 256
_READ_AHEAD = 8


@dataclass(frozen=True)
class StatsJob:
    """Counts a group of files. A bad file fails alone."""

    config: Config
    intake: Intake = field(default_factory=Intake)

    def __call__(self, addresses: Sequence[Address], device: Device) -> Tally:
        counter = _Counter(self.config, device)
        with closing(_read_ahead(self._read, addresses)) as readings:
            for done, (address, reading) in enumerate(zip(addresses, readings, strict=True)):
                report(COUNTING, done, len(addresses))
                counter.attempt(str(address), self._add, counter, str(address), reading, device)
        counter.flush()
        report(COUNTING, len(addresses), len(addresses))
        return counter.tally

    def _read(self, address: Address) -> Reading:
        return self.intake.read(address, preset=preset_grid(self.config), with_features=False)

    def _add(self, counter: "_Counter", file: str, pending: Future[Reading], device: Device) -> None:
        reading = pending.result()
        if reading.is_points or self.intake.merge or self.intake.shift:
            with device.current():
                voxels = self.intake.prepare(reading, device, self.config.voxels)
                frames = Frames(to_host(voxels.coords), voxels.spatial_shape, voxels.batch_size)
        else:
            assert reading.spatial_shape is not None
            assert reading.batch_size is not None
            frames = Frames(reading.coords, reading.spatial_shape, reading.batch_size)
        counter.add(file, frames)


def _read_ahead(
    read: Callable[[Address], Reading], addresses: Sequence[Address]
) -> Generator[Future[Reading], None, None]:
    """Each file's reading, made by one thread, because h5py serves only one at a time."""
    pool = ThreadPoolExecutor(1, "voxtool-read")
    try:
        submitted = (pool.submit(read, address) for address in addresses)
        pending = deque(islice(submitted, _READ_AHEAD))
        while pending:
            pending.extend(islice(submitted, 1))
            yield pending.popleft()
    finally:
        pool.shutdown(cancel_futures=True)


class _Counter:
    """Holds files back until there are enough for a launch."""

    def __init__(self, config: Config, device: Device) -> None:
        self.tally = Tally()
        self._config, self._device = config, device
        self._groups: dict[object, dict[str, tuple[Frames, Placement]]] = defaultdict(dict)
        self._rows = self._frames = 0

    def attempt(self, file: str, work: Callable[..., None], *arguments: object) -> None:
        try:
            with blaming(file):
                work(*arguments)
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
        if self._frames >= _MOST_FRAMES or self._rows >= (
            _CPU_ROWS if self._device.gpu is None else _GPU_ROWS
        ):
            self.flush()

    def flush(self) -> None:
        groups, self._groups, self._rows, self._frames = self._groups, defaultdict(dict), 0, 0
        for group in groups.values():
            files, placements = zip(*group.values(), strict=True)
            if len(group) > 1:
                shape = tuple(map(max, *(placement.shape for placement in placements)))
                # If anything is wrong, counting one by one finds the file, and its own row numbers.
                with suppress(VoxtoolError, MemoryError):
                    counts = count_together(self._config, files, shape, self._device)
                    self.tally.counts.update(zip(group, counts, strict=True))
                    continue
            for file, frames in zip(group, files, strict=True):
                self.attempt(file, self._count_alone, file, frames)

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
