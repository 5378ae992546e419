"""Cutting a batch's inputs into tiles, each of which is a task with an output of its own.

While a scene's tiles are worked on, its rows lie in a scratch file in the output folder, where every machine
can read them. A lease beside it tells other batches whether it is in use or was left by a killed one.
For an output folder at a URL, it lies under TMPDIR.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import xxhash

from voxtool.core.errors import VoxtoolError
from voxtool.core.failures import blaming
from voxtool.core.urls import is_url
from voxtool.inputs import companions
from voxtool.inputs.address import Address
from voxtool.inputs.links import with_sources
from voxtool.jobs.batch import lease
from voxtool.jobs.batch.parts import Part
from voxtool.jobs.batch.report import ReportEntry, are_unchanged, show_a_change, stamp, stamps_of, status_of
from voxtool.jobs.batch.task import Recipe, StagedTile, Task
from voxtool.jobs.scenes.job import SceneJob
from voxtool.jobs.scenes.scratch import Scratch
from voxtool.jobs.scenes.survey import Survey, changed
from voxtool.remote import paths
from voxtool.remote.copies import scratch_folder
from voxtool.store.identity import Identity
from voxtool.store.safe import DiskFullError, Temporary, writing_errors

_ROWS, _LEASE = ".voxtool-tiles", ".voxtool-lease"
_ENOUGH_BYTES, _ENOUGH_SCENES = 256 << 20, 64
"""Small scenes are staged together up to either, so that the workers are not started for each."""


class Scenes:
    """The tiles of a batch's inputs."""

    def __init__(self, recipe: Recipe, shard: tuple[int, int]) -> None:
        self._recipe, self._shard = recipe, shard
        self._surveys: dict[str, tuple[Survey, dict[str, str]]] = {}
        """By each input's address, with the stamps of its files from before they were read."""
        self._leases: set[Path] = set()

    def _survey(self, source: str) -> tuple[Survey, dict[str, str]]:
        if source not in self._surveys:
            address, job, tiling = Address.parse(source), self._recipe.job, self._recipe.tiling
            assert isinstance(job, SceneJob)
            assert tiling
            stamps = stamps_of([address.file, *companions(address, job.read_options)])
            with blaming(address.file):
                survey = Survey(job, address, tiling)
            for other in with_sources(survey.outline.inputs):
                stamps.setdefault(paths.abspath(other.file), stamp(status_of(other.file)))
            self._surveys[source] = survey, stamps
        return self._surveys[source]

    def identity(self, part: Part) -> Identity:
        """That of a part's output, apart from the checksum."""
        survey, _ = self._survey(part.source)
        return survey.job.identified(survey.outline).identity

    def cut(self, outputs: Mapping[str, Address], earlier: Iterable[ReportEntry]) -> list[Part]:
        """Every input's tiles. A scene is not read if the report has them all, and it has not changed."""
        assert isinstance(self._recipe.job, SceneJob)
        self._recipe.job.check_tiles()
        finished, parts = defaultdict(list), []
        for entry in earlier:
            if entry.tile and (entry.status, entry.job) == ("done", self._recipe.fingerprint):
                finished[entry.input, entry.whole].append(entry)
        for output, address in outputs.items():
            whole = Part(address, output)
            known = finished[whole.source, output]
            try:
                if known and all(self._is_current(entry, address, len(known)) for entry in known):
                    tiles = sorted(tuple(entry.tile or ()) for entry in known)
                else:
                    tiles = list(self._survey(whole.source)[0].tiles)
                parts += [whole._replace(tile=tile, tiles=len(tiles), share=1 / len(tiles)) for tile in tiles]
            except VoxtoolError as error:
                parts.append(whole._replace(error=error))
        return parts

    def _is_current(self, entry: ReportEntry, address: Address, tiles: int) -> bool:
        is_whole = entry.tiles == tiles and self._recipe.named_files(address) <= entry.stamps.keys()
        return is_whole and are_unchanged(entry.stamps)

    def renew(self) -> None:
        """Keep the scratch files from looking abandoned to other machines."""
        for path in self._leases:
            lease.renew(path)

    def staged(self, tasks: list[Task], tick: Callable[[], None]) -> Generator[list[Task], None, None]:
        """The tasks of a scene or a few at a time, ready to run until the next are asked for."""
        with ExitStack() as files:
            ready, nbytes = [], 0
            for source, group in groupby(tasks, lambda task: task.input):
                own = list(group)
                try:
                    if not own[0].error:
                        own, size = self._stage(source, own, files, tick)
                        nbytes += size
                except DiskFullError:
                    raise
                except VoxtoolError as error:
                    own = [replace(task, error=error) for task in own]
                ready += own
                if nbytes >= _ENOUGH_BYTES or len(self._leases) >= _ENOUGH_SCENES:
                    yield ready
                    files.close()
                    ready, nbytes = [], 0
            if ready:
                yield ready

    def _stage(
        self, source: str, tasks: list[Task], files: ExitStack, tick: Callable[[], None]
    ) -> tuple[list[Task], int]:
        survey, stamps = self._survey(source)
        # A rerun takes the same name, and so waits for a killed run's lease to end even on another machine.
        name = xxhash.xxh3_64_hexdigest(ascii((self._recipe.fingerprint, source, self._shard)).encode())
        folder = files.enter_context(scratch_folder()) if is_url(self._recipe.folder) else self._recipe.folder
        path, indices = folder / f".{name}{_ROWS}", [task.tile or () for task in tasks]
        with blaming(survey.address.file):
            if not survey.tiles.keys() >= set(indices):
                raise changed()
            scratch = Scratch(survey, indices)
            files.enter_context(self._holding(path))
            with writing_errors(path):
                file = open(path, "xb", buffering=0)  # noqa: SIM115
            try:
                scratch.fill(Temporary(path, file.fileno()), tick)
            finally:
                with writing_errors(path):  # Other machines see it once it is closed.
                    file.close()
            if show_a_change(stamps):
                raise changed()
        tiles = (StagedTile(scratch.tile(index), path, stamps) for index in indices)
        staged = [
            replace(task, staged=each, size=each.tile.nbytes) for task, each in zip(tasks, tiles, strict=True)
        ]
        return staged, scratch.nbytes

    @contextmanager
    def _holding(self, path: Path) -> Iterator[None]:
        with lease.holding(held := path.with_suffix(_LEASE)):
            self._leases.add(held)
            try:
                with writing_errors(path):
                    path.unlink(missing_ok=True)
                yield
            finally:
                self._leases.discard(held)
                with suppress(OSError):
                    path.unlink()


def remove_abandoned(folder: Path) -> None:
    """Remove the scratch files that killed batches left."""
    if is_url(folder):
        return
    for path in {*folder.glob(f".*{_ROWS}"), *folder.glob(f".*{_LEASE}")}:
        with suppress(OSError, VoxtoolError):
            if not lease.is_held(path.with_suffix(_LEASE)):
                path.with_suffix(_ROWS).unlink()
