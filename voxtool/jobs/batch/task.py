"""One file's share of a batch: read it, keep an output that is still right, else compute and write."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from voxtool.backends.device import Call
from voxtool.core.errors import DataError, FileError, VoxtoolError
from voxtool.core.failures import blaming, caught
from voxtool.core.geometry import Shape, Tiling
from voxtool.core.version import __version__
from voxtool.core.warnings import collecting, messages
from voxtool.inputs import companions
from voxtool.inputs.address import Address
from voxtool.inputs.formats.files import reading
from voxtool.inputs.formats.hdf5 import SIGNATURE, open_hdf5
from voxtool.inputs.formats.heap import check_heap
from voxtool.inputs.links import with_sources
from voxtool.jobs.batch.report import ReportEntry, stamp, status_of, tile_name
from voxtool.jobs.job import Job, Loaded
from voxtool.jobs.scenes.job import SceneJob
from voxtool.jobs.scenes.scratch import Tile
from voxtool.parallel import Work
from voxtool.store.damage import damaged_datasets, holds
from voxtool.store.identity import Identity, read_identity
from voxtool.store.locks import release, try_lock
from voxtool.store.origins import has_origin
from voxtool.store.safe import DiskFullError, discard_temporary, sync_file, writing_errors

ANOTHER_FOLDER = "Choose another output folder, or replace it with --force."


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
            return job.identified(self.tile.read(file))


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
class Recipe(Work[Task, ReportEntry]):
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
        """The files of an input's features and labels. The same options name others in another folder."""
        options = self.job.read_options
        return set(
            map(os.path.abspath, companions(address, options) if options.labels or options.features else ())
        )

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
            if task.tile and not task.error:
                failure = failure.at(tile_name(task.tile))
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
    if task.error:
        raise task.error
    address, output = Address.parse(task.input), recipe.folder / task.output
    # Stamped before it is read, so that a change in between shows in the next run.
    files = address.file, *companions(address, recipe.job.read_options)
    stamps = {os.path.abspath(file): stamp(status_of(file)) for file in files}
    stamps |= task.staged.stamps if task.staged else {}
    loaded = task.staged.read(recipe.job) if task.staged else recipe.read(address, task.part)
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
        tile=task.tile,
        tiles=task.tiles,
        frames=recipe.job.frames(loaded),
    )


class _Overtaken(FileError):
    """Another process wrote the output while we were computing it."""


def _update(recipe: Recipe, task: Task, loaded: Loaded[Any], call: Call, threads: int) -> tuple[bool, int]:
    """Keep or write the output. Returns whether it was kept, and its size."""
    output, job = recipe.folder / task.output, recipe.job
    status, may_be_right = status_of(output), False
    if status and (stored := _stored_identity(output)):
        new = replace(job.identity(loaded), compression=recipe.compress)
        is_same = replace(stored, options=new.options) == new and not stored.differences(new)
        if not (is_same or recipe.force):
            is_untouched = stamp(status) == task.seen
            _check_replaceable(recipe, task, stored, new, is_untouched, loaded.inputs)
        may_be_right = is_same and not job.checks_as_it_computes and _is_whole(output)
        if may_be_right and stored.generator == new.generator:
            discard_temporary(output)
            return True, status.st_size
    with blaming(loaded.name):
        outcome = job.compute_through(loaded, call, to_compress=recipe.compress != "none")
    # Another version's output is kept only if this version gives the same arrays.
    if status and may_be_right and outcome.rows is None and holds(Address(output), outcome.result):
        discard_temporary(output)
        return True, status.st_size
    with writing_errors(output.parent):
        os.makedirs(output.parent, exist_ok=True)

    def guard() -> None:
        if not recipe.force and stamp(status_of(output)) not in ("", stamp(status)):
            raise _Overtaken(f"Another process keeps writing {output}.", ANOTHER_FOLDER)

    replaceable = recipe.force or (task.owned and os.path.isfile(output) and _is_torn(output))
    overwrite = "always" if replaceable else "same-source"
    settings = {"compress": recipe.compress, "overwrite": overwrite, "threads": threads}
    return False, outcome.write(Address(output), sync=False, guard=guard, **settings)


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
