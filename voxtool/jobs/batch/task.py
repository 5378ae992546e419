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
from voxtool.core.errors import FileError, VoxtoolError
from voxtool.core.failures import blaming, caught
from voxtool.core.version import __version__
from voxtool.core.warnings import collecting, messages
from voxtool.inputs.address import Address
from voxtool.inputs.formats.hdf5 import SIGNATURE, open_hdf5
from voxtool.inputs.links import with_sources
from voxtool.jobs.batch.report import Entry, stamp, status_of
from voxtool.jobs.job import Job, Loaded
from voxtool.parallel import Work
from voxtool.store.damage import damaged_datasets
from voxtool.store.identity import read_identity
from voxtool.store.safe import DiskFullError, discard_temporary, sync_files, try_lock, writing_errors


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
    """As `Entry.owned`."""

    def pending(self) -> Entry:
        """The report's line until the work is done."""
        return Entry(self.input, self.output, "pending", owned=self.owned)


@dataclass(frozen=True)
class Recipe(Work[Task, Entry]):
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

    def run(self, items: Sequence[Task], call: Call, threads: int) -> Entry:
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
            return task.pending().failed(caught(error, task.input))

    def settle(self, value: Entry) -> Entry:
        """Sync the output. Only then is it done."""
        try:
            sync_files([self.folder / value.output] if value.status == "done" else [])
        except (FileError, DiskFullError) as error:
            # It would read back whole from the cache, and a second sync would not report the error again.
            if not value.kept:
                with suppress(OSError):
                    (self.folder / value.output).resolve().unlink()
            if isinstance(error, DiskFullError):
                raise
            return value.failed(error)
        return value

    def size(self, item: Task) -> int:
        return item.size

    def lost(self, item: Task, error: VoxtoolError) -> Entry:
        return item.pending().failed(error.at(item.input))

    def abandon(self, item: Task) -> None:
        discard_temporary(self.folder / item.output)

    def check_machine(self) -> None:
        if not self.folder.is_dir():
            raise FileError(
                f"It cannot see the output folder, {self.folder}.",
                "Every machine needs the inputs and the outputs under the same paths.",
            )


def _perform(recipe: Recipe, task: Task, call: Call, threads: int) -> Entry:
    address, output = Address.parse(task.input), recipe.folder / task.output
    # Stamped before it is read, so that a change in between shows in the next run.
    stamps = {str(address.file): stamp(status_of(address.file))}
    loaded = recipe.job.read(address)
    for other in with_sources(loaded.inputs):
        stamps.setdefault(os.path.abspath(other.file), stamp(status_of(other.file)))

    exists = os.path.isfile(output)
    if kept := exists and not recipe.job.checks_as_it_computes and _is_right(recipe, loaded, output):
        discard_temporary(output)
    else:
        with blaming(loaded.name):
            outcome = recipe.job.compute_through(loaded, call)
        with writing_errors(output.parent):
            os.makedirs(output.parent, exist_ok=True)
        replaceable = recipe.force or (exists and task.owned and _is_torn(output))
        overwrite = "always" if replaceable else "same-source"
        outcome.write(
            Address(output), compress=recipe.compress, overwrite=overwrite, sync=False, threads=threads
        )
    status = os.stat(output)
    return Entry(
        task.input,
        task.output,
        "done",
        size=status.st_size,
        kept=kept,
        owned=True,
        job=recipe.fingerprint,
        stamps=stamps,
        output_stamp=stamp(status),
    )


def _is_right(recipe: Recipe, loaded: Loaded[Any], output: Path) -> bool:
    """Whether the output is this job's, from these values, and whole."""
    try:
        stored = read_identity(Address(output))
        if stored is None or (stored.options, stored.compression) != (
            loaded.identity.options,
            recipe.compress,
        ):
            return False
        expected = replace(recipe.job.identity(loaded), compression=recipe.compress)
        return stored == expected and not damaged_datasets(Address(output))
    except VoxtoolError:
        return False


def _is_torn(output: Path) -> bool:
    """Whether a file is what a power cut leaves of one that was renamed but not yet synced."""
    with writing_errors(output), open(output, "rb") as file:
        in_use = try_lock(file.fileno(), shared=True) is False
        if in_use or not SIGNATURE.startswith(file.read(len(SIGNATURE)).rstrip(b"\0")):
            return False
    try:
        with open_hdf5(output) as root:
            dict(root.attrs)
            root.visit(lambda _name: None)
    except FileError:
        return True
    return False
