"""A batch from start to end: what is left to do, doing it, and keeping the report."""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace

from voxtool.core.errors import FileError, VoxtoolError
from voxtool.core.urls import is_url
from voxtool.jobs.batch.earlier import check_same_options, gone_after_moving, obsolete, overlapped
from voxtool.jobs.batch.inputs import Search, mirror
from voxtool.jobs.batch.parts import Part, by_output, cut_inputs
from voxtool.jobs.batch.remote_report import RemoteReport
from voxtool.jobs.batch.report import Report, ReportEntry, are_unchanged, stamp, status_of
from voxtool.jobs.batch.task import Recipe, Task
from voxtool.jobs.batch.tiles import Scenes, remove_abandoned
from voxtool.jobs.job import size_of
from voxtool.parallel import Executor
from voxtool.remote import catalog, paths
from voxtool.remote.catalog import remembering
from voxtool.store.compression import check_compression
from voxtool.store.safe import DiskFullError, writing_errors

_REPORT_SECONDS = 0.5
"""Lines are written this often, since many shards may be waiting their turn."""


@dataclass
class Progress:
    """How far a batch has come."""

    inputs: int
    up_to_date: int = 0
    written: int = 0
    failed: int = 0
    frames_written: int = 0
    bytes_written: int = 0
    notable: deque[ReportEntry] = field(default_factory=deque)
    """The files that failed or gave a warning, for the display to take as it prints them."""

    @property
    def finished(self) -> int:
        """The inputs that need nothing more from this run."""
        return self.up_to_date + self.written + self.failed


class Batch:
    """Making one finds the inputs, refuses what cannot work, and compares them with the report."""

    @remembering()
    def __init__(
        self,
        recipe: Recipe,
        arguments: Sequence[str],
        shard: tuple[int, int] = (0, 1),
        include: Sequence[str] = (),
        frames_per_file: int | None = None,
    ) -> None:
        check_compression(recipe.compress)
        if paths.lexists(recipe.folder) and not paths.isdir(recipe.folder):
            raise FileError(f"{recipe.folder} is not a folder.", "Give -o the folder that the outputs go in.")
        (index, count), kind = shard, recipe.job.kind
        search = Search(arguments, include, recipe.job.read_options, recipe.folder)
        inputs = mirror(search, recipe.folder, kind)
        same_batch = sorted(search.roots), include, shard
        self.report = (
            RemoteReport(recipe.folder, same_batch) if is_url(recipe.folder) else Report(recipe.folder)
        )
        paths.survey(recipe.folder)
        self._earlier = earlier = self.report.read(recipe.force) if recipe.folder.exists() else {}
        self._scenes = scenes = Scenes(recipe, shard)
        cut = (
            scenes.cut(inputs, earlier.values())
            if recipe.tiling
            else cut_inputs(recipe.job, inputs, frames_per_file)
        )
        parts = by_output(cut, recipe.folder)
        self._parts = dict(list(parts.items())[index::count])
        self._of_other_shards = [part.expected() for name, part in parts.items() if name not in self._parts]
        self._recipe = replace(recipe, remote=any(map(is_url, [str(recipe.folder), *search.roots])))
        self._unwritten: list[ReportEntry] = []
        self._suspects: list[Part] = []
        """The frames of parts that failed, to be tried one by one."""
        self._made = {
            (entry.origin, os.path.dirname(name)) for name, entry in earlier.items() if entry.kind == kind
        }
        if not recipe.force:
            check_same_options(recipe, earlier.values(), parts.values(), scenes)
        others = [earlier[name] for name in earlier.keys() - parts.keys()]
        self._obsolete = list(obsolete(recipe, others, [*parts.values()], search))
        self._obsolete += gone_after_moving(earlier, parts, search)
        recheck = overlapped(others, parts)
        self.tasks = [
            task for name, part in self._parts.items() if (task := self._task(part, name not in recheck))
        ]
        """What is missing, failed, unmarked or perhaps out of date."""
        self.progress = Progress(len(self._parts), up_to_date=len(self._parts) - len(self.tasks))

    def run(self, executor: Executor, tick: Callable[[], None] = lambda: None) -> None:
        """Do the tasks. `tick` is called often, and may raise to stop them."""
        executor.start(self._recipe, len(self.tasks))
        with writing_errors(self._recipe.folder):
            paths.makedirs(self._recipe.folder)
        job = self._recipe.fingerprint
        try:
            with self.report.running(job, [task.pending(job) for task in self.tasks]) as keep_lease:
                try:
                    if self._of_other_shards:
                        self.report.compact(expected=self._of_other_shards)
                    remove_abandoned(self._recipe.folder)
                    work = self._work_on_tiles if self._recipe.tiling else self._work
                    work(self.tasks, executor, keep_lease, tick)
                    if singles := [task for part in self._suspects if (task := self._task(part, False))]:
                        self.report.append([task.pending(job) for task in singles], sync=True)
                        self._work(singles, executor, keep_lease, tick)
                finally:
                    with suppress(VoxtoolError):  # Without these lines, a rerun checks their outputs.
                        self._write_lines()
                    # Unless lines must go or come, the longer report says the same.
                    is_needed = self._obsolete or self._of_other_shards or is_url(self._recipe.folder)
                    with nullcontext() if is_needed else suppress(VoxtoolError):
                        self.report.compact(self._obsolete, self._of_other_shards)
        except DiskFullError as error:
            done = f"{self.progress.up_to_date + self.progress.written:,} of {self.progress.inputs:,} files"
            raise DiskFullError(
                f"The disk is full. {error.cause}",
                f"{done} are done. Free some space, then run the same command to do the rest.",
            ) from error

    def _work_on_tiles(
        self, tasks: list[Task], executor: Executor, keep_lease: Callable[[], None], tick: Callable[[], None]
    ) -> None:
        def keep_leases() -> None:
            keep_lease()
            self._scenes.renew()
            tick()

        with closing(self._scenes.staged(tasks, keep_leases)) as staged:
            for ready in staged:
                self._work(ready, executor, keep_lease, keep_leases)

    def _work(
        self, tasks: list[Task], executor: Executor, keep_lease: Callable[[], None], tick: Callable[[], None]
    ) -> None:
        due = 0.0
        with closing(executor.map(self._recipe, tasks)) as steps:
            for shares in steps:
                self._record([entry for entries in shares for entry in entries])
                if time.monotonic() > due:
                    keep_lease()
                    self._write_lines()
                    due = time.monotonic() + _REPORT_SECONDS
                tick()
        self._write_lines()

    def _write_lines(self) -> None:
        if self._unwritten:
            self.report.append(self._unwritten)
            self._unwritten.clear()

    def _task(self, part: Part, may_skip: bool) -> Task | None:
        """None if no file has changed since the report marked this one done."""
        address, output, entry = part.address, part.output, self._earlier.get(part.output)
        source = part.source
        status = status_of(self._recipe.folder / output)
        if (
            may_skip
            and entry
            and status
            and tuple(entry.part or ()) == (part.frames or ())
            and (entry.status, entry.input, entry.job) == ("done", source, self._recipe.fingerprint)
            and entry.output_stamp == stamp(status)
            and are_unchanged(entry.stamps)
            and self._recipe.named_files(address) <= entry.stamps.keys()
        ):
            return None
        # An earlier cut of this input may have left a file that the report no longer lists.
        origin = entry.origin if entry else source * ((source, os.path.dirname(output)) in self._made)
        if self._recipe.force or not status:  # The run may be killed before it says what it put there.
            origin = ""
        owned = status is None or bool(entry and entry.owned)
        size = round(size_of(address.file) * part.share)
        task = Task(
            source, output, size, owned, origin, stamp(status), part.frames, part.error, part.tile, part.tiles
        )
        if not self._recipe.remote:
            return task
        # An output that exists is looked at again, since another job may write it meanwhile.
        files = [address.file] if status else [address.file, self._recipe.folder / output]
        return replace(task, known=catalog.current().known(*map(paths.abspath, files)))

    def _record(self, entries: list[ReportEntry]) -> None:
        self._unwritten += entries
        progress = self.progress
        for entry in entries:
            if entry.bad_data and entry.part and (frames := entry.part[1] - entry.part[0]) > 1:
                self._suspects += self._parts[entry.output].cut(entry.part[0], entry.part[1], 1, frames)
                progress.inputs += frames - 1
                continue
            if entry.status == "failed":
                progress.failed += 1
            elif entry.kept:
                progress.up_to_date += 1
            else:
                progress.written += 1
                progress.frames_written += entry.frames or 1
                progress.bytes_written += entry.size
            if entry.error or entry.warnings:
                progress.notable.append(entry)
