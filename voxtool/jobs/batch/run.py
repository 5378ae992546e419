"""A batch from start to end: what is left to do, doing it, and keeping the report."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

from voxtool.core.errors import FileError, VoxtoolError
from voxtool.inputs.address import Address
from voxtool.jobs.batch.inputs import mirror
from voxtool.jobs.batch.report import Entry, Report, stamp, status_of
from voxtool.jobs.batch.task import Recipe, Task
from voxtool.jobs.job import size_of
from voxtool.parallel import Executor
from voxtool.store.compression import check_compression
from voxtool.store.safe import DiskFullError, writing_errors


@dataclass
class Progress:
    """How far a batch has come."""

    inputs: int
    up_to_date: int = 0
    written: int = 0
    failed: int = 0
    bytes_written: int = 0
    notable: deque[Entry] = field(default_factory=deque)
    """The files that failed or gave a warning, for the display to take as it prints them."""

    @property
    def finished(self) -> int:
        """The inputs that need nothing more from this run."""
        return self.up_to_date + self.written + self.failed


class Batch:
    """Making one finds the inputs, refuses what cannot work, and compares them with the report."""

    def __init__(self, recipe: Recipe, arguments: Sequence[str], shard: tuple[int, int] = (0, 1)) -> None:
        check_compression(recipe.compress)
        if os.path.lexists(recipe.folder) and not os.path.isdir(recipe.folder):
            raise FileError(f"{recipe.folder} is not a folder.", "Give -o the folder that the outputs go in.")
        index, count = shard
        outputs = mirror(arguments, recipe.folder, recipe.job.kind)
        files = list(outputs.items())[index::count]
        self.report = Report(recipe.folder)
        self._recipe, self._is_shard = recipe, count > 1
        earlier = self.report.read(recipe.force) if recipe.folder.exists() else {}
        self._obsolete = {name for name in earlier.keys() - outputs.keys() if self._is_gone(earlier[name])}
        tasks = (self._task(address, output, earlier.get(output)) for output, address in files)
        self.tasks = [task for task in tasks if task]
        """What is missing, failed, unmarked or perhaps out of date."""
        self.progress = Progress(len(files), up_to_date=len(files) - len(self.tasks))

    def run(self, executor: Executor, tick: Callable[[], None] = lambda: None) -> None:
        """Do the tasks. `tick` is called often, and may raise to stop them."""
        executor.start(self._recipe, len(self.tasks))
        with writing_errors(self._recipe.folder):
            os.makedirs(self._recipe.folder, exist_ok=True)
        try:
            # Synced first, so that whatever a power cut leaves under these names is known to be ours.
            self.report.append((task.pending() for task in self.tasks), sync=True)
            with closing(executor.map(self._recipe, self.tasks)) as steps:
                for entries in steps:
                    self._record(entries)
                    tick()
        except DiskFullError as error:
            done = f"{self.progress.up_to_date + self.progress.written:,} of {self.progress.inputs:,} files"
            raise DiskFullError(
                f"The disk is full. {error.cause}",
                f"{done} are done. Free some space, then run the same command to do the rest.",
            ) from error
        finally:
            with suppress(VoxtoolError):  # The longer report says the same.
                self.report.compact(self._is_shard, self._obsolete)

    def _is_gone(self, entry: Entry) -> bool:
        """Whether an unfinished input was removed and left no output, or a folder became readable."""
        if entry.status == "done":
            return False
        file = Address.parse(entry.input).file
        if entry.output.endswith("/"):
            return not os.path.isdir(file) or os.access(file, os.R_OK)
        return not (os.path.lexists(file) or os.path.lexists(self._recipe.folder / entry.output))

    def _task(self, address: Address, output: str, entry: Entry | None) -> Task | None:
        """None if no file has changed since the report marked this one done."""
        source = str(Address(address.file.absolute(), address.path))
        status = status_of(self._recipe.folder / output)
        if (
            entry
            and (entry.status, entry.input, entry.job) == ("done", source, self._recipe.fingerprint)
            and entry.output_stamp == stamp(status)
            and all(stamp(status_of(path)) == then for path, then in entry.stamps.items())
        ):
            return None
        owned = status is None or bool(entry and entry.owned)
        return Task(source, output, size_of(address.file), owned)

    def _record(self, entries: list[Entry]) -> None:
        if entries:
            self.report.append(entries)
        progress = self.progress
        for entry in entries:
            if entry.status == "failed":
                progress.failed += 1
            elif entry.kept:
                progress.up_to_date += 1
            else:
                progress.written += 1
                progress.bytes_written += entry.size
            if entry.error or entry.warnings:
                progress.notable.append(entry)
