"""One file's share of a batch: read it, keep an output that is still right, else compute and write."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from voxtool.backends.device import Call, is_gpu
from voxtool.core.errors import DataError, FileError, OvertakenError, StorageError, VoxtoolError
from voxtool.core.failures import blaming, caught
from voxtool.core.geometry import Shape, Tiling
from voxtool.core.urls import is_url
from voxtool.core.version import __version__
from voxtool.core.warnings import VoxtoolWarning, collecting, messages
from voxtool.inputs import companions
from voxtool.inputs.address import Address
from voxtool.inputs.formats.files import reading
from voxtool.inputs.formats.hdf5 import SIGNATURE, open_hdf5
from voxtool.inputs.formats.heap import check_heap
from voxtool.inputs.links import with_sources
from voxtool.jobs.batch.report import ReportEntry, stamp, stamps_of, status_of, tile_name
from voxtool.jobs.job import Job, Loaded, Outcome
from voxtool.jobs.scenes.job import SceneJob
from voxtool.jobs.scenes.scratch import Tile
from voxtool.parallel import Work
from voxtool.remote import paths
from voxtool.remote.catalog import Catalog, Known, remembering
from voxtool.store.damage import damaged_datasets, holds
from voxtool.store.identity import Identity, read_identity
from voxtool.store.locks import release, try_lock
from voxtool.store.origins import has_origin
from voxtool.store.safe import DiskFullError, discard_temporary, sync_file, writing_errors

ANOTHER_FOLDER = "Choose another output folder, or replace it with --force."
_MOST_TOGETHER, _BYTES_TOGETHER = 8, 24 << 20
"""The inputs that a GPU takes in one call. Every worker holds as many, in page-locked memory."""


class StagedTile(NamedTuple):
    """A tile whose rows are ready to be read."""

    tile: Tile
    scratch: Path
    stamps: dict[str, str]
    """Those of the scene's files, from before it was read."""

    def read(self, job: Job[Any]) -> Loaded[Any]:
        """The tile as the input of `job`."""
        assert isinstance(job, SceneJob)
        with reading(self.scratch), open(self.scratch, "rb") as file:
            tile = self.tile.read(file)
        return job.identified(tile)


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
    error: VoxtoolError | None = None
    """What the input is already known to fail on."""
    tile: Shape | None = None
    """As `ReportEntry.tile`."""
    tiles: int = 0
    staged: StagedTile | None = None
    known: Known = ()
    """What the listings said of the input's URL and of a missing output's, which spares asking again."""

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
            tile=self.tile,
            tiles=self.tiles,
        )


@dataclass(frozen=True)
class Recipe(Work[Task, list[ReportEntry]]):
    """What is done to every input."""

    job: Job[Any]
    folder: Path
    """Where the outputs go, as an absolute path."""
    compress: str = "none"
    force: bool = False
    tiling: Tiling | None = None

    @cached_property
    def fingerprint(self) -> str:
        """Differs between recipes that may write different files."""
        return xxhash.xxh3_64_hexdigest(ascii((self.job, self.compress, self.tiling, __version__)).encode())

    def read(self, address: Address, frames: Sequence[int] | None) -> Loaded[Any]:
        """Read an input, or one part of it."""
        return (self.job.of_frames((frames[0], frames[1])) if frames else self.job).read(address)

    def named_files(self, address: Address) -> set[str]:
        """The files that options name for an input. The same options name others in another folder."""
        options = self.job.read_options
        named = companions(address, options) if options.labels or options.features else []
        return set(map(paths.abspath, [*named, *self.job.other_inputs(address)]))

    @property
    def deflates_on_gpu(self) -> bool:
        """Whether a GPU, if there is one, compresses the outputs."""
        return self.compress == "gzip" and self.job.deflates_on_gpu

    def items_at_once(self, item: Task, on_gpu: bool) -> int:
        """Only compressed results are small enough to leave a GPU several at a time."""
        fitting = min(_BYTES_TOGETHER // max(item.size, 1), _MOST_TOGETHER)
        return max(fitting, 1) if on_gpu and self.deflates_on_gpu else 1

    def reply_size(self, items: Sequence[Task]) -> int:
        """A scan's compressed network is a little larger than the scan."""
        return sum(task.size for task in items) * 5 // 4 if len(items) > 1 else 0

    def run(self, items: Sequence[Task], call: Call, threads: int) -> list[ReportEntry]:
        """Bring the outputs up to date, without syncing them. Only a full disk or a lost server raises."""
        updates = [_Update(self, task, threads) for task in items]
        together = [one for one in updates if not one.entry and self.job.can_deflate(one.loaded)]
        if len(together) > 1 and self.deflates_on_gpu:
            # All are written before the next call, which reuses their memory.
            for update, outcome in zip(together, self._compute_together(together, call), strict=False):
                update.write(outcome)
        return [update.finish(call) for update in updates]

    def _compute_together(self, updates: Sequence["_Update"], call: Call) -> list[Outcome]:
        """None at all if anything is amiss. One by one then finds the file to blame."""
        with suppress(VoxtoolError, MemoryError), collecting() as doubts:
            outcomes = self.job.compute_deflated([update.loaded for update in updates], call)
            return [] if doubts else outcomes
        return []

    def settle(self, value: list[ReportEntry]) -> list[ReportEntry]:
        """Sync the outputs. Only then are they done."""
        folders: set[str] = set()
        return [self._synced(entry, folders) for entry in value]

    def _synced(self, entry: ReportEntry, folders: set[str]) -> ReportEntry:
        try:
            if entry.status == "done":
                sync_file(self.folder / entry.output, is_new=not entry.kept, synced_folders=folders)
        except FileError as error:
            return entry.failed(error)
        return entry

    def size(self, item: Task) -> int:
        return item.size

    def lost(self, item: Task, error: VoxtoolError) -> list[ReportEntry]:
        return [item.pending().failed(error.at(item.input))]

    def abandon(self, item: Task) -> None:
        discard_temporary(self.folder / item.output)

    def check_machine(self) -> None:
        if not self.folder.is_dir():
            raise FileError(
                f"It cannot see the output folder, {self.folder}.",
                "Every machine needs the inputs and the outputs under the same paths.",
            )


class _Update:
    """One task under way. Making it reads the input, and keeps an output that is still right."""

    def __init__(self, recipe: Recipe, task: Task, threads: int) -> None:
        self._recipe, self._task, self._threads = recipe, task, threads
        self._output = recipe.folder / task.output
        self._warnings: list[VoxtoolWarning] = []
        self._was_overtaken, self._catalog = False, Catalog(task.known)
        self.entry: ReportEntry | None = None
        """Its line of the report, once it is done or has failed."""
        with self._failing_alone():
            self._read()
            self._examine()

    def write(self, outcome: Outcome) -> None:
        """Store what was computed. If another process came first, the task may still be unfinished."""
        with self._failing_alone():
            try:
                self._store(outcome)
            except OvertakenError:  # By a twin of this batch, perhaps, whose output will do.
                if self._was_overtaken:
                    raise
                self._was_overtaken = True
                self._examine()

    def finish(self, call: Call) -> ReportEntry:
        """Do by itself whatever is left."""
        while not self.entry:
            with self._failing_alone():
                self.write(self._compute(call))
        if self.entry.status == "failed" or not self._warnings:
            return self.entry
        found = messages(self._warnings, Address.parse(self._task.input).file)
        return replace(self.entry, warnings=list(dict.fromkeys(found)))

    @contextmanager
    def _failing_alone(self) -> Iterator[None]:
        try:
            with collecting() as found, remembering(self._catalog):
                yield
            self._warnings += found
        except (DiskFullError, StorageError):
            raise
        except Exception as error:
            task = self._task
            failure = caught(error, task.input)
            if task.part:
                first, stop = task.part
                failure = failure.at(f"Frames {first}:{stop}" if stop > first + 1 else f"Frame {first}")
            if task.tile and not task.error:
                failure = failure.at(tile_name(task.tile))
            self.entry = replace(task.pending().failed(failure), bad_data=isinstance(failure, DataError))

    def _read(self) -> None:
        if self._task.error:
            raise self._task.error
        address = Address.parse(self._task.input)
        # Stamped before it is read, so that a change in between shows in the next run.
        self._stamps = stamps_of([address.file, *companions(address, self._recipe.job.read_options)])
        if staged := self._task.staged:
            self._stamps |= staged.stamps
        with reading(address.file):
            recipe = self._recipe
            self.loaded = staged.read(recipe.job) if staged else recipe.read(address, self._task.part)
        for other in with_sources(self.loaded.inputs):
            self._stamps.setdefault(paths.abspath(other.file), stamp(status_of(other.file)))

    def _examine(self) -> None:
        recipe, output, job = self._recipe, self._output, self._recipe.job
        self._status, self._may_be_right = (status := status_of(output)), False
        if status and (stored := _stored_identity(output)):
            new = replace(job.identity(self.loaded), compression=recipe.compress)
            is_same = replace(stored, options=new.options) == new and not stored.differences(new)
            if not (is_same or recipe.force):
                is_untouched = stamp(status) == self._task.seen
                _check_replaceable(recipe, self._task, stored, new, is_untouched, self.loaded.inputs)
            self._may_be_right = is_same and not job.checks_as_it_computes and _is_whole(output)
            if self._may_be_right and stored.generator == new.generator:
                self._keep(status.st_size)

    def _compute(self, call: Call) -> Outcome:
        with blaming(self.loaded.name):
            if self._recipe.deflates_on_gpu and self._recipe.job.can_deflate(self.loaded) and call(is_gpu):
                return self._recipe.job.compute_deflated([self.loaded], call)[0]
            return self._recipe.job.compute_through(self.loaded, call)

    def _store(self, outcome: Outcome) -> None:
        recipe, output, status = self._recipe, self._output, self._status
        # Another version's output is kept only if this version gives the same arrays.
        if status and self._may_be_right and outcome.rows is None and holds(Address(output), outcome.result):
            self._keep(status.st_size)
            return
        with writing_errors(output.parent):
            paths.makedirs(output.parent)

        def guard() -> None:
            if not recipe.force and stamp(status_of(output)) not in ("", stamp(status)):
                raise OvertakenError(f"Another process keeps writing {output}.", ANOTHER_FOLDER)

        may_be_torn = self._task.owned and not is_url(output) and paths.isfile(output)
        replaceable = recipe.force or (may_be_torn and _is_torn(output))
        overwrite = "always" if replaceable else "same-source"
        settings = {"compress": recipe.compress, "overwrite": overwrite, "threads": self._threads}
        self._done(outcome.write(Address(output), sync=False, guard=guard, **settings), kept=False)

    def _keep(self, size: int) -> None:
        discard_temporary(self._output)
        self._done(size, kept=True)

    def _done(self, size: int, kept: bool) -> None:
        # An uploader may already have taken the output away.
        self.entry = ReportEntry(
            self._task.input,
            self._task.output,
            "done",
            size=size,
            kept=kept,
            owned=True,
            job=self._recipe.fingerprint,
            stamps=self._stamps,
            output_stamp=stamp(status_of(self._output)),
            part=self._task.part,
            tile=self._task.tile,
            tiles=self._task.tiles,
            frames=self._recipe.job.frames(self.loaded),
        )


def _check_replaceable(
    recipe: Recipe, task: Task, stored: Identity, new: Identity, is_untouched: bool, inputs: Sequence[Address]
) -> None:
    """Refuse to replace the result of other options, or of another input with the same name."""
    output = recipe.folder / task.output
    if (stored.kind, stored.source) != (new.kind, new.source):
        return  # The writer refuses these, and says why.
    if not is_untouched:
        raise FileError(f"{output} was written by another job while this batch ran.", ANOTHER_FOLDER)
    if changes := stored.differences(new, ["frames"] if task.part else []):
        raise FileError(f"{output} exists, and was made with other options ({changes}).", ANOTHER_FOLDER)
    is_ours = stored.source_checksum == new.source_checksum or same_file(task.origin, task.input)
    if task.origin and not is_ours and not status_of(Address.parse(task.origin).file):
        is_ours = has_origin(Address(output), inputs)  # The dataset may have moved with its outputs.
    if not (is_ours or (task.part and _is_another_cut(recipe, task, stored))):
        origin = task.origin or "a file whose folder is not on record"
        raise FileError(f"{output} exists, and was made from other data, in {origin}.", ANOTHER_FOLDER)


def _is_another_cut(recipe: Recipe, task: Task, stored: Identity) -> bool:
    """Whether an output holds other frames of this very input. A killed run leaves no record of that."""
    with suppress(VoxtoolError, ValueError), collecting():
        if frames := json.loads(stored.options).get("frames"):
            return (
                recipe.read(Address.parse(task.input), frames).identity.source_checksum
                == stored.source_checksum
            )
    return False


def same_file(first: str, second: str) -> bool:
    """Whether two addresses lead to one file."""
    return bool(first) and len({paths.realpath(Address.parse(text).file) for text in (first, second)}) == 1


def _stored_identity(output: Path) -> Identity | None:
    with suppress(VoxtoolError):
        return read_identity(Address(output)) if paths.isfile(output) else None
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
