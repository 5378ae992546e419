"""One file's share of a batch: read it, keep an output that is still right, else compute and write."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from voxtool.backends.device import Call
from voxtool.core.errors import DataError, FileError, VoxtoolError
from voxtool.core.failures import blaming, caught
from voxtool.core.version import __version__
from voxtool.core.warnings import collecting, messages
from voxtool.inputs import companions
from voxtool.inputs.address import Address
from voxtool.inputs.formats.hdf5 import SIGNATURE, open_hdf5
from voxtool.inputs.formats.heap import check_heap
from voxtool.inputs.links import with_sources
from voxtool.jobs.batch.report import ReportEntry, stamp, status_of
from voxtool.jobs.job import Job, Loaded
from voxtool.parallel import Work
from voxtool.store.damage import damaged_datasets
from voxtool.store.identity import Identity, read_identity
from voxtool.store.locks import release, try_lock
from voxtool.store.safe import DiskFullError, discard_temporary, sync_file, writing_errors

_ANOTHER_FOLDER = "Choose another output folder, or replace it with --force."


@dataclass(frozen=True, slots=True)
class Task:
    """An input that needs work, or at least a look."""

    input: str
    """An absolute address."""
    output: str
    """Relative to the recipe's folder."""
    size: int
    """The input's, in bytes."""
    owned: bool
    """As `ReportEntry.owned`."""
    origin: str = ""
    """As `ReportEntry.origin`."""
    seen: str = ""
    """The output's `stamp` when the batch began."""
    part: tuple[int, int] | None = None
    """As `ReportEntry.part`."""

    def pending(self, job: str = "") -> ReportEntry:
        """The report's line until the work is done."""
        return ReportEntry(
            self.input,
            self.output,
            "pending",
            owned=self.owned,
            job=job,
            made_from=self.origin,
            part=self.part,
        )


@dataclass(frozen=True)
class Recipe(Work[Task, ReportEntry]):
    """What is done to every input."""

    job: Job[Any]
    folder: Path
    """Where the outputs go, as an absolute path."""
    compress: str = "none"
    force: bool = False

    @cached_property
    def fingerprint(self) -> str:
        """Differs between recipes that may write different files."""
        return xxhash.xxh3_64_hexdigest(ascii((self.job, self.compress, __version__)).encode())

    def run(self, items: Sequence[Task], call: Call, threads: int) -> ReportEntry:
        """Bring the output up to date, without syncing it. Only a full disk raises."""
        (task,) = items
        try:
            with collecting() as found:
                entry = _perform(self, task, call, threads)
            return (
                replace(entry, warnings=messages(found, Address.parse(task.input).file)) if found else entry
            )
        except DiskFullError:
            raise
        except Exception as error:
            failure = caught(error, task.input)
            if task.part:
                first, stop = task.part
                failure = failure.at(f"Frames {first}:{stop}" if stop > first + 1 else f"Frame {first}")
            return replace(task.pending().failed(failure), bad_data=isinstance(failure, DataError))

    def settle(self, value: ReportEntry) -> ReportEntry:
        """Sync the output. Only then is it done."""
        try:
            if value.status == "done":
                sync_file(self.folder / value.output, is_new=not value.kept)
        except FileError as error:
            return value.failed(error)
        return value

    def size(self, item: Task) -> int:
        return item.size

    def lost(self, item: Task, error: VoxtoolError) -> ReportEntry:
        return item.pending().failed(error.at(item.input))

    def abandon(self, item: Task) -> None:
        discard_temporary(self.folder / item.output)

    def check_machine(self) -> None:
        if not self.folder.is_dir():
            raise FileError(
                f"It cannot see the output folder, {self.folder}.",
                "Every machine needs the inputs and the outputs under the same paths.",
            )


def _perform(recipe: Recipe, task: Task, call: Call, threads: int) -> ReportEntry:
    address, output = Address.parse(task.input), recipe.folder / task.output
    # Stamped before it is read, so that a change in between shows in the next run.
    files = address.file, *companions(address, recipe.job.read_options)
    stamps = {os.path.abspath(file): stamp(status_of(file)) for file in files}
    loaded = (recipe.job.of_frames(task.part) if task.part else recipe.job).read(address)
    for other in with_sources(loaded.inputs):
        stamps.setdefault(os.path.abspath(other.file), stamp(status_of(other.file)))

    for is_last_try in (False, True):
        try:
            kept, size = _update(recipe, task, loaded, call, threads)
            break
        except _Overtaken:  # By a twin of this batch, perhaps, whose output will do.
            if is_last_try:
                raise
    # An uploader may already have taken the output away.
    return ReportEntry(
        task.input,
        task.output,
        "done",
        size=size,
        kept=kept,
        owned=True,
        job=recipe.fingerprint,
        stamps=stamps,
        output_stamp=stamp(status_of(output)),
        part=task.part,
        frames=recipe.job.frames(loaded),
    )


class _Overtaken(FileError):
    """Another process wrote the output while we were computing it."""


def _update(recipe: Recipe, task: Task, loaded: Loaded[Any], call: Call, threads: int) -> tuple[bool, int]:
    """Keep or write the output. Returns whether it was kept, and its size."""
    output, job = recipe.folder / task.output, recipe.job
    status = status_of(output)
    if status and (stored := _stored_identity(output)):
        new = replace(job.identity(loaded), compression=recipe.compress)
        if stored == new and not job.checks_as_it_computes and _is_whole(output):
            discard_temporary(output)
            return True, status.st_size
        if stored != new and not recipe.force:
            _check_replaceable(output, task, stored, new, is_untouched=stamp(status) == task.seen)
    with blaming(loaded.name):
        outcome = job.compute_through(loaded, call, to_compress=recipe.compress != "none")
    with writing_errors(output.parent):
        os.makedirs(output.parent, exist_ok=True)

    def guard() -> None:
        if not recipe.force and stamp(status_of(output)) not in ("", stamp(status)):
            raise _Overtaken(f"Another process keeps writing {output}.", _ANOTHER_FOLDER)

    replaceable = recipe.force or (task.owned and os.path.isfile(output) and _is_torn(output))
    overwrite = "always" if replaceable else "same-source"
    settings = {"compress": recipe.compress, "overwrite": overwrite, "threads": threads}
    return False, outcome.write(Address(output), sync=False, guard=guard, **settings)


def _check_replaceable(output: Path, task: Task, stored: Identity, new: Identity, is_untouched: bool) -> None:
    """An output names its input without the folder, and datasets reuse names such as `000000.bin`."""
    if (stored.kind, stored.source) != (new.kind, new.source):
        return  # The writer refuses these, and says why.
    if not is_untouched:
        raise FileError(f"{output} was written by another job while this batch ran.", _ANOTHER_FOLDER)
    if stored.source_checksum != new.source_checksum and not same_file(task.origin, task.input):
        origin = task.origin or "a file whose folder is not on record"
        raise FileError(f"{output} exists, and was made from other data, in {origin}.", _ANOTHER_FOLDER)


def same_file(first: str, second: str) -> bool:
    """Whether two addresses lead to one file."""
    return bool(first) and len({os.path.realpath(Address.parse(text).file) for text in (first, second)}) == 1


def _stored_identity(output: Path) -> Identity | None:
    with suppress(VoxtoolError):
        return read_identity(Address(output)) if os.path.isfile(output) else None
    return None


def _is_whole(output: Path) -> bool:
    with suppress(VoxtoolError):
        return not damaged_datasets(Address(output))
    return False


def _is_torn(output: Path) -> bool:
    """Whether a file is what a power cut leaves of one that was renamed but not yet synced."""
    with writing_errors(output), open(output, "rb") as file:
        in_use = try_lock(descriptor := os.dup(file.fileno()), shared=True) is False
        release(descriptor)
        if in_use or not SIGNATURE.startswith(file.read(len(SIGNATURE)).rstrip(b"\0")):
            return False
    try:
        with open_hdf5(output) as root:
            check_heap(root)
            dict(root.attrs)
            root.visit(lambda _name: None)
    except FileError:
        return True
    return False
