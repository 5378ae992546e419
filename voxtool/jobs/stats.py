"""The `stats` command's job: a network's counts over a dataset, with no rulebook written."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from voxtool.backends.arrays import to_host
from voxtool.backends.device import Call, Device, choose_device, is_gpu
from voxtool.core.errors import DataError, DeviceError, StorageError, VoxtoolError
from voxtool.core.failures import blaming
from voxtool.core.geometry import Shape
from voxtool.core.progress import report
from voxtool.core.text import Lines
from voxtool.core.urls import is_url
from voxtool.core.warnings import SHOWN_WARNINGS, VoxtoolWarning, collecting, warn
from voxtool.host.cores import usable_cores
from voxtool.inputs import BAG_FRAMES, Reading, is_bag
from voxtool.inputs.address import Address
from voxtool.jobs.devices import dataset_device
from voxtool.jobs.estimates import likely_counting_saving
from voxtool.jobs.intake import Intake
from voxtool.jobs.job import size_of
from voxtool.jobs.network import preset_grid
from voxtool.networks.config import Config
from voxtool.networks.counting import FileVoxels, Placement, count_alone, count_made, count_together, place
from voxtool.networks.statistics import Failure, Statistics, Tally, merge, summarize
from voxtool.ops.sources import has_inferred_grid, unpack
from voxtool.parallel import Executor, InProcess, Processes, Work
from voxtool.parallel.executor import WORTH_ITEMS
from voxtool.parallel.transfer import Joined

COUNTING = "Counting"
_ROWS_ON_A_GPU, _ROWS_ON_THE_CPU = 1 << 21, 1 << 15
"""Voxels that are counted together. The CPU is quickest on as many as its cache holds."""
_POINTS_AT_ONCE = 3 << 20
_MOST_FRAMES, _FILES_AT_ONCE = 256, 16


@dataclass(frozen=True)
class StatsJob(Work[Address, Tally]):
    """Counts files. A bad file fails alone."""

    config: Config
    intake: Intake = field(default_factory=Intake)
    for_python: bool = False
    """Whether failures name Python's arguments, and not flags."""

    def failure(self, file: str, error: VoxtoolError) -> Failure:
        """A file's error, in the words of this job's user."""
        return Failure(file, str(error) if self.for_python else error.command_message)

    def size(self, item: Address) -> int:
        return size_of(item.file)

    def items_at_once(self, item: Address, on_gpu: bool) -> int:
        return _FILES_AT_ONCE

    def lost(self, item: Address, error: VoxtoolError) -> Tally:
        return Tally(failures=[self.failure(str(item), error.at(item))])

    def run(self, items: Sequence[Address], call: Call, threads: int = 1) -> Tally:
        """A few files, in as few launches as they allow."""
        on_gpu, grid = call(is_gpu), preset_grid(self.config)
        counter = _Counter(self, call, _ROWS_ON_A_GPU if on_gpu else _ROWS_ON_THE_CPU)
        scans: dict[str, Reading] = {}
        for address in items:
            with counter.failing_alone(file := str(address)):
                if is_bag(address.file):
                    counter.tally.counts[file] = self._count_bag(address, call)
                    counter.tally.dims = max(counter.tally.dims, 3)
                else:
                    reading = self.intake.read(address, preset=grid, with_features=False)
                    if on_gpu and self._is_plain_scan(reading):
                        scans[file] = reading
                    else:
                        counter.add(file, self._frames(reading, call))
            if address is items[-1] or sum(len(scan.coords) for scan in scans.values()) >= _POINTS_AT_ONCE:
                self._add_scans(scans, counter, call)
                scans = {}
            if counter.is_full:
                counter.flush()
        counter.flush()
        return counter.tally

    def _count_bag(self, address: Address, call: Call) -> np.ndarray:
        """A few frames at a time, so that memory does not follow its length."""
        grid, counts = preset_grid(self.config), []
        total = self.intake.count_frames(address, preset=grid)
        first, stop = self.intake.reading.frames or (0, None)
        stop = max(min(stop or total, total), first + 1)  # Reading refuses a first frame past the last.
        for start in range(first, stop, BAG_FRAMES):
            options = replace(self.intake.reading, frames=(start, min(start + BAG_FRAMES, stop)))
            reading = replace(self.intake, reading=options).read(address, preset=grid, with_features=False)
            counts.append(count_alone(self.config, self._frames(reading, call), call))
        return np.concatenate(counts)

    def _is_plain_scan(self, reading: Reading) -> bool:
        """Whether these are one frame's points, whose voxels do not depend on the frames beside them."""
        one_frame = reading.batch is None and reading.batch_size in (None, 1)
        return reading.is_points and one_frame and self.config.origin is not None and not self.intake.shift

    def _add_scans(self, scans: dict[str, Reading], counter: "_Counter", call: Call) -> None:
        """Voxelize and count several in one call. If anything is amiss, one by one finds the file."""
        readings = list(scans.values())
        kinds = {
            (one.coords.dtype, one.coords.shape[1], one.precision, one.spatial_shape) for one in readings
        }
        if len(scans) > 1 and len(kinds) == 1:
            points: Any = Joined([one.coords for one in readings])
            number = np.min_scalar_type(len(scans)).type  # Every byte has to cross to the GPU.
            batch: Any = Joined(
                [np.broadcast_to(number(n), len(part)) for n, part in enumerate(points.parts)]
            )
            joined = replace(readings[0], coords=points, batch=batch, batch_size=len(scans))
            with suppress(VoxtoolError, MemoryError), collecting() as warnings:
                counts = count_made(self.config, self._prepared_together, joined, call)
                if not warnings and counts[:, 0, 0].all():
                    counter.tally.counts.update(zip(scans, counts[:, None], strict=True))
                    return
        for file, reading in scans.items():
            with counter.failing_alone(file):
                counter.add(file, self._frames(reading, call))

    def _frames(self, reading: Reading, call: Call) -> FileVoxels:
        if reading.is_points or self.intake.merge or self.intake.shift:
            frames = call(self._prepared, reading)
            return replace(frames, coords=np.array(to_host(frames.coords)))
        assert reading.spatial_shape is not None
        assert reading.batch_size is not None
        shape = self._grid(reading.spatial_shape, has_inferred_grid(reading, unpack(reading)))
        return FileVoxels(reading.coords, shape, reading.batch_size)

    def _prepared_together(self, joined: Reading, device: Device) -> FileVoxels:
        return self._prepared(
            replace(joined, coords=np.asarray(joined.coords), batch=np.asarray(joined.batch)), device
        )

    def _prepared(self, reading: Reading, device: Device) -> FileVoxels:
        with device.current():
            settings, period = self.config.voxels, self.config.chain.period
            taken = self.intake.prepare(reading, device, settings, with_features=False, period=period)
        voxels, shape = taken.voxels, self._grid(taken.voxels.spatial_shape or (), taken.inferred)
        return FileVoxels(voxels.coords, shape, voxels.batch_size or 0)

    def _grid(self, shape: Shape, inferred: bool) -> Shape:
        """A file's grid, enlarged as `network` would. Counting applies a network's own grid later."""
        has_rule = self.config.shape or self.config.follows_voxels
        fits = self.config.dims in (None, len(shape))
        return self.config.grid_around(shape) if inferred and fits and not has_rule else shape


class _Counter:
    """Holds files back until there are enough for a launch."""

    def __init__(self, job: StatsJob, call: Call, most_rows: int) -> None:
        self.tally = Tally()
        self._config, self._failure, self._call, self._most_rows = job.config, job.failure, call, most_rows
        self._groups: dict[object, dict[str, tuple[FileVoxels, Placement]]] = defaultdict(dict)
        self._rows = self._frames = 0

    @property
    def is_full(self) -> bool:
        return self._rows >= self._most_rows or self._frames >= _MOST_FRAMES

    @contextmanager
    def failing_alone(self, file: str) -> Iterator[None]:
        try:
            with blaming(file), collecting() as found:
                yield
            self.tally.warnings += [each if each.place else each.at(file) for each in found]
        except (DeviceError, StorageError):
            raise
        except VoxtoolError as error:
            self.tally.failures.append(self._failure(file, error))

    def add(self, file: str, frames: FileVoxels) -> None:
        self.tally.dims = max(self.tally.dims, len(frames.shape))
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
                with suppress(VoxtoolError, MemoryError), collecting():
                    counts = count_together(self._config, files, shape, self._call, Joined)
                    self.tally.counts.update(zip(group, counts, strict=True))
                    continue
            for file, frames in zip(group, files, strict=True):
                with self.failing_alone(file):
                    self._count_alone(file, frames)

    def _count_alone(self, file: str, frames: FileVoxels) -> None:
        self.tally.counts[file] = count_alone(self._config, frames, self._call)


def collect(job: StatsJob, addresses: Sequence[Address], executor: Executor) -> Statistics:
    """The statistics of `addresses`."""
    parts, done = [], 0
    job = replace(job, remote=any(is_url(address.file) for address in addresses))
    report(COUNTING, done, len(addresses))
    with executor, closing(executor.map(job, addresses)) as steps:
        for tallies in steps:
            parts += tallies
            done += sum(len(tally.counts) + len(tally.failures) for tally in tallies)
            report(COUNTING, done, len(addresses))
    tally = merge(parts)
    _pass_on([warning for part in parts for warning in part.warnings])
    if not any(map(len, tally.counts.values())):
        if not tally.failures:
            raise DataError("The inputs hold no frames.", "Check them with `voxtool info`.")
        others = f"All {len(addresses):,} inputs failed or are empty." if len(addresses) > 1 else ""
        raise DataError(Lines(tally.failures[0].error), others)
    return summarize(job.config, tally)


def _pass_on(warnings: list[VoxtoolWarning]) -> None:
    """A dataset's files tend to share a trouble, so only the first few speak."""
    warnings.sort(key=str)
    for warning in warnings[:SHOWN_WARNINGS]:
        warn(warning)
    if len(warnings) > SHOWN_WARNINGS:
        warn(f"{len(warnings) - SHOWN_WARNINGS:,} more warnings are not shown.")


def on_this_machine(job: StatsJob, addresses: Sequence[Address], name: str) -> Executor:
    """A frame takes far longer to read than a GPU to count it, so long work goes to worker processes."""
    device = dataset_device(name, addresses, lambda one: likely_counting_saving(job.config, job.size(one)))
    if usable_cores() > 1 and len(addresses) >= WORTH_ITEMS:
        return Processes(device)
    device = choose_device(device) if isinstance(device, str) else device
    return InProcess(device, then=Processes(device) if usable_cores() > 1 else None)
