"""What a batch makes of the lines that earlier runs left in the report."""

import os
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from math import inf
from pathlib import Path

from voxtool.core.errors import FileError, VoxtoolError
from voxtool.core.failures import blaming
from voxtool.core.warnings import collecting
from voxtool.inputs.address import Address
from voxtool.jobs.batch.inputs import Search
from voxtool.jobs.batch.parts import Part
from voxtool.jobs.batch.report import ReportEntry, stamp, status_of
from voxtool.jobs.batch.task import ANOTHER_FOLDER, Recipe, same_file
from voxtool.jobs.batch.tiles import Scenes
from voxtool.remote import paths
from voxtool.store.identity import read_identity


def check_same_options(
    recipe: Recipe, entries: Iterable[ReportEntry], parts: Iterable[Part], scenes: Scenes
) -> None:
    """Refuse, before anything changes, to put work with other options in the place of finished work."""
    by_whole, alike = {part.whole: part for part in parts}, set()
    for entry in entries:
        if entry.status != "done" or not (part := by_whole.get(entry.whole)):
            continue
        cause = _lost_frames(recipe, entry, part)
        if bool(entry.tile) != bool(recipe.tiling):
            cause = f"was made {'with' if entry.tile else 'without'} --tile"
        has_same_files = entry.input != part.source or recipe.named_files(part.address) <= entry.stamps.keys()
        if not cause and not (has_same_files and (entry.job == recipe.fingerprint or entry.job in alike)):
            with suppress(VoxtoolError), blaming(part.address), collecting():  # A bad input fails alone.
                if (changes := _changes(recipe, entry, part, has_same_files, scenes)) == "":
                    alike.add(entry.job)
                cause = f"was made with other options ({changes})" if changes else ""
        if cause and (output := recipe.folder / entry.output).exists():
            raise FileError(f"{output} exists, and {cause}.", ANOTHER_FOLDER)


def _lost_frames(recipe: Recipe, entry: ReportEntry, part: Part) -> str:
    """An output may be cut anew, but only if all of its frames are made again."""
    if not ((wanted := recipe.job.read_options.frames) and (entry.part or part.frames)):
        return ""
    first, stop = entry.part or (0, entry.frames or 1)
    start, end = wanted[0], wanted[1] or inf
    if first < end and start < stop and (first < start or end < min(stop, part.all_frames or stop)):
        return f"holds frames {first}:{stop}, not all of which are among --frames"
    return ""


def _changes(
    recipe: Recipe, entry: ReportEntry, part: Part, has_same_files: bool, scenes: Scenes
) -> str | None:
    """How the options of an entry's output differ from the recipe's; None if that output cannot tell."""
    if (stored := read_identity(Address(recipe.folder / entry.output))) is None:
        return None
    if recipe.tiling and part.error:
        return None
    new = (
        scenes.identity(part) if part.tile else recipe.read(part.address, entry.part or part.frames).identity
    )
    if stored.source != new.source:
        return None
    if changes := stored.differences(new, ["frames"] if entry.part or part.frames else []):
        return changes
    is_same = has_same_files or stored.source_checksum == new.source_checksum
    return "" if is_same else "features or labels from other files"


def obsolete(
    recipe: Recipe, others: list[ReportEntry], parts: list[Part], search: Search
) -> Iterator[ReportEntry]:
    """Among the `others`, whose outputs this batch does not make, the lines that no longer belong."""
    yield from _gone(recipe.folder, others, parts, search)
    yield from _outdated_cuts(others, parts, recipe.force)
    if recipe.force:  # Earlier arguments may have mirrored an input under another name.
        wholes = {paths.normpath(part.source): part.whole for part in parts}
        for entry in others:
            if (
                entry.kind == recipe.job.kind
                and wholes.get(paths.normpath(entry.input), entry.whole) != entry.whole
            ):
                yield entry


def gone_after_moving(
    earlier: Mapping[str, ReportEntry], parts: Mapping[str, Part], search: Search
) -> Iterator[ReportEntry]:
    """The lines of inputs that a dataset has lost, where the report knows it by the folder that it left."""
    others, moves = [earlier[name] for name in earlier.keys() - parts.keys()], {}
    for name in earlier.keys() & parts.keys() if others else ():
        entry, part = earlier[name], parts[name]
        if entry.input != part.source and (old := _mirrored_folder(entry.input, name)) not in moves:
            version = _version(entry.stamps.get(str(Address.parse(entry.input).file), ""))
            if version and version == _version(stamp(status_of(part.address.file))):
                moves[old] = _mirrored_folder(part.source, name)
    for entry in others if moves else ():
        file = Address.parse(entry.input).file
        if (old := _mirrored_folder(entry.input, entry.output)) in moves:
            moved = moves[old] / file.relative_to(old)
            if _is_absent(file) and _is_absent(moved) and search.would_find(moved):
                yield entry


def _mirrored_folder(source: str, output: str) -> Path:
    """The folder above an input that the output folder stands for."""
    parents = Address.parse(source).file.parents
    return parents[min(output.count("/"), len(parents) - 1)]


def _gone(
    folder: Path, entries: list[ReportEntry], parts: list[Part], search: Search
) -> Iterator[ReportEntry]:
    """The lines of inputs that were removed or moved, and of folders that can be listed again."""
    namesakes = defaultdict(list)
    for part in parts if entries else ():
        namesakes[part.address.file.name].append(part.address.file)
    versions = cache(lambda name: {_version(stamp(status_of(file))) for file in namesakes[name]} - {()})
    for entry in entries:
        file = Address.parse(entry.input).file
        if entry.output.endswith("/"):
            is_gone = not paths.isdir(file) or paths.access(file, os.R_OK)
        else:
            is_gone = _is_absent(file) and (
                search.would_find(file)
                or (entry.status != "done" and not paths.lexists(folder / entry.output))
                or _version(entry.stamps.get(paths.abspath(file), "")) in versions(file.name)
            )
        if is_gone:
            yield entry


def _is_absent(file: Path) -> bool:
    """A file in a folder that may not be entered is not known to be absent."""
    try:
        file.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _version(stamp: str) -> tuple[str, ...]:
    """The part of a stamp that moving a file keeps: its size and its modification time."""
    return tuple(stamp.split()[:2])


def _outdated_cuts(entries: list[ReportEntry], parts: list[Part], force: bool) -> Iterator[ReportEntry]:
    """The lines of frames or tiles that an input has lost, or now gives under another spelling of its path.

    With `force`, an input also takes the place of any other that had its name.
    """
    starts = {part.whole: part.frames[0] if part.frames else 0 for part in reversed(parts)}
    lasts = {part.whole: part for part in parts}
    for entry in entries:
        if last := lasts.get(entry.whole):
            first, stop = entry.span
            overlaps = starts[last.whole] < stop and (not last.frames or first < last.frames[1])
            is_same = (
                same_file(entry.input, last.source) and Address.parse(entry.input).path == last.address.path
            )
            is_recut = bool(entry.tile or last.tile) and not last.error
            if (is_same or force) and (
                is_recut or 0 < last.all_frames <= first or (overlaps and entry.input != last.source)
            ):
                yield entry


def overlapped(others: Iterable[ReportEntry], parts: Mapping[str, Part]) -> set[str]:
    """The outputs of parts that share frames with a line of another cut, such as a killed run leaves.

    Even if such a part is up to date it must be marked done again, since only a later line ends that one.
    """
    by_whole = defaultdict(list)
    for part in parts.values():
        by_whole[part.whole].append(part)
    found: set[str] = set()
    for entry in others:
        first, stop = entry.span
        cut = by_whole.get(entry.whole, [])
        low = bisect(cut, first, key=lambda part: part.frames[1] if part.frames else inf)
        high = bisect(cut, stop - 1, key=lambda part: part.frames[0] if part.frames else 0)
        found.update(part.output for part in cut[low:high])
    return found
